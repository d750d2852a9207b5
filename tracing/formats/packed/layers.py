"""What the readers of packed weights share: a layer's tensors, and scales that cover blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracing.formats.damage import Damage
from tracing.formats.quantisation import repeat_blocks
from tracing.models import DescribedModel, TensorSpec, dtype_named
from zkcred.arrays import Array, Model

# The values of a four-bit float, E2M1, by its code.
FP4_LEVELS = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)


@dataclass(frozen=True)
class PackedWeight:
    name: str  # before it was quantised
    codes: str  # the name of the tensor that holds its quantised numbers
    shape: tuple[int, ...]
    load: Callable[[], Array]  # as float32; the shapes were checked, so it cannot fail


@dataclass(frozen=True)
class StoredLayer:
    """The tensors whose names begin with `prefix`. A part is the rest of such a name."""

    model: Model
    prefix: str
    telltale: str  # the part by which the layer was noticed

    def __contains__(self, part: str) -> bool:
        return self.prefix + part in self.model

    def __getitem__(self, part: str) -> Array:
        return self.model[self.prefix + part]

    def floats(self, part: str) -> Array:
        return self[part].astype(np.float32)

    def spec(self, part: str) -> TensorSpec:
        if part not in self:
            raise Damage(f"it has no {part}")
        if isinstance(self.model, DescribedModel):
            spec = self.model.specs[self.prefix + part]
        else:
            array = self[part]
            spec = TensorSpec(array.dtype, array.shape)
        require_fit(spec.size > 0 and spec.dtype.kind != "c")
        return spec

    def weight(self, codes: str, shape: tuple[int, ...], load: Callable[[], Array]) -> PackedWeight:
        return PackedWeight(self.prefix + "weight", self.prefix + codes, shape, load)


def require_fit(fits: bool) -> None:
    if not fits:
        raise Damage("its tensors' types and shapes are those of no known packing")


def is_words(spec: TensorSpec) -> bool:
    """Whether it is a matrix, or a stack of them, of 32-bit integers."""
    return spec.dtype.kind in "iu" and spec.dtype.itemsize == 4 and len(spec.shape) > 1


def covers(blocks: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `per_weight` can spread an array of shape `blocks` over `shape`."""
    if math.prod(blocks) == 1:
        return True
    return len(blocks) <= len(shape) and all(a <= b for a, b in zip(blocks, shape, strict=False))


def per_weight(values: Array, shape: tuple[int, ...]) -> Array:
    """Repeat each block's value, so that the result broadcasts to `shape`.

    The axes of `values` are the first of `shape`. The last block on an axis may be cut short.
    """
    if values.size == 1:
        return values.reshape(())
    counts: tuple[int, ...] = values.shape + (1,) * (len(shape) - values.ndim)
    values = values.reshape(counts)
    for axis, (count, length) in enumerate(zip(counts, shape, strict=True)):
        if 1 < count < length:
            values = repeat_blocks(values, _block_length(length, count), length, axis)
    return values


def _block_length(length: int, count: int) -> int:
    """Several lengths may give `count` blocks. Libraries choose powers of two."""
    shortest = math.ceil(length / count)
    power_of_two = 1 << (shortest - 1).bit_length()
    return power_of_two if math.ceil(length / power_of_two) == count else shortest


def floats_in_bytes(octets: Array, dtype: str) -> Array:
    """Eight-bit floats that were stored as uint8."""
    return octets.view(dtype_named(dtype)).astype(np.float32)
