"""What a reader finds in a file or folder, and the one policy on limits, damage and junk."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from tracing.formats.damage import Damage
from tracing.formats.junk import Origin, worth_reading
from tracing.formats.limits import REAL_GROWTH, VALUES_PER_TENSOR, Limits, OverLimit
from tracing.formats.mapped_file import MappedFile
from tracing.models import TensorSpec, is_float
from zkcred.arrays import Array
from zkcred.errors import MalformedInput


class Contents:
    """A file's tensors, as its reader lists them.

    Junk in a base is an error. In a suspect it is skipped, or a leaker could escape by adding some.
    """

    def __init__(self, path: Path, limits: Limits, suspect: bool) -> None:
        self.path = path
        self.limits = limits
        self.suspect = suspect
        self.specs: dict[str, TensorSpec] = {}
        self.skipped: list[str] = []
        self.unread: list[str] = []
        self.resources = ExitStack()
        self.file_sizes = {path: path.stat().st_size}  # and those of any files that it refers to
        # A reader whose tensors can be compressed, or share bytes, says here where each came from.
        self.origins: Callable[[], list[Origin]] | None = None
        self._unpacked: dict[str, int] = {}
        self._values = 0
        self._loaders: dict[str, Callable[[], Array]] = {}

    def mapped(self) -> MappedFile:
        """Map the file for as long as the model is open."""
        return self.resources.enter_context(closing(MappedFile(self.path)))

    def add(self, name: str, spec: TensorSpec, load: Callable[[], Array], unpacked: int) -> None:
        """List a tensor whose stored form unpacks to `unpacked` bytes of this file."""
        name = encodable(name)
        if name in self.specs:
            if not self.suspect:
                raise MalformedInput(f"{self.path} holds two tensors named {name!r}; rename one")
            while name in self.specs:
                name += f"~{len(self.specs)}"
        self.specs[name] = spec
        self._loaders[name] = load
        self._unpacked[name] = unpacked

    def count_values(self, count: int) -> None:
        """Count the work of parsing this many more values of the file's header."""
        self._values += count
        self.limits.check_values(self.path, self._values, sum(self.file_sizes.values()))

    def count_tensors(self, count: int) -> None:
        """Count a header's entries, before they are parsed."""
        self.limits.check_tensors(self.path, count)
        self.count_values(VALUES_PER_TENSOR * count)

    def check_unpacked(self, size: int) -> None:
        self.limits.check_unpacked(self.path, size, sum(self.file_sizes.values()))

    def bound_unpacked(self) -> None:
        """Refuse a base that unpacks past the limit. Cut a suspect down to what looks real."""
        try:
            self.check_unpacked(sum(self._unpacked.values()))
        except OverLimit as error:
            if not self.suspect or self.origins is None:
                raise
            budget = REAL_GROWTH * sum(self.file_sizes.values())
            kept = worth_reading(self._unpacked, self.origins(), budget)
            left_out = len(self.specs) - len(kept)
            self.specs = {name: spec for name, spec in self.specs.items() if name in kept}
            self.leave_unread(f"{left_out:,} of the tensors went unread, since {error}")
        finally:
            # It refers back to this object, which would keep a dropped model's file open.
            self.origins = None

    def leave_unread(self, line: str) -> None:
        """Skip a part of a suspect that may be junk, or may be weights. `line` has the remedy."""
        self.unread.append(line)
        self.skipped.insert(0, line)

    def reject(self, name: str, reason: object) -> None:
        """Skip a damaged tensor of a suspect, or refuse the base that holds one."""
        line = f"cannot read tensor {name[:200]!r}: {reason}"
        if not self.suspect:
            raise MalformedInput(f"{self.path}: {line}")
        self.skipped.append(line)

    def fetch(self, name: str) -> Array:
        """Load a tensor. One of a suspect that turns out to be damaged reads as NaN, or zero."""
        try:
            array = self._loaders[name]()
        except Damage as error:
            self.reject(name, error)
            spec = self.specs[name]
            erased = np.full((), np.nan if is_float(spec.dtype) else 0, spec.dtype)
            array = np.broadcast_to(erased, spec.shape)
            self._loaders[name] = lambda: array
        array.flags.writeable = False
        return array


def encodable(text: str) -> str:
    """Escape lone surrogates, which a pickle or a file name can hold and no report can."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
