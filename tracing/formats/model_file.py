"""An open model file, and its tensors as a layout stores them."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np

from tracing.formats.contents import Contents
from tracing.formats.damage import blaming
from tracing.formats.layout import Layout
from tracing.formats.limits import Limits
from tracing.formats.secret_scan import require_no_secret_in
from tracing.models import DescribedModel, TensorSpec, dtype_name, dtype_named
from zkcred.arrays import Array
from zkcred.errors import MalformedInput

# Lists a file's tensors. It returns what describes the layout, or None if no copy can be like it.
Reader: TypeAlias = Callable[[Contents], Callable[[], Layout] | None]


class ModelFile(DescribedModel):
    """A model on disk, in the file's own order. Its arrays are read-only and outlive `close`.

    `skipped` has a line for each piece of junk that was left out of a suspect. `unread` repeats
    those lines that could be about real weights, each with its remedy.
    """

    def __init__(self, read: Reader, path: Path, limits: Limits, suspect: bool) -> None:
        contents = Contents(path, limits, suspect)
        with contents.resources, blaming(path):  # an error closes whatever the reader opened
            self._describe_layout = read(contents)
            limits.check_tensors(path, len(contents.specs))
            contents.bound_unpacked()
            self._resources = contents.resources.pop_all()
        super().__init__(contents.specs, contents.fetch)
        self.path, self.skipped, self.unread = path, contents.skipped, contents.unread

    @cached_property
    def layout(self) -> Layout:
        if self._describe_layout is None:
            raise MalformedInput(f"{self.path} was opened as a suspect, and has no layout to copy")
        with blaming(self.path):
            layout = self._describe_layout()
        require_no_secret_in(layout, self.path)
        return layout

    def close(self) -> None:
        self._fetch = _refuse_closed
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _refuse_closed(name: str) -> Array:
    raise MalformedInput(f"cannot read {name!r} from a closed model file; read it inside `with`")


def stored_specs(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Spell specs as `Layout.tensors` does."""
    return {name: (dtype_name(dtype), shape) for name, (dtype, shape) in specs.items()}


def layout_specs(layout: Layout) -> dict[str, TensorSpec]:
    return {
        name: TensorSpec(dtype_named(dtype), shape)
        for name, (dtype, shape) in layout.tensors.items()
    }


def raw_bytes(array: Array) -> memoryview:
    """An array's little-endian, C-order bytes, copied only if it is not stored that way."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
