"""A fine-tune's own directions, found from the base and its parent.

Base minus parent is nearly of low rank, and the mark is not. So a leaker who has the parent keeps
the strongest directions, and learns its own mark in all the others. A band is a run of those
singular vectors: the first, the second, the next two, and so on. Each is read as a part of its own.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tracing.alignment import align
from tracing.alignment.tensors import finite, unit
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.sites import Site
from tracing.models import DescribedModel, TensorSpec, describe, is_float
from tracing.progress import track
from tracing.updates import Directions, strongest_directions
from zkcred.arrays import Array, LazyModel, Model

EDGES = (0, 1, 2, 4, 8, 16, 32)  # all that lies beyond them is the last band
BANDS = len(EDGES)

_LEAST_COSINE = 0.3
_LEAST_INHERITED = 0.05  # of the weights; unrelated networks learn a few similar filters
_SAMPLED_ROWS = 32
_CAST = 2.0**-8  # the most that saving as bfloat16 changes a weight, relative to its size
_CAST_OF_TINY = 2.0**-25  # the same for float16's smallest weights


def align_parent(base: Model, parent: Model, names: Sequence[str]) -> Model | None:
    """The parent's versions of those of the base's tensors that came from it, or None if few did.

    Alignment pairs by name what it cannot recognise, and a new head is no fine-tune of the old one.
    """
    aligned, specs = align(base, parent, names), describe(base)
    if aligned is None:
        return None
    inherited = [name for name in aligned if _cosine(base[name], aligned[name]) > _LEAST_COSINE]
    held, wanted = (sum(specs[name].size for name in each) for each in (inherited, names))
    return LazyModel(inherited, aligned.__getitem__) if held > _LEAST_INHERITED * wanted else None


def _cosine(ours: Array, theirs: Array) -> float:
    rows = slice(None, None, -(-len(ours) // _SAMPLED_ROWS))
    first, second = (unit(finite(each[rows]).ravel()) for each in (ours, theirs))
    return float(first @ second)


def frozen_tensors(base: Model, parent: Model) -> set[str] | None:
    """The base's matrices that equal the parent's, or None if the two are unrelated."""
    specs = describe(base)
    names = [name for name, spec in specs.items() if len(spec.shape) > 1 and is_float(spec.dtype)]
    aligned = align_parent(base, parent, names)
    if aligned is None:
        return None
    return {name for name in track(aligned, "Comparing") if _is_same(base[name], aligned[name])}


def _is_same(ours: Array, theirs: Array) -> bool:
    """Whether they differ by no more than a change of dtype. Most differ in the first row."""
    for rows in (slice(1), slice(None)):
        first, second = widen(ours[rows]), widen(theirs[rows])
        if not np.allclose(first, second, rtol=_CAST, atol=_CAST_OF_TINY):
            return False
    return True


def find_directions(base: Model, sites: Sequence[Site], parent: Model) -> Model | None:
    """A lazy model of each site's directions, or None if the parent is unrelated to the base.

    A site's array holds the left vectors, the right vectors, and a last row of their sizes.
    Columns of zeros fill it up where the fine-tune has fewer directions.
    """
    aligned = align_parent(base, parent, [name for site in sites for name in site.names])
    if aligned is None:
        return None
    site_of = {site.names[0]: site for site in sites if any(n in aligned for n in site.names)}
    specs = {
        name: TensorSpec(np.dtype(np.float32), (sum(site.shape) + 1, _most_directions(site)))
        for name, site in site_of.items()
    }

    def fetch(name: str) -> Array:
        site, stored = site_of[name], np.zeros(specs[name].shape, np.float32)
        ours, theirs = base[name], aligned[next(n for n in site.names if n in aligned)]
        if not _is_same(ours, theirs):
            tuning = (widen(ours) - widen(theirs)).reshape(site.shape)
            tuning[~(np.abs(tuning) < 1e10)] = 0  # the parent lacks these weights
            left, sizes, right = strongest_directions(tuning, stored.shape[1])
            stored[:, : len(sizes)] = np.vstack([left, right, sizes])
        return stored

    return DescribedModel(specs, fetch)


def _most_directions(site: Site) -> int:
    return max(1, min(EDGES[-1], min(site.shape) // 4))


def stored_directions(stored: Model, site: Site) -> Directions | None:
    """None for a site that the parent lacks, or that was frozen."""
    array = stored.get(site.names[0])
    if array is None or not array[-1].any():
        return None
    height = site.shape[0]
    found = Directions(array[:height], array[-1], array[height:-1])
    return found.first(int(np.count_nonzero(found.sizes)))


def band_slices(count: int) -> list[slice]:
    """The bands of `count` directions."""
    edges = [*(edge for edge in EDGES if edge < count), count]
    return [slice(low, high) for low, high in pairwise(edges)]
