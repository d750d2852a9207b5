"""The certifier: upper bounds on the chance that an innocent row reaches a score.

The score is sum_j d[j] X[j], with integers d and independent X[j] ~ Bernoulli(p[j]). The bounds
hold only if d was computed without that row. spec/certificate.md proves the rounding terms.
A federation's round has a bound of its own, `pattern_tail`.
"""

import math
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

import gmpy2
import numpy as np
from numpy.typing import NDArray

from zkcred.jit import kernel

Bound: TypeAlias = Any  # gmpy2.mpfr, whose exponent reaches far below a float's
Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]

_GRID_BITS = 32
_DEPTH = 2.0**-36  # cells this far below the level are dropped
_UNDERFLOW = 2.0**-900
# Lets a checker with other rounding errors confirm a bound without matching its last digit.
_HEADROOM = 1 + 2.0**-20
_NEWTON_STEPS = 60
_WIDEST_GAP = 300  # deviations; a wider one would only make the exponent unwieldy


def _rounding_up() -> Any:
    return gmpy2.context(precision=64, round=gmpy2.RoundUp)


class InnocentScore:
    """The law of an innocent's score under one table, resolved down to well below `level`."""

    def __init__(self, table: NDArray[np.integer], biases: Floats, level: float) -> None:
        self._level = level
        weights, biases = table[table != 0].astype(np.int64), biases[table != 0]
        # A negative weight is a positive one on the complement. With all steps positive the tail
        # only grows with each chance, so these may be rounded up, and equal pairs grouped.
        scaled = np.ceil(np.ldexp(np.where(weights > 0, biases, -biases), _GRID_BITS))
        numerators = scaled.astype(np.int64) + ((weights < 0) << _GRID_BITS)
        pairs, self._counts = np.unique(
            np.abs(weights) << (_GRID_BITS + 1) | numerators, return_counts=True
        )
        self._steps = pairs >> (_GRID_BITS + 1)
        self._chances = np.ldexp(pairs & ((2 << _GRID_BITS) - 1), -_GRID_BITS)
        self.lowest = int(weights[weights < 0].sum())
        self.highest = int(weights[weights > 0].sum())

    @cached_property
    def _convolved(self) -> tuple[int, Floats, float]:
        start, cells, dropped = _convolve(
            self._steps, self._chances, self._counts, self._level * _DEPTH
        )
        return self.lowest + start, cells, dropped

    @cached_property
    def _tails(self) -> Floats:
        """Upper bounds on P(S >= first + i); the last holds for every higher score too."""
        _, cells, dropped = self._convolved
        roundings = 64 * (self.highest - self.lowest + 1)
        sums = np.append(np.cumsum(cells[::-1])[::-1], 0.0)
        tails: Floats = (sums + dropped + _UNDERFLOW) * (1 + roundings * 2.0**-52)
        return tails

    def masses(self) -> tuple[Integers, Floats]:
        """The scores that are not negligible, and the chance of each."""
        first, cells, _ = self._convolved
        return np.arange(first, first + len(cells)), cells

    def exact(self, score: int) -> float:
        """P(S >= score) by convolution, plus the dropped mass and the rounding term."""
        index = score - self._convolved[0]
        return 1.0 if index < 0 else min(1.0, float(self._tails[min(index, len(self._tails) - 1)]))

    def chernoff(self, score: int) -> Bound:
        """E[t^S] / t^score, for a t >= 1 picked in floats. Every operation is rounded up."""
        tilt = math.exp(self._tilt(score))
        with _rounding_up():
            base = gmpy2.mpfr(tilt)
            bound = base ** (self.lowest - score)
            for step, chance, count in zip(
                self._steps.tolist(), self._chances.tolist(), self._counts.tolist(), strict=True
            ):
                bound *= gmpy2.fma(base**step, chance, 1 - chance) ** count
            return min(bound, gmpy2.mpfr(1))

    def tail(self, score: int) -> Bound:
        """The exact bound or, where dropped mass dominates that, Chernoff's if it is smaller."""
        exact = self.exact(score)
        resolved = exact > 16 * self._tails[-1]
        return gmpy2.mpfr(exact) if resolved else min(gmpy2.mpfr(exact), self.chernoff(score))

    def least_certified(self) -> int | None:
        """The least score whose exact bound is within the level, if any row can reach it."""
        score = self._convolved[0] + int(np.count_nonzero(self._tails > self._level))
        return score if score <= self.highest else None

    def _tilt(self, score: int) -> float:
        """Minimise the convex ln E[e^(aS)] - a * score over a >= 0, by bracketed Newton steps."""
        if not len(self._steps):
            return 0.0
        reach, spans = score - self.lowest, self._steps * self._counts
        # Beyond this tilt even the smallest step is all but certain.
        tilt, low, high = 0.0, 0.0, 64 / float(self._steps[0])
        for _ in range(_NEWTON_STEPS):
            misses = (1 - self._chances) * np.exp(-tilt * self._steps)
            tilted = self._chances / (self._chances + misses)
            slope = float(spans @ tilted) - reach
            curvature = float((spans * tilted * (1 - tilted)) @ self._steps)
            if slope**2 <= 1e-6 * curvature:
                break
            low, high = (tilt, high) if slope < 0 else (low, tilt)
            newton = tilt - slope / curvature if curvature else high
            tilt = newton if low < newton < high else (low + high) / 2
        return tilt


