"""The arithmetic that undoes a mixing of rows within attention heads.

A least-squares fit to the base removes part of the mark: the share is its number of unknowns
over the number of weights. So no fit is made with fewer than two weights for each unknown.
"""

from typing import NamedTuple

import numpy as np

from tracing.alignment.channels import SHORT_CHANNEL, STRONG_COSINE, ChannelMatch, sample_columns
from tracing.alignment.orders import Order
from tracing.alignment.tensors import Floats, Indices, finite, unit
from zkcred.arrays import Array

_STRONG_OVERLAP = 0.7
_LARGEST_HEAD = 256  # rows; in this file a head is always an attention head


class MixedHeads(NamedTuple):
    """The attention heads whose rows the suspect holds as mixtures of one another."""

    size: int  # rows in a head
    starts: Indices  # the first row of each, in the base
    gain: float  # the share of the matrix's variance that only their unmixing explains


def head_sizes(rows: tuple[int, int]) -> list[int]:
    """The sizes of attention head that two matrices with these numbers of rows could have."""
    shared = int(np.gcd(*rows))
    largest = min(_LARGEST_HEAD, min(rows) // 2)
    return [size for size in range(4, largest + 1) if shared % size == 0]


def match_heads(
    base: Array, suspect: Array, columns: Order, rows: ChannelMatch, sizes: list[int]
) -> tuple[ChannelMatch, MixedHeads] | None:
    """Improve on `rows` by pairing attention heads that span the same subspace, if any do.

    Mixing a head's rows changes each of them, but not their span. `sizes` are the sizes to try.
    """
    sizes = [size for size in sizes if 2 * size <= len(columns.known)]
    # Among rows of a few numbers, some group spans any other's subspace nearly as well as its own.
    # And a few rows are an output layer's, whose mark would be removed as if it were a mixing.
    if not sizes or min(len(columns.known), len(base)) < SHORT_CHANNEL:
        return None
    x, y = unit_columns(base, suspect, columns, max(768, 4 * max(sizes)))
    y = unit(y)
    strong = rows.cosines > STRONG_COSINE
    matched = strong, np.isin(np.arange(len(y)), rows.order.places[strong])

    # Try each size on a few heads, and take the smallest of the best. Every multiple of the true
    # size fits as well, and would remove more of the mark.
    trials = [_pair_heads(x, y, matched, size, sample=2) for size in sizes]
    scores = np.array([overlaps.mean() if len(overlaps) else 0 for *_, overlaps in trials], float)
    if scores.max() < _STRONG_OVERLAP:
        return None
    size = sizes[np.flatnonzero(scores > scores.max() - 0.02)[0]]

    ours, theirs, overlaps = _pair_heads(x, y, matched, size, sample=len(x))
    fit_by_rows = (rows.cosines**2).reshape(-1, size).mean(axis=1)[ours]
    better = overlaps > np.maximum(_STRONG_OVERLAP, fit_by_rows + 0.1)
    if not better.any():
        return None
    heads, partners = ours[better], theirs[better]
    places = np.where(strong, rows.order.places, -1)
    cosines = np.where(strong, rows.cosines, np.float32(0))
    places.reshape(-1, size)[heads] = partners[:, None] * size + np.arange(size)
    cosines.reshape(-1, size)[heads] = np.sqrt(overlaps[better, None])

    # Rows that were too noisy to pair off may yet be in place, which is no mixing.
    our_heads, their_heads = (matrix.reshape(-1, size, x.shape[1]) for matrix in (x, y))
    in_place = (unit(our_heads[heads]) * their_heads[partners]).sum(axis=2) ** 2
    fit_as_is = np.maximum(fit_by_rows[better], in_place.mean(axis=1))
    gain = float((overlaps[better] - fit_as_is).sum()) * size / min(len(x), len(y))
    return ChannelMatch(Order(places, len(y)), cosines), MixedHeads(size, heads * size, gain)


def _pair_heads(
    x: Floats, y: Floats, matched: tuple[Array, Array], size: int, sample: int
) -> tuple[Indices, Indices, Floats]:
    """Give about `sample` heads of x the head of y whose span overlaps theirs most.

    Heads whose rows are mostly `matched` already take no part. Returns the heads' numbers, their
    partners' numbers, and the overlaps, from 0 for chance to 1 for the same span.
    """
    ours, theirs = (np.flatnonzero(rows.reshape(-1, size).mean(axis=1) < 0.75) for rows in matched)
    ours = ours[:: max(1, len(ours) // sample)] if len(theirs) else ours[:0]
    our_heads, their_heads = (matrix.reshape(-1, size, x.shape[1]) for matrix in (x, y))
    partners, shared = np.zeros_like(ours), np.zeros(len(ours), np.float32)
    for index, head in enumerate(ours):
        basis = _orthonormal(our_heads[head])
        energies = ((y @ basis.T) ** 2).reshape(len(their_heads), -1).sum(axis=1)
        partners[index] = theirs[energies[theirs].argmax()]
        shared[index] = ((_orthonormal(their_heads[partners[index]]) @ basis.T) ** 2).sum() / size
    chance = size / x.shape[1]
    return ours, partners, (shared - chance) / (1 - chance)


def unmix(base: Array, suspect: Floats, heads: MixedHeads, known: Indices) -> None:
    """Replace each of the suspect's heads by the mixture of its rows that is nearest the base's."""
    for start in heads.starts:
        head = slice(start, start + heads.size)
        x, y = finite(base[head, known]), finite(suspect[head, known])
        # Norm gains may have been folded into the columns; mixing must not try to undo that.
        fitted = y
        for _ in range(3):
            scales = np.linalg.norm(x, axis=0) / (np.linalg.norm(fitted, axis=0) + 1e-20)
            scaled = (y * scales).astype(np.float64)
            mixture = np.linalg.solve(_regularised(scaled @ scaled.T), scaled @ x.T).T
            fitted = mixture.astype(np.float32) @ y
        suspect[head, known] = fitted


def unit_columns(base: Array, suspect: Array, columns: Order, width: int) -> tuple[Floats, Floats]:
    """Samples of both, with each column scaled to length one: a rotation of rows keeps lengths."""
    x = sample_columns(base, columns.known, width)
    y = sample_columns(suspect, columns.known_places, width)
    return unit(x, axis=0), unit(y, axis=0)


def _regularised(gram: Array) -> Array:
    regular: Array = gram + (1e-7 * gram.diagonal().mean() + 1e-30) * np.eye(len(gram))
    return regular


def _orthonormal(head: Floats) -> Floats:
    rows = head.astype(np.float64)
    whitening = np.linalg.inv(np.linalg.cholesky(_regularised(rows @ rows.T)))
    return whitening.astype(np.float32) @ head
