"""Recover a row's signs from a suspect that is already in the base's layout."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from tracing.alignment import Alignment
from tracing.carriers.interface import Context, Coverage, Readout, Weighed
from tracing.carriers.spread import fit_kernels
from tracing.carriers.spread.banded import BandedSite
from tracing.carriers.spread.chunks import chunk_jobs, chunks, map_chunks
from tracing.carriers.spread.directions import BANDS, stored_directions
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.parts import LAST_BAND, PartSums
from tracing.carriers.spread.pattern import Pattern, SignEstimator
from tracing.carriers.spread.sites import Floats, Site, inverse
from tracing.derivation import derive, keystream
from tracing.progress import track
from tracing.updates import Directions
from zkcred.arrays import Array, Model
from zkcred.threads import Job, in_threads

# What some of a site's weights add to a `SignEstimator`, for each band.
SiteSums: TypeAlias = tuple[Site, Sequence[Array]]

_SAMPLED_ROWS = 128  # fitting a column on this many adds under 1% to the residual's variance


class Weigher:
    """Takes the rescaled base from the suspect, and weights what is left by its inverse variance.

    `key` only picks the rows that the columns are fitted on, so that a leaker cannot aim at them.
    """

    def __init__(self, base: Model, suspect: Alignment, sites: Sequence[Site], key: bytes) -> None:
        self._base, self._suspect, self._sites = base, suspect, sites
        tallest = max(site.shape[0] for site in sites)
        self._ranks = keystream(derive(key, "spread", "sample"), 4 * tallest).view("<u4")
        # For each chunk: the weights read, and their count by how well each row fits the base.
        self._counts: list[tuple[int, float]] = []

    def found_sites(self) -> Iterable[Site]:
        return track([site for site in self._sites if self._name(site)], "Reading")

    def _name(self, site: Site) -> str:
        return next((name for name in site.names if name in self._suspect), "")

    def weigh_whole(self, site: Site) -> Floats:
        """Two matrices: every weight's evidence, and then its precision."""
        whole = np.empty((2, *site.shape), np.float32)
        weigh_chunk = self.fit(site, whole)
        map_chunks(lambda chosen: [weigh_chunk(chunk) for chunk in chosen], site.shape)
        return whole

    def weigh(self, site: Site) -> Iterator[Weighed]:
        """The arguments of `SignEstimator.add`, for a few rows at a time."""
        yield from map(self.fit(site), chunks(site.shape))

    def fit(self, site: Site, whole: Floats | None = None) -> Callable[[slice], Weighed]:
        """Fit the site's columns. The result weighs a chunk, in any thread, into `whole`."""
        name = self._name(site)
        reference, matrix = (each[name].reshape(site.shape) for each in (self._base, self._suspect))
        inverse_columns = inverse(site.columns)
        sample = _sample(matrix, self._ranks[: len(matrix)])
        columns = fit_kernels.fit_columns(
            widen(reference[sample]), widen(matrix[sample]), site.rows[sample], inverse_columns
        )

        def weigh_chunk(chunk: slice) -> Weighed:
            weights, found = widen(reference[chunk]), widen(matrix[chunk])
            out = np.empty((2, *weights.shape), np.float32) if whole is None else whole[:, chunk]
            evidence, precision = out[0], out[1]
            counts = fit_kernels.weigh(
                weights, found, site.rows[chunk], inverse_columns, columns, evidence, precision
            )
            self._counts.append(counts)
            return site.start + chunk.start * site.shape[1], evidence, precision

        return weigh_chunk

    def coverage(self) -> Coverage:
        read = sum(count for count, _ in self._counts)
        agreeing = math.fsum(count for _, count in self._counts)  # the same in any order
        total = sum(site.size for site in self._sites)
        return Coverage("weights", read, total, agreeing / max(read, 1), self._suspect.notes)


def read_into(
    estimators: Sequence[SignEstimator],
    base: Model,
    suspect: Alignment,
    sites: Sequence[Site],
    key: bytes,
) -> Coverage:
    """Give each estimator every weight's evidence."""
    weigher = Weigher(base, suspect, sites, key)
    for site in weigher.found_sites():
        for weighed in weigher.weigh(site):
            for estimator in estimators:
                estimator.add(*weighed)
    return weigher.coverage()


def read_in_parts(
    context: Context, suspect: Alignment, sites: Sequence[Site], directions: Model
) -> Readout:
    """Read each site as a part and, where it has `directions`, each of their bands too."""
    weigher = Weigher(context.base, suspect, sites, context.key)
    sums = PartSums(context.key, context.length, sites, BANDS if directions else 1)
    for site, bands in in_threads(_reading_jobs(weigher, sums.whole.pattern, directions)):
        *in_bands, rest = bands
        for band, band_sums in enumerate(in_bands):
            sums.add(site, band, band_sums)
        sums.add(site, LAST_BAND, rest)
    again = partial(_residuals, weigher, directions)
    readout = sums.readout(weigher.coverage(), sums.whole.precision(), suspect.related, again)
    return replace(readout, sources=suspect.sources)


def _reading_jobs(weigher: Weigher, pattern: Pattern, directions: Model) -> Iterator[Job[SiteSums]]:
    def read_bands(site: Site, tuned: Directions) -> SiteSums:
        return site, BandedSite(site, tuned, weigher.weigh_whole(site)).sums(pattern)

    def read_chunks(
        site: Site, weigh_chunk: Callable[[slice], Weighed], chosen: Sequence[slice]
    ) -> SiteSums:
        sums = np.zeros((2, pattern.length), np.float32)
        for chunk in chosen:
            pattern.correlate(weigh_chunk(chunk), sums)
        return site, [sums]

    for site in weigher.found_sites():
        if tuned := stored_directions(directions, site):
            # It fetches tensors, and has threads of its own, so it stays in the calling thread.
            yield partial(read_bands, site, tuned), 0
        else:
            yield from chunk_jobs(partial(read_chunks, site, weigher.fit(site)), site.shape)


def _residuals(weigher: Weigher, directions: Model) -> Iterator[Iterable[Weighed]]:
    for site in weigher.found_sites():
        if tuned := stored_directions(directions, site):
            yield from BandedSite(site, tuned, weigher.weigh_whole(site)).residuals()
        else:
            yield weigher.weigh(site)


def _sample(matrix: Array, ranks: Array) -> Array | slice:
    """The rows of lowest rank, enough to give each column about `_SAMPLED_ROWS` usable weights."""
    if len(matrix) <= _SAMPLED_ROWS:
        return slice(None)
    order = np.argsort(ranks)
    first_rows = widen(matrix[order[:16]])
    usable = np.count_nonzero(np.isfinite(first_rows) & (first_rows != 0)) / first_rows.size
    return np.sort(order[: round(_SAMPLED_ROWS / max(usable, 1 / 32))])