def pattern_tail(total: int, variance: int, leakage: float) -> Bound:
    """exp(-(z - mu)^2 / 2), for a round's pattern with the score z = total / sqrt(variance).

    Had the innocent's reply been zero, `total` would be a sum of fair signs with integer factors.
    The fold's noise hides that reply up to mu, the `leakage` (spec/certified-rounds.md).
    """
    if total <= 0:
        return gmpy2.mpfr(1)
    with gmpy2.context(precision=64, round=gmpy2.RoundDown):
        score = gmpy2.sqrt(gmpy2.mpfr(gmpy2.mpq(total**2, variance)))
        gap = gmpy2.mpfr(min(max(score - leakage, 0), _WIDEST_GAP))
        exponent = gap * gap / 2
    with _rounding_up():
        return gmpy2.exp(-exponent)


def pattern_threshold(leakage: float, level: Fraction) -> float:
    """The score from which `pattern_tail` is within `level`, which may be far below any float."""
    return leakage + math.sqrt(2 * (math.log(level.denominator) - math.log(level.numerator)))


def decimal_bound(tail: Bound, factor: Fraction) -> str:
    """`tail * factor`, rounded up to two digits, as in "3.1e-412"."""
    with _rounding_up():
        product = gmpy2.mpfr(tail) * _HEADROOM * factor.numerator / factor.denominator
        digits, exponent, _ = product.digits(10, 2)
    return f"{digits[0]}.{digits[1]}e{exponent - 1}"


@kernel
def _trim(cells: Floats, floor: float) -> tuple[int, int, float]:
    """The range left once the end cells below `floor` are dropped, and their mass."""
    start, stop, dropped = 0, len(cells), 0.0
    while stop - start > 1 and cells[start] < floor:
        dropped += cells[start]
        start += 1
    while stop - start > 1 and cells[stop - 1] < floor:
        stop -= 1
        dropped += cells[stop]
    return start, stop, dropped


@kernel
def _spread(cells: Floats, taps: Floats, step: int) -> Floats:
    """Convolve with taps `step` apart. Both slices start at 0, which keeps the loop vectorised."""
    result = np.zeros(len(cells) + step * (len(taps) - 1))
    for k in range(len(taps)):
        shifted, tap = result[k * step :], taps[k]
        for i in range(len(cells)):
            shifted[i] += tap * cells[i]
    return result


@kernel
def _binomial(count: int, chance: float, floor: float) -> tuple[int, Floats, float]:
    """The law of Binomial(count, chance), by squaring: first value, cells, dropped mass."""
    first, cells, dropped = 0, np.ones(1), 0.0
    coin = np.empty(2)
    coin[0], coin[1] = 1 - chance, chance
    bit = 1
    while 2 * bit <= count:
        bit *= 2
    while bit:
        cells = _spread(cells, cells, 1)
        if count & bit:
            cells = _spread(cells, coin, 1)
        start, stop, lost = _trim(cells, floor)
        first, cells, dropped = 2 * first + start, cells[start:stop], 2 * dropped + lost
        bit //= 2
    return first, cells, dropped


@kernel
def _convolve(
    steps: Integers, chances: Floats, counts: Integers, floor: float
) -> tuple[int, Floats, float]:
    """The law of sum_g steps[g] * Binomial(counts[g], chances[g]): first score, cells, dropped.

    Only sums and products of numbers that are not negative occur, as the rounding proof needs.
    """
    first, cells, dropped = 0, np.ones(1), 0.0
    for g in range(len(steps)):
        least, binomial, missing = _binomial(counts[g], chances[g], floor)
        cells = _spread(cells, binomial, steps[g])
        start, stop, lost = _trim(cells, floor)
        first += least * steps[g] + start
        cells, dropped = cells[start:stop], dropped + missing + lost
    return first, cells, dropped
