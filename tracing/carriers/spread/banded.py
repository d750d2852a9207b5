"""Split what was read from one site into the bands of its fine-tune's directions."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tracing.carriers.interface import Values, Weighed
from tracing.carriers.spread.chunks import chunks
from tracing.carriers.spread.directions import band_slices
from tracing.carriers.spread.kernels import coefficient, next_run
from tracing.carriers.spread.pattern import Pattern
from tracing.carriers.spread.sites import Floats, Site, inverse
from tracing.updates import Directions, Update
from zkcred.arrays import Array
from zkcred.jit import kernel


def project(site: Site, weighed: Floats, left: Floats, right: Floats) -> tuple[Floats, Floats]:
    """E @ right and E' @ left, where E is the suspect less the base, in the base's units.

    `weighed` holds every weight's evidence, and then its precision. Unusually noisy weights are
    shrunk, or junk in a few dead channels would spread along the directions to every weight.
    """
    evidence, precision = weighed
    floor = np.float32(max(precision.mean() / 4, 1e-30))
    times_right = np.empty((site.shape[0], right.shape[1]), np.float32)
    left_times = np.zeros((left.shape[1], site.shape[1]), np.float32)
    for rows in chunks(site.shape):
        difference = _unweighted(
            evidence[rows], precision[rows], floor, site.rows[rows], site.columns
        )
        times_right[rows] = difference @ right
        left_times += left[rows].T @ difference
    return times_right, left_times.T


class BandedSite:
    """Each band's part of the suspect less the base, and last, whatever lies in no band."""

    def __init__(self, site: Site, directions: Directions, weighed: Floats) -> None:
        self._site, (self._evidence, self._precision) = site, weighed
        left, sizes, right = directions
        in_columns, in_rows = directions.beside(*project(site, weighed, left, right))
        per_row, per_column = inverse(site.rows)[:, None], inverse(site.columns)[:, None]
        self._parts: list[Update] = []  # in units of the site's amplitudes
        self._shares: list[float] = []  # of the mark
        for band in band_slices(len(sizes)):
            up = np.hstack([in_columns[:, band], left[:, band]]) * per_row
            down = np.hstack([right[:, band], in_rows[:, band]]) * per_column
            self._parts.append(Update(up, np.ascontiguousarray(down.T)))
            dimensions = (band.stop - band.start) * (sum(site.shape) - 2 * len(sizes))
            self._shares.append(dimensions / site.size)

    def residuals(self) -> Iterator[Iterable[Weighed]]:
        """Every weight's evidence and precision, for each part in turn."""
        rest = self._evidence.copy()
        for part, share in zip(self._parts, self._shares, strict=True):
            evidence = part.matrix() * self._precision
            rest -= evidence
            yield self._in_rows(evidence, share)
        yield self._in_rows(rest, 1 - sum(self._shares))

    def _in_rows(self, evidence: Floats, share: float) -> Iterator[Weighed]:
        for rows in chunks(self._site.shape):
            yield self._start(rows), evidence[rows], self._precision[rows] * np.float32(share)

    def _start(self, rows: slice) -> int:
        return int(self._site.start + rows.start * self._site.shape[1])

    def sums(self, pattern: Pattern) -> list[Values]:
        """What a `SignEstimator` would make of each part's `residuals`, in one pass."""
        totals = np.zeros((2, pattern.length), np.float32)
        correlations = np.zeros((len(self._parts), pattern.length), np.float32)
        for rows in chunks(self._site.shape):
            evidence, precision = self._evidence[rows].ravel(), self._precision[rows].ravel()
            start, count = self._start(rows), len(evidence)
            shifts = pattern.shifts(start, count)
            keyed = _keyed(evidence, precision, pattern.words(start, count), shifts, start, totals)
            for (up, down), out in zip(self._parts, correlations, strict=True):
                _add_by_position((up[rows] @ down).ravel(), keyed, shifts, start, out)
        rest = totals[0] - correlations.sum(axis=0, dtype=np.float64)
        shares = [*self._shares, 1 - sum(self._shares)]
        return [
            np.array([correlation, share * totals[1]], np.float64)
            for correlation, share in zip([*correlations, rest], shares, strict=True)
        ]


@kernel
def _unweighted(
    evidence: Array, precision: Array, floor: Any, rows: Array, columns: Array
) -> Array:
    out = np.empty_like(evidence)
    for r in range(len(rows)):
        for c in range(len(columns)):
            divisor = precision[r, c] if precision[r, c] > floor else floor
            out[r, c] = evidence[r, c] / divisor * rows[r] * columns[c]
    return out


@kernel
def _keyed(
    evidence: Array, precision: Array, words: Array, shifts: Array, start: int, sums: Array
) -> Array:
    """Add to `sums` as `kernels.correlate` does. Return precisions times coefficients."""
    out = np.empty_like(precision)
    for i in range(len(words)):
        out[i] = coefficient(words[i])
    _add_by_position(out, evidence, shifts, start, sums[0])
    keyed = out * precision
    _add_by_position(out, keyed, shifts, start, sums[1])
    return keyed


@kernel
def _add_by_position(first: Array, second: Array, shifts: Array, start: int, sums: Array) -> None:
    """Add the product of each weight's two numbers to the sum of that weight's position."""
    index = 0
    while index < len(first):
        position, run = next_run(index, start, len(first), shifts, len(sums))
        left, right, out = first[index:], second[index:], sums[position:]
        for i in range(run):
            out[i] += left[i] * right[i]
        index += run
