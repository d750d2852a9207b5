"""Recover a row's signs from a suspect that is already in the base's layout."""

from collections.abc import Sequence

import numpy as np

from tracing.alignment import Alignment
from tracing.carriers.interface import Coverage
from tracing.carriers.spread import kernels
from tracing.carriers.spread.bands import bands
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.pattern import SignEstimator
from tracing.carriers.spread.sites import Site, inverse
from tracing.derivation import derive, keystream
from tracing.progress import track
from zkcred.arrays import Array, Model

_SAMPLED_ROWS = 128  # fitting a column on this many adds under 1% to the residual's variance


def read_into(
    estimators: Sequence[SignEstimator],
    base: Model,
    suspect: Alignment,
    sites: Sequence[Site],
    key: bytes,
) -> Coverage:
    """Give the estimators the suspect less the rescaled base, weighted by its inverse variance.

    `key` only picks the rows that the columns are fitted on, so that a leaker cannot aim at them.
    """
    ranks = keystream(derive(key, "spread", "sample"), 4 * max(s.shape[0] for s in sites))
    # `agreeing` counts each weight that was read by the share of its row that the base explains.
    read, agreeing = 0, 0.0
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
            band_read, band_agreeing = kernels.weigh(
                weights, found, site.rows[band], inverse_columns, columns, evidence, precision
            )
            read, agreeing = read + band_read, agreeing + band_agreeing
            for estimator in estimators:
                estimator.add(site.start + band.start * site.shape[1], evidence, precision)
    total = sum(site.size for site in sites)
    return Coverage("weights", read, total, agreeing / max(read, 1), suspect.notes)


def _sample(matrix: Array, ranks: Array) -> Array | slice:
    """The rows of lowest rank, enough to give each column about `_SAMPLED_ROWS` usable weights."""
    if len(matrix) <= _SAMPLED_ROWS:
        return slice(None)
    order = np.argsort(ranks)
    first_rows = widen(matrix[order[:16]])
    usable = np.count_nonzero(np.isfinite(first_rows) & (first_rows != 0)) / first_rows.size
    return np.sort(order[: round(_SAMPLED_ROWS / max(usable, 1 / 32))])
