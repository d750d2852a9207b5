"""Keyed orthonormal directions, which no one stores. spec/trained-carriers.md defines them."""

import numpy as np
from numpy.typing import NDArray

from tracing.derivation import derive, keystream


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
