"""Score each segment of a suspect: which of its two versions does it hold, and how surely?

A leaker can scale a copy's marks by one factor in each part of the model, and colluders by another
in each segment. But they scale the seal and the ordinary mark alike, so the ordinary mark shows
those factors. That takes the recipient's row, which no readout may see. No certificate rests on
these scores, and whatever secret they lead to is tested against the recipient's own commitment.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tracing.carriers.interface import Readout, Row, Values, Weighed
from tracing.carriers.seal.stripes import Stripes
from tracing.carriers.spread import kernels
from tracing.carriers.spread.pattern import Pattern
from zkcred.seals.segments import SEGMENTS

_SUMS = 6  # for each segment, as `kernels.correlate_stripes` gives them
_CLEAR = 9  # the squared standard errors by which a part must differ to get a factor of its own


class SoughtSeal:
    """One package's pattern, and all that the suspect has shown of it so far."""

    def __init__(self, pattern: Pattern, row: Row, biases: Values, readout: Readout) -> None:
        self.pattern = pattern
        # Rows agree wherever a bias is strong, so only the rest tells one copy from another.
        self.own = (2 * (row - biases)).astype(np.float32)
        unexpected = np.nan_to_num(readout.values - (2 * biases - 1))
        self._mean_factor = float(unexpected @ self.own / (self.own @ self.own))
        self._sums = np.zeros((_SUMS, SEGMENTS))

    def add_part(self, sums: Values) -> None:
        """Weight a part by its factor over its variance, so that inverting some cancels nothing."""
        if not _usable(sums.sum(axis=1)):
            return
        seal_sum, seal_energy, own_sum, own_energy, squares, expected = sums
        variance = squares.sum() / expected.sum()
        excess, noise = own_sum.sum() / own_energy.sum(), variance / own_energy.sum()
        excess *= 1 - _CLEAR * noise / max(excess**2, _CLEAR * noise)
        factor = self._mean_factor + excess
        weight = factor / variance
        self._sums += weight * np.array(
            [
                seal_sum,
                factor * seal_energy,
                own_sum - excess * own_energy,
                factor * own_energy,
                weight * squares,
                factor * expected,
            ]
        )

    def scores(self) -> Values:
        """Half of each segment's log-odds of version 1. It is 0 where nothing was read."""
        scores, live = np.zeros(SEGMENTS), _usable(self._sums)
        if not live.any():
            return scores
        seal_sum, seal_energy, own_sum, own_energy, squares, expected = self._sums[:, live]
        variance = squares / expected  # a leaker may drown some segments, and spare the others
        excess, doubt = _shrunk(own_sum / own_energy, variance / own_energy)
        signal, noise = seal_sum / seal_energy, variance / seal_energy
        scores[live] = signal * (1 + excess) / (noise + doubt)
        return scores


def read_segments(
    readout: Readout, ordinary: Pattern, stripes: Stripes, seals: Sequence[SoughtSeal]
) -> None:
    """Go through the suspect once more, and add each of its parts to every seal."""
    marks = np.nan_to_num(readout.values).astype(np.float32)

    def add_part(residuals: Iterable[Weighed]) -> None:
        part = np.zeros((len(seals), _SUMS, SEGMENTS))
        for start, evidence, precisions in residuals:
            count, precision, place = evidence.size, precisions.ravel(), stripes.place(start)
            words, shifts = ordinary.words(start, count), ordinary.shifts(start, count)
            mark = np.empty(count, np.float32)
            kernels.spread_out(marks, words, shifts, start, mark)
            left = evidence.ravel() - precision * mark  # to a seal, ordinary marks are noise
            for seal, sums in zip(seals, part, strict=True):
                kernels.spread_out(seal.own, words, shifts, start, mark)
                seal_words = seal.pattern.words(start, count)
                kernels.correlate_stripes(
                    left, precision, mark, seal_words, place, stripes.length, sums
                )
        for seal, sums in zip(seals, part, strict=True):
            seal.add_part(sums)

    with np.errstate(over="ignore", invalid="ignore"):  # junk makes its part unusable
        for residuals in readout.residuals() if readout.residuals else ():
            add_part(residuals)


def _usable(sums: Values) -> NDArray[np.bool_]:
    _, seal_energy, _, own_energy, squares, expected = sums
    positive = np.minimum.reduce([seal_energy, own_energy, squares, expected]) > 0
    usable: NDArray[np.bool_] = positive & np.isfinite(sums).all(axis=0)
    return usable


def _shrunk(estimates: Values, noise: Values) -> tuple[Values, Values]:
    """Each quantity's mean and variance, given an estimate with this `noise`, by empirical Bayes.

    The quantities are taken as normal around 0, with whatever variance the noise does not explain.
    """
    weights = (noise + np.median(noise)) ** -2
    spread = max(float(np.average(estimates**2 - noise, weights=weights)), 0)
    trust = spread / (spread + noise)
    return trust * estimates, trust * noise
