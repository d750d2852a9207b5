"""How much a model file may ask of its reader. The defaults lie above any real model's needs."""

import sys
from dataclasses import dataclass
from pathlib import Path

from zkcred.errors import MalformedInput

_REAL_GROWTH = 4  # no real model unpacks to more than this many times its file


class OverLimit(MalformedInput):
    """A file exceeds a limit. It may be a real model, so it is never skipped as junk."""


@dataclass(frozen=True)
class Limits:
    """Each field is also a command-line option: `max_tensors` is `--max-tensors`."""

    max_header_bytes: int = 128 << 20
    max_tensors: int = 1_000_000
    max_unpacked_bytes: int = 16 << 30

    def check_header(self, path: Path, size: int) -> None:
        self._check("max_header_bytes", size, f"{path} has {size:,} bytes of header")

    def check_tensors(self, path: Path, count: int) -> None:
        self._check("max_tensors", count, f"{path} holds {count:,} tensors")

    def check_unpacked(self, path: Path, size: int, on_disk: int) -> None:
        """Limit only what far outgrows its file. Ties and compression gain real models little."""
        if size > _REAL_GROWTH * on_disk:
            self._check("max_unpacked_bytes", size, f"{path} unpacks to {size:,} bytes")

    def _check(self, field: str, value: int, fact: str) -> None:
        limit: int = getattr(self, field)
        if value > limit:
            raise OverLimit(
                f"{fact}, and the limit is {limit:,}; to read it anyway, pass "
                f"--{field.replace('_', '-')} {value} or more (in Python, Limits({field}={value}))"
            )


DEFAULT_LIMITS = Limits()
NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize)
