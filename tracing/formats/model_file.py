"""An open model file, and its tensors as a layout stores them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Self

import numpy as np

from tracing.formats.layout import Layout
from tracing.models import DescribedModel, TensorSpec, dtype_name, dtype_named
from zkcred.arrays import Array
from zkcred.errors import MalformedInput


class ModelFile(DescribedModel):
    """A model on disk, in the file's own order. Its arrays are read-only and outlive `close`.

    `skipped` has a line for each piece of junk that was left out of a suspect.
    """

    def __init__(
        self,
        specs: Mapping[str, TensorSpec],
        fetch: Callable[[str], Array],
        *,
        layout: Callable[[], Layout],
        resources: ExitStack,
        skipped: Sequence[str],
    ) -> None:
        super().__init__(specs, fetch)
        self.skipped = skipped
        self._describe_layout = layout
        self._resources = resources

    @cached_property
    def layout(self) -> Layout:
        return self._describe_layout()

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
