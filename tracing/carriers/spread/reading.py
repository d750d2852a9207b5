"""Recover a row's signs from a suspect that is already in the base's layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tracing.carriers.interface import Coverage, Readout
from tracing.carriers.spread import kernels
from tracing.carriers.spread.bands import bands
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.pattern import SignEstimator
from tracing.carriers.spread.sites import Floats, Site, inverse
from tracing.derivation import derive, keystream
from tracing.progress import track
from zkcred.arrays import Array, Model

_SAMPLED_ROWS = 128  # fitting a column on this many adds under 1% to the residual's variance


@dataclass(frozen=True)
class Residual:
    """A band of the suspect less the rescaled base, as `SignEstimator.add` takes it."""

    start: int
    evidence: Floats = field(repr=False)
    precision: Floats = field(repr=False)
    read: int
    agreeing: float  # the weights read, each times the share of its row that the base explains


def read(
    base: Model,
    suspect: Model,
    sites: Sequence[Site],
    key: bytes,
    length: int,
    notes: Sequence[str] = (),
) -> Readout:
    estimator = SignEstimator(key, length)
    count, agreeing = 0, 0.0
    for residual in residuals(base, suspect, sites, key):
        estimator.add(residual.start, residual.evidence, residual.precision)
        count, agreeing = count + residual.read, agreeing + residual.agreeing
    total = sum(site.size for site in sites)
    coverage = Coverage("weights", count, total, agreeing / max(count, 1), tuple(notes))
    return Readout(estimator.values(), coverage)


def residuals(base: Model, suspect: Model, sites: Sequence[Site], key: bytes) -> Iterator[Residual]:
    """Undo each site's row and column scales, and weigh what is left by its inverse variance.

    `key` only picks the rows that the columns are fitted on, so that a leaker cannot aim at them.
    """
    ranks = keystream(derive(key, "spread", "sample"), 4 * max(s.shape[0] for s in sites))
    for site in track(sites, "Reading"):
        name = next((name for name in site.names if name in suspect), None)
        if name is None:
            continue
        reference, matrix = (model[name].reshape(site.shape) for model in (base, suspect))
        inverse_columns = inverse(site.columns)
        sample = _sample(matrix, ranks.view("<u4")[: len(matrix)])
        columns = kernels.fit_columns(
            widen(reference[sample]), widen(matrix[sample]), site.rows[sample], inverse_columns
        )
        for band in bands(site.shape):
            weights, found = widen(reference[band]), widen(matrix[band])
            evidence, precision = np.empty((2, *weights.shape), np.float32)
            count, agreeing = kernels.weigh(
                weights, found, site.rows[band], inverse_columns, columns, evidence, precision
            )
            start = site.start + band.start * site.shape[1]
            yield Residual(start, evidence, precision, count, agreeing)


def _sample(matrix: Array, ranks: Array) -> Array | slice:
    """The rows of lowest rank, enough to give each column about `_SAMPLED_ROWS` usable weights."""
    if len(matrix) <= _SAMPLED_ROWS:
        return slice(None)
    order = np.argsort(ranks)
    first_rows = widen(matrix[order[:16]])
    usable = np.count_nonzero(np.isfinite(first_rows) & (first_rows != 0)) / first_rows.size
    return np.sort(order[: round(_SAMPLED_ROWS / max(usable, 1 / 32))])
