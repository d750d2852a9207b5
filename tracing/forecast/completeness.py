"""ZK-Trace's Theorem 4: a threshold that is sound a priori, and the chance that colluders miss it.

Both concern the symmetric score. The coalition may choose its word from all its rows at once, but
must copy the positions where they agree; each bit is then flipped independently with chance q.
Floats pick the exponents a and t, and intervals enclose everything that depends on them.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpmath.ctx_iv import MPIntervalContext
from scipy.optimize import minimize_scalar

from tracing.codes import BIAS_UNIT, MAX_LENGTH, Scheme, bias_law
from tracing.forecast.intervals import MAX_EXPONENT, Floats, Interval, sum_above

PANELS = 4096

_iv = MPIntervalContext()
_iv.dps = 30


@dataclass(frozen=True)
class Panels:
    """A law of biases: with chance `mass[i]`, the bias lies in `biases[i]`."""

    biases: Interval
    mass: Interval


@dataclass(frozen=True)
class Guarantee:
    """Some innocent exceeds `threshold` within the budget; no colluder does within `miss`."""

    threshold: float
    miss: float


def drawn_law(scheme: Scheme) -> Panels:
    """The law from which a code draws, with neighbouring values pooled if there are many."""
    numerators, weights = bias_law(scheme)
    total = int(weights.sum())
    _, starts = np.unique((np.cumsum(weights) - weights) * PANELS // total, return_index=True)
    lasts = np.append(starts[1:], len(weights)) - 1
    mass = np.add.reduceat(weights, starts) / total
    biases = Interval(numerators[starts] / BIAS_UNIT, numerators[lasts] / BIAS_UNIT)
    return Panels(biases, Interval.around(mass, mass))


def guarantee(
    law: Panels, length: int, colluders: int, *, capacity: int, budget: float, noise: float
) -> Guarantee:
    """The a-priori threshold for one tail's `budget`, and the worst coalition's miss bound."""
    threshold = a_priori_threshold(law, length, capacity, budget)
    sizes = range(1, colluders + 1)
    return Guarantee(threshold, max(miss_bound(law, length, s, noise, threshold) for s in sizes))


def proved_length(
    law: Panels, colluders: int, miss: float, *, capacity: int, budget: float, noise: float
) -> int | None:
    """The shortest length, to within 1%, whose miss bound is at most `miss`, if a code has it."""
    lengths = np.unique(np.geomspace(1, MAX_LENGTH, 1400).round().astype(int)).tolist()

    def suffices(length: int) -> bool:
        found = guarantee(law, length, colluders, capacity=capacity, budget=budget, noise=noise)
        return found.miss <= miss

    index = bisect_left(lengths, True, key=suffices)
    return lengths[index] if index < len(lengths) else None


def a_priori_threshold(law: Panels, length: int, capacity: int, budget: float) -> float:
    """A z with N e^(-az) I(a)^n <= budget, where I(a) = E_p[max over y of M(a; y, p)]."""
    chances, terms = _column(law, 1)
    evidence = _iv.log(capacity / _iv.mpf(budget))

    def excess(a: float, chances: Any, terms: Any, exp: Callable[[Any], Any]) -> Any:
        return [chances * (exp(terms * (sign * a)) - 1) for sign in (1, -1)]

    def estimate(a: float) -> float:
        by_word = np.sum(excess(a, _middle(chances), _middle(terms), np.exp), axis=1)
        return (float(evidence.b) + length * math.log1p(by_word.max(axis=0).sum())) / a

    a = _argmin(estimate, terms)
    by_word = [both[0] + both[1] for both in excess(a, chances, terms, Interval.exp)]
    worst = sum_above(np.maximum(by_word[0].high, by_word[1].high))
    return _above((evidence + length * _iv.log(1 + _iv.mpf(worst))) / a)


def miss_bound(law: Panels, length: int, size: int, noise: float, threshold: float) -> float:
    """e^(tsz) J^n: the chance that none of exactly s = `size` colluders exceeds the threshold.

    J = sum_k C(s, k) max_v E_p[p^k (1-p)^(s-k) ((1-q) e^(-t(2v-1)A) + q e^(t(2v-1)A))].
    """
    chances, terms = _column(law, size)

    def excess(t: float, chances: Any, terms: Any, exp: Callable[[Any], Any]) -> Any:
        up, down = exp(terms * t), exp(terms * -t)
        flipped = (down - up) * noise
        return chances * (up + flipped - 1), chances * (down - flipped - 1)

    def worst(if_zero: Floats, if_one: Floats) -> Floats:
        """The coalition's best output for each k. Where all agree it has no choice."""
        return np.concatenate([if_zero[:1], np.maximum(if_zero, if_one)[1:-1], if_one[-1:]])

    def estimate(t: float) -> float:
        by_word = np.sum(excess(t, _middle(chances), _middle(terms), np.exp), axis=2)
        return t * size * threshold + length * math.log(max(1 + worst(*by_word).sum(), 1e-300))

    t = _argmin(estimate, terms)
    by_word = [
        np.array([sum_above(panels) for panels in side.high])
        for side in excess(t, chances, terms, Interval.exp)
    ]
    factor = 1 + _iv.mpf(sum_above(worst(*by_word)))
    return min(1.0, _above(_iv.exp(_iv.mpf(t) * size * threshold) * factor**length))


def _column(law: Panels, size: int) -> tuple[Interval, Interval]:
    """By k and panel: the chance that k of `size` rows hold a 1, and A = (k - sp) / sqrt(p(1-p)).

    The chances sum to exactly 1, so callers enclose only a mean's excess over 1. The panels'
    width then costs in proportion to that excess, and is not raised to the power n.
    """
    ones = np.arange(size + 1)[:, None]
    ways = [[math.comb(size, k)] for k in range(size + 1)]
    p, q = law.biases, -law.biases + 1
    chances = law.mass * Interval.around(ways, ways) * p**ones * q ** (size - ones)
    return chances, (p * -size + ones) * (p * q).inverse_root()


def _middle(interval: Interval) -> Floats:
    return (interval.low + interval.high) / 2


def _argmin(objective: Callable[[float], float], terms: Interval) -> float:
    """The best exponent among those for which e^(exponent * terms) can be enclosed."""
    most = math.log(0.99 * MAX_EXPONENT / max(-terms.low.min(), terms.high.max()))
    found = minimize_scalar(
        lambda x: objective(math.exp(x)), bounds=(-14, most), options={"xatol": 1e-3}
    )
    return math.exp(found.x)


def _above(interval: Any) -> float:
    return math.nextafter(float(interval.b), math.inf)
