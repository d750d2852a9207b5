"""Undo two changes that cost a leaker nothing, yet hide a matrix's weights.

A normalisation layer ignores any offset along one direction, so the matrices beside it can take a
huge rank-one term. And channels can be rescaled until float32 sums overflow.
"""

import numpy as np

from tracing.carriers.spread.sites import matrix_shape
from tracing.models import describe, is_float
from zkcred.arrays import Array, LazyModel, Model

_SAMPLED = 32  # rows, and columns, that are sampled to tell whether a matrix is disguised
_OFFSET_SHARE = 1 / 3  # of a matrix's sum of squares; a mark survives a smaller offset
_EXPONENT_STEP = 16
_LARGEST = 2.0**60


def undisguised(suspect: Model, weights: int) -> Model | None:
    """The suspect without its disguises, or None if they cover fewer than `weights` weights."""
    sizes = {
        name: spec.size
        for name, spec in describe(suspect).items()
        if is_float(spec.dtype) and len(spec.shape) > 1
        if min(matrix_shape(spec.shape)) >= _SAMPLED and _is_disguised(_matrix(suspect[name]))
    }
    if not sizes or sum(sizes.values()) < weights:
        return None

    def fetch(name: str) -> Array:
        tensor = suspect[name]
        if name not in sizes:
            return tensor
        matrix = _rescaled(_finite(_matrix(tensor)))
        for _ in range(2):  # the inputs and the outputs may each have an offset
            if (offset := _offset(matrix)) is not None:
                matrix -= np.outer(*offset)
        return matrix.reshape(tensor.shape)

    return LazyModel(suspect, fetch)


def _matrix(tensor: Array) -> Array:
    return tensor.reshape(matrix_shape(tensor.shape))


def _is_disguised(matrix: Array) -> bool:
    sample = _finite(matrix[:: len(matrix) // _SAMPLED, :: matrix.shape[1] // _SAMPLED])
    extreme = np.abs(np.frexp(sample)[1]) > 2 * _EXPONENT_STEP
    return bool(extreme.mean() > 0.5) or _offset(_rescaled(sample)) is not None


def _finite(matrix: Array) -> Array:
    wide = matrix.astype(np.float64 if matrix.itemsize > 4 else np.float32)
    wide[~np.isfinite(wide)] = 0  # reading skips zeros too
    return wide


def _rescaled(matrix: Array) -> Array:
    """Bring each row and then each column near 1, by a power of two that is 1 for most models."""
    nonzero = matrix != 0
    with np.errstate(over="ignore"):
        for axis in (1, 0):
            exponents = np.frexp(matrix)[1].sum(axis, keepdims=True)
            typical = exponents / np.maximum(nonzero.sum(axis, keepdims=True), 1)
            matrix = np.ldexp(matrix, -_EXPONENT_STEP * (typical / _EXPONENT_STEP).astype(np.int32))
        return matrix.clip(-_LARGEST, _LARGEST).astype(np.float32, copy=False)


def _offset(matrix: Array) -> tuple[Array, Array] | None:
    """The two factors of the leading singular term, by power iteration, if that term dominates."""
    energies = np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)
    left = (np.arange(len(matrix)) == energies.argmax()).astype(np.float32)
    for _ in range(4):
        right = left @ matrix
        right /= np.linalg.norm(right.astype(np.float64)) or 1
        left = matrix @ right
        size = float(np.linalg.norm(left.astype(np.float64)))
        left /= size or 1
    return (left * size, right) if size**2 > _OFFSET_SHARE * energies.sum() else None
