"""Tell which of a suspect's matrices is which of the base's, when only the columns' order is known.

A matrix's signature is the correlations between a few known columns. It does not depend on the
order, signs or scales of the rows, adds up when matrices are fused, and fades as rows are removed.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from tracing.alignment.channels import deviations, sample_columns
from tracing.alignment.tensors import Floats, Indices, balanced, standardised, unit
from tracing.alignment.views import MatrixView
from zkcred.arrays import Array

WIDTH = 32
_RIVALS = 8  # kept for each of the base's matrices, which may have been split into that many
_triangle = cache(np.triu_indices)


class ViewPair(NamedTuple):
    target: MatrixView
    source: MatrixView
    score: float  # the correlation of their signatures
    unbalanced_score: float  # the same without balancing; only this survives a rotation of the rows


def signature(matrix: Array, channels: Indices) -> Floats:
    """The columns' correlations, with the rows balanced and as they stand."""
    columns = sample_columns(matrix, channels, WIDTH)
    grams = np.stack([part.T @ part for part in (balanced(columns), unit(columns, axis=0))])
    lengths = np.sqrt(np.maximum(np.einsum("kii->ki", grams), np.float32(1e-20)))
    above, below = _triangle(columns.shape[1], 1)
    correlations: Floats = grams[:, above, below] / (lengths[:, above] * lengths[:, below])
    return correlations


def agreeing_pairs(
    ours: Mapping[MatrixView, Floats], theirs: Mapping[MatrixView, Floats]
) -> Iterator[ViewPair]:
    """The pairs of views whose signatures agree beyond chance."""
    targets, sources = list(ours), list(theirs)
    x, y = _variants(ours.values()), _variants(theirs.values())
    for start in range(0, x.shape[1], 256):
        scores = x[:, start : start + 256] @ y.swapaxes(1, 2)
        best = scores.max(axis=0)
        keep = min(_RIVALS, best.shape[1])
        rivals = np.sort(np.argpartition(-best, keep - 1, axis=1)[:, :keep], axis=1)
        likely = deviations(np.take_along_axis(best, rivals, axis=1), x.shape[2]) > 4
        for i, rank in zip(*np.nonzero(likely), strict=True):
            j = rivals[i, rank]
            score, unbalanced_score = float(best[i, j]), float(scores[1, i, j])
            yield ViewPair(targets[start + i], sources[j], score, unbalanced_score)


def _variants(signatures: Iterable[Floats]) -> Floats:
    """Each signature balanced, unbalanced, and in magnitudes, which ignore the columns' signs."""
    stacked = np.stack(list(signatures), axis=1)
    return standardised(np.concatenate([stacked, np.abs(stacked[:1])]))
