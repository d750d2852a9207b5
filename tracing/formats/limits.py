"""How much a model file may ask of its reader. The defaults lie above any real model's needs."""

import sys
from dataclasses import dataclass
from pathlib import Path

from zkcred.errors import MalformedInput

REAL_GROWTH = 4  # no real model unpacks to more than this many times its file
VALUES_PER_TENSOR = 20  # listing a tensor costs about as much as parsing this many values
BYTES_PER_VALUE = 1024  # a large file may have a larger header, which costs little beside its data
_VALUES_PER_FILE = 1000  # what opening a file costs anyway


class OverLimit(MalformedInput):
    """A file exceeds a limit. It may be a real model, so it is never skipped without a word."""


@dataclass(frozen=True)
class Limits:
    """Each `max_` field is also a command-line option: `max_tensors` is `--max-tensors`."""

    max_header_bytes: int = 128 << 20
    max_tensors: int = 1_000_000
    max_unpacked_bytes: int = 128 << 20
    max_header_values: int = 1_000_000
    max_graph_seconds: int = 4
    max_graph_bytes: int = 512 << 20
    # A file of a suspect folder gets one part in so many of the values and unpacked bytes.
    shared_by: int = 1

    def check_header(self, path: Path, size: int) -> None:
        self._check("max_header_bytes", size, f"{path} has {size:,} bytes of header")

    def check_tensors(self, path: Path, count: int) -> None:
        self._check("max_tensors", count, f"{path} holds {count:,} tensors")

    def check_unpacked(self, path: Path, size: int, on_disk: int) -> None:
        """Limit only what far outgrows its file. Ties and compression gain real models little."""
        if size > REAL_GROWTH * on_disk:
            fact = f"{path} unpacks to {size:,} bytes"
            self._check("max_unpacked_bytes", size, fact, self.shared_by)

    def check_values(self, path: Path, count: int, on_disk: int) -> None:
        """`count` is only what has been seen so far, so the limit that would do is unknown."""
        share = max(self.max_header_values // self.shared_by, _VALUES_PER_FILE)
        if count > (most := share + on_disk // BYTES_PER_VALUE):
            raise OverLimit(
                f"{path} has over {most:,} values in its header; to read it anyway, "
                + remedy("max_header_values", f"over {self.max_header_values}")
            )

    def _check(self, field: str, value: int, fact: str, shares: int = 1) -> None:
        limit, needed = getattr(self, field) // shares, value * shares
        if value > limit:
            raise OverLimit(
                f"{fact}, and the limit is {limit:,}; to read it anyway, pass "
                f"{_option(field)} {needed} or more (in Python, Limits({field}={needed}))"
            )


def remedy(field: str, amount: str) -> str:
    return f"set {_option(field)} to {amount} (in Python, {field} of Limits)"


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")


DEFAULT_LIMITS = Limits()
NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize, sys.maxsize)
