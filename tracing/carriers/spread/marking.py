"""Write a row into a model, one tensor at a time, and read each back as it is written."""

import threading
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from tracing.carriers.interface import Embedding, Row, Values
from tracing.carriers.spread import kernels
from tracing.carriers.spread.chunks import map_chunks
from tracing.carriers.spread.floats import limits, narrow, widen
from tracing.carriers.spread.grids import even_steps
from tracing.carriers.spread.pattern import Pattern, SignEstimator
from tracing.carriers.spread.sites import Floats, Site
from tracing.models import DescribedModel, describe
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput

# The gap between values relative to their size, the finest gap, and the largest value.
Spacing: TypeAlias = tuple[np.float32, np.float32, np.float32]


def mark(model: Model, sites: Sequence[Site], key: bytes, row: Row) -> Embedding:
    """A lazy copy of `model` that carries `row`. Nothing done to the copy reaches `model`."""
    site_of = {name: site for site in sites for name in site.names}
    signs = np.where(row, np.float32(1), np.float32(-1))
    estimator, lock = SignEstimator(key, len(row)), threading.Lock()
    unread = {site.start: site for site in sites}

    def fetch(name: str) -> Array:
        tensor = model[name]
        if name not in site_of:
            return tensor.copy() if tensor.flags.writeable else tensor
        marked, sums = _mark_tensor(tensor, site_of[name], estimator.pattern, signs)
        with lock:
            if unread.pop(site_of[name].start, None):
                estimator.sums += sums
        return marked

    def read_back(_: Model) -> Values:
        for site in list(unread.values()):
            fetch(site.names[0])
        return estimator.values()

    return Embedding(DescribedModel(describe(model), fetch), read_back)


def rounding(matrix: Array, site: Site) -> tuple[Floats | None, Spacing]:
    """The site's grid as the kernels take it: each weight's step if it has one, and the spacing."""
    grid = site.grid
    steps = even_steps(matrix, grid.axis, grid.run) if grid.run else None
    spacing = (
        np.float32(2 ** (1 - grid.precision)),
        np.float32(2**grid.finest),
        np.float32(limits(matrix.dtype).max),
    )
    return steps, spacing


def _mark_tensor(
    tensor: Array, site: Site, pattern: Pattern, signs: Floats
) -> tuple[Array, Floats]:
    """The marked tensor, and what it adds to the sums of a `SignEstimator`."""
    if tensor.size != site.size:
        raise MalformedInput(f"tensor {site.names[0]!r} does not have the base's shape")
    matrix, marked = tensor.reshape(site.shape), np.empty(site.shape, tensor.dtype)
    direct = tensor.dtype == np.float32
    steps, spacing = rounding(matrix, site)

    def mark_chunks(chosen: Sequence[slice]) -> Floats:
        sums = np.zeros((2, len(signs)), np.float32)
        for chunk in chosen:
            weights = widen(matrix[chunk])
            out = marked[chunk] if direct else np.empty(weights.shape, np.float32)
            start = site.start + chunk.start * site.shape[1]
            kernels.mark(
                weights.ravel(),
                site.rows[chunk],
                site.columns,
                None if steps is None else steps[chunk].ravel(),
                spacing,
                pattern.words(start, out.size),
                pattern.shifts(start, out.size),
                start,
                signs,
                out.ravel(),
                sums,
            )
            if not direct:
                narrow(out, marked[chunk])
        return sums

    sums = reduce(np.add, map_chunks(mark_chunks, site.shape))
    return marked.reshape(tensor.shape), sums
