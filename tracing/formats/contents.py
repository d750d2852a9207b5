"""What a reader finds in a file or folder, and the one policy on limits, damage and junk."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from tracing.formats.damage import Damage
from tracing.formats.limits import Limits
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
        self.resources = ExitStack()
        self.unpacked_bytes = 0
        self.file_sizes = {path: path.stat().st_size}  # and those of any files that it refers to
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
        self.unpacked_bytes += unpacked

    def check_unpacked(self, size: int) -> None:
        self.limits.check_unpacked(self.path, size, sum(self.file_sizes.values()))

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
