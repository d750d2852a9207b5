"""Small steps that several carriers share. spec/trained-carriers.md defines the keyed ones."""

import numpy as np
from numpy.typing import NDArray

from tracing.derivation import derive, keystream
from tracing.models import DescribedModel, describe
from zkcred.arrays import Array, Model


def keyed_order(key: bytes, size: int) -> NDArray[np.intp]:
    """A secret permutation of range(size): the stable order of 64-bit draws."""
    return np.argsort(keystream(key, 8 * size).view("<u8"), kind="stable")


def keyed_directions(key: bytes, count: int, size: int) -> NDArray[np.float64]:
    """`count` orthonormal rows of `size` values: rows of the DCT-IV, shuffled and signed by key."""
    rows = keyed_order(derive(key, "directions", "rows"), size)[:count]
    columns = keyed_order(derive(key, "directions", "columns"), size)
    signs = 1.0 - 2 * (keystream(derive(key, "directions", "signs"), size) & 1)
    angles = np.outer(2 * rows + 1, 2 * columns + 1) % (8 * size) * (np.pi / (4 * size))
    directions: NDArray[np.float64] = np.cos(angles) * (signs * np.sqrt(2 / size))
    return directions


def agreement(found: Array, expected: Array) -> float:
    """The cosine between two arrays, or 0 if it is negative or undefined."""
    with np.errstate(over="ignore", invalid="ignore"):
        cosine = np.vdot(found, expected) / (np.linalg.norm(found) * np.linalg.norm(expected))
    return min(float(cosine), 1.0) if cosine > 0 else 0.0


def replaced(model: Model, tensors: Model) -> Model:
    """A lazy view of `model` in which `tensors` stand in for their namesakes."""
    return DescribedModel(
        describe(model), lambda name: (tensors if name in tensors else model)[name]
    )
