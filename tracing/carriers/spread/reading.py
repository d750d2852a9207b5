"""Recover a row's signs from a suspect that is already in the base's layout."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from tracing.alignment import Alignment
from tracing.carriers.interface import Context, Coverage, Readout, Weighed
from tracing.carriers.spread import fit_kernels
from tracing.carriers.spread.banded import BandedSite
from tracing.carriers.spread.chunks import chunks
from tracing.carriers.spread.directions import BANDS, stored_directions
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.parts import LAST_BAND, PartSums
from tracing.carriers.spread.pattern import SignEstimator
from tracing.carriers.spread.sites import Floats, Site, inverse
from tracing.derivation import derive, keystream
from tracing.progress import track
from zkcred.arrays import Array, Model

_SAMPLED_ROWS = 128  # fitting a column on this many adds under 1% to the residual's variance


class Weigher:
    """Takes the rescaled base from the suspect, and weights what is left by its inverse variance.

    `key` only picks the rows that the columns are fitted on, so that a leaker cannot aim at them.
    """

    def __init__(self, base: Model, suspect: Alignment, sites: Sequence[Site], key: bytes) -> None:
        self._base, self._suspect, self._sites = base, suspect, sites
        tallest = max(site.shape[0] for site in sites)
        self._ranks = keystream(derive(key, "spread", "sample"), 4 * tallest).view("<u4")
        # `_agreeing` counts each weight that was read by how well its row fits the base.
        self._read, self._agreeing = 0, 0.0

    def found_sites(self) -> Iterable[Site]:
        return track([site for site in self._sites if self._name(site)], "Reading")

    def _name(self, site: Site) -> str:
        return next((name for name in site.names if name in self._suspect), "")

    def weigh_whole(self, site: Site) -> Floats:
        """Two matrices: every weight's evidence, and then its precision."""
        whole = np.empty((2, *site.shape), np.float32)
        for _ in self.weigh(site, whole):
            pass
        return whole

    def weigh(self, site: Site, whole: Floats | None = None) -> Iterator[Weighed]:
        """The arguments of `SignEstimator.add`, for a few rows at a time, kept in `whole`."""
        name = self._name(site)
        reference, matrix = (each[name].reshape(site.shape) for each in (self._base, self._suspect))
        inverse_columns = inverse(site.columns)
        sample = _sample(matrix, self._ranks[: len(matrix)])
        columns = fit_kernels.fit_columns(
            widen(reference[sample]), widen(matrix[sample]), site.rows[sample], inverse_columns
        )
        for chunk in chunks(site.shape):
            weights, found = widen(reference[chunk]), widen(matrix[chunk])
            out = np.empty((2, *weights.shape), np.float32) if whole is None else whole[:, chunk]
            read, agreeing = fit_kernels.weigh(
                weights, found, site.rows[chunk], inverse_columns, columns, out[0], out[1]
            )
            self._read += read
            self._agreeing += agreeing
            yield site.start + chunk.start * site.shape[1], out[0], out[1]

    def coverage(self) -> Coverage:
        total, fit = sum(site.size for site in self._sites), self._agreeing / max(self._read, 1)
        return Coverage("weights", self._read, total, fit, self._suspect.notes)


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
    for site in weigher.found_sites():
        if tuned := stored_directions(directions, site):
            sums.add_bands(site, BandedSite(site, tuned, weigher.weigh_whole(site)))
        else:
            sums.add(site, LAST_BAND, weigher.weigh(site))
    again = partial(_residuals, weigher, directions)
    return sums.readout(weigher.coverage(), sums.whole.precision(), suspect.related, again)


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
