"""The tensors of a model that could hold weights, and how their numbers are read."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracing.models import DescribedModel, TensorSpec
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput

Shape: TypeAlias = tuple[int, ...]
Shapes: TypeAlias = Mapping[str, Shape]
Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.intp]


class Tensors:
    """A model's tensors of real numbers. The last one is cached, since decoding can be slow."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.fetch = lru_cache(maxsize=1)(model.__getitem__)

    def shape(self, name: str) -> Shape | None:
        """The shape of a tensor of real numbers, and None for anything else."""
        with suppress(KeyError, MalformedInput):
            tensor = self._spec(name)
            if tensor.size and tensor.dtype.kind not in "bc":
                return tensor.shape
        return None

    def could_pack(self, name: str, weights: int) -> bool:
        """Whether its integers could hold this many weights, several in each, at 1 to 8 bits."""
        tensor = self._spec(name)
        bits, left_over = divmod(8 * tensor.nbytes, weights)
        return tensor.dtype.kind in "iu" and tensor.size < weights and bits <= 8 and not left_over

    def _spec(self, name: str) -> TensorSpec | Array:
        model = self._model
        return model.specs[name] if isinstance(model, DescribedModel) else self.fetch(name)

    def has_names_beyond(self, other: "Tensors") -> bool:
        return any(name not in other._model for name in self._model)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for name in self._model if (shape := self.shape(name)) is not None}


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def is_vector(shape: Shape) -> bool:
    return len(squeezed(shape)) == 1


def finite(values: Array) -> Floats:
    """A float32 copy in which NaN, infinities and numbers too large to square are zero."""
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32)
    if not np.abs(floats).max(initial=0) < 1e15:
        floats[~(np.abs(floats) < 1e15)] = 0
    return floats


def unit(vectors: Floats, axis: int = -1) -> Floats:
    """Scale each vector along `axis` to length one. Zero stays zero."""
    moved = np.moveaxis(vectors, axis, -1)
    lengths = np.sqrt(np.einsum("...i,...i->...", moved, moved))
    scaled: Floats = vectors / np.expand_dims(np.where(lengths > 0, lengths, np.float32(1)), axis)
    return scaled


def standardised(vectors: Floats) -> Floats:
    """Centre each vector and scale it to length one, so that dot products are correlations."""
    return unit(vectors - vectors.mean(axis=-1, keepdims=True))


def balanced(matrix: Floats) -> Floats:
    """Undo any scaling of rows and columns: afterwards each has a mean magnitude near one."""
    magnitudes = np.abs(matrix)
    rows: Array = np.ones(len(matrix), np.float32)
    for _ in range(3):
        columns: Array = len(rows) / np.maximum(rows @ magnitudes, np.float32(1e-20))
        rows = len(columns) / np.maximum(magnitudes @ columns, np.float32(1e-12))
    scaled: Floats = matrix * columns
    scaled *= rows[:, None]
    return scaled
