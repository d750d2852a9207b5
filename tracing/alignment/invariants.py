"""Guess the order of a matrix's columns when its rows have been permuted too.

How peaked a column is depends on no order, sign or scale. Multiplying such statistics back and
forth through the matrix's magnitudes (block Lanczos) gives each column a short description that
follows it through a permutation, and gives the matrix a profile that no permutation changes.
"""

from typing import NamedTuple

import numpy as np

from tracing.alignment.orders import Order
from tracing.alignment.tensors import Floats, balanced, finite, unit
from zkcred.arrays import Array

_STEPS = 8
_BLOCK = 4
SHORTEST_AXIS = 16


class Invariants(NamedTuple):
    profile: Floats
    columns: Floats  # a description of each column


def invariants(view: Array) -> Invariants:
    magnitudes = np.abs(finite(view))
    matrix = balanced(magnitudes.sum(axis=2) if view.shape[2] > 1 else magnitudes[:, :, 0])
    del magnitudes
    # The root shrinks single huge weights, which would otherwise be all that the statistics see.
    np.sqrt(matrix, out=matrix)
    matrix -= matrix.mean(axis=0)
    squares = matrix * matrix
    by_row = _centred(np.stack([squares.sum(axis=1), np.einsum("ij,ij->i", squares, matrix)], 1))
    by_column = np.stack([squares.sum(axis=0), np.einsum("ij,ij->j", squares, matrix)], 1)
    block = np.concatenate([_centred(by_column), matrix.T @ by_row], axis=1)

    left, right = (np.zeros((length, 0), np.float32) for length in matrix.shape)
    profile = []
    for _ in range(min(_STEPS, min(matrix.shape) // (2 * _BLOCK))):
        right, gains = _extend(right, block)
        left, more = _extend(left, matrix @ right[:, -_BLOCK:])
        block = matrix.T @ left[:, -_BLOCK:]
        profile += [gains, more]
    # Each step magnifies noise, so the later ones count for less.
    trust = np.repeat(np.float32(0.75) ** np.arange(len(profile) // 2, dtype=np.float32), _BLOCK)
    logs = np.log(np.concatenate(profile) + np.float32(1e-9))
    return Invariants(logs * np.repeat(trust, 2), right * trust)


def guess_column_order(ours: Invariants, theirs: Invariants) -> Order:
    """An order of the columns that is right more often than not, if the matrices are related."""
    x, y = unit(ours.columns), unit(theirs.columns)
    best = np.empty(len(x), np.intp)
    clarity = np.empty(len(x), np.float32)
    for start in range(0, len(x), 1024):
        part = slice(start, start + 1024)
        cosines = x[part] @ y.T
        best[part] = cosines.argmax(axis=1)
        second, first = np.partition(cosines, -2, axis=1)[:, -2:].T
        clarity[part] = (1 - second) / (1.001 - first)
    ranked = np.argsort(-clarity, kind="stable")[: max(SHORTEST_AXIS, min(96, len(x) // 2))]
    ranked = ranked[np.unique(best[ranked], return_index=True)[1]]
    places = np.full(len(x), -1)
    places[ranked] = best[ranked]
    return Order(places, len(y))


def _centred(columns: Floats) -> Floats:
    centred: Floats = columns - columns.mean(axis=0)
    return centred


def _extend(basis: Floats, block: Floats) -> tuple[Floats, Floats]:
    """Append what is new in `block` to an orthonormal basis, with signs that follow the data."""
    new, triangle = np.linalg.qr(block - basis @ (basis.T @ block))
    gains = np.diagonal(triangle)
    return np.concatenate([basis, new * np.sign(gains)], axis=1), np.abs(gains)
