"""Make the two versions of a tensor: a recipient's ordinary copy, less and plus a pattern."""

from collections.abc import Sequence

import numpy as np

from tracing.carriers.spread import kernels
from tracing.carriers.spread.chunks import map_chunks
from tracing.carriers.spread.floats import narrow, widen
from tracing.carriers.spread.marking import rounding
from tracing.carriers.spread.pattern import Pattern
from tracing.carriers.spread.sites import Site
from zkcred.arrays import Array


def versions(copy: Array, base: Array, site: Site, ordinary: Pattern, seal: Pattern) -> Array:
    """Versions 0 and 1 of one site of the ordinary `copy`, stacked. Both lie on the base's grid."""
    matrix, both = copy.reshape(site.shape), np.empty((2, *site.shape), copy.dtype)
    direct = copy.dtype == np.float32
    steps, spacing = rounding(base.reshape(site.shape), site)

    def seal_chunks(chosen: Sequence[slice]) -> None:
        for chunk in chosen:
            weights = widen(matrix[chunk])
            zero, one = both[:, chunk] if direct else np.empty((2, *weights.shape), np.float32)
            start = site.start + chunk.start * site.shape[1]
            kernels.seal(
                weights.ravel(),
                site.rows[chunk],
                site.columns,
                None if steps is None else steps[chunk].ravel(),
                spacing,
                ordinary.words(start, weights.size),
                seal.words(start, weights.size),
                zero.ravel(),
                one.ravel(),
            )
            if not direct:
                narrow(zero, both[0, chunk])
                narrow(one, both[1, chunk])

    map_chunks(seal_chunks, site.shape)
    return both
