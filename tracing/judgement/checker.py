"""The judge's bound on an innocent's tail, in big integers and mpmath intervals.

It shares no code with tracing.certificates.certifier, on purpose. For any t >= 1, with M = E[t^S],

    P(S >= s) = M / t^s * E'[t^(s - S) if S >= s else 0],

where E' takes each bit with its chance tilted by t. The first factor is Chernoff's bound, and is
enclosed in intervals. The second is at most 1, and comes from a product of polynomials in fixed
point. Tilting centres that product on s, so the result is as tight at 1e-412 as at 1e-3.
"""

import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, TypeAlias

import gmpy2
import numpy as np
from mpmath.ctx_iv import MPIntervalContext
from numpy.typing import ArrayLike

from zkcred.errors import MalformedInput

# A term is (step, chance): it adds `step` > 0 to the score with probability `chance`.
Terms: TypeAlias = Counter[tuple[int, Fraction]]
# The lowest power, and the coefficients from there on, in units of 2^-_BITS, never too high.
Polynomial: TypeAlias = tuple[int, list[Any]]

_BITS = 63
_MAX_DEVIATION = 1 << 13  # tables that are finer than the exact rule's get Chernoff's bound alone
_MAX_GAP = 300  # keeps a pattern's bound a fraction of bearable length

_iv = MPIntervalContext()
_iv.prec = 128


def row_tail(table: ArrayLike, biases: Iterable[float | Fraction], row: ArrayLike) -> Fraction:
    """An upper bound on the chance that an innocent scores as high under `table` as `row` does."""
    weights, bits = np.asarray(table), np.asarray(row)
    if weights.ndim != 1 or weights.shape != bits.shape or not np.isin(bits, (0, 1)).all():
        raise MalformedInput("a row must hold one bit for each weight of the table")
    return score_tail(weights, biases, sum(weights[bits == 1].tolist()))


def score_tail(table: ArrayLike, biases: Iterable[float | Fraction], score: int) -> Fraction:
    """An upper bound on P(sum_j table[j] X[j] >= score), for independent X[j] ~ biases[j]."""
    weights, chances = np.asarray(table), list(biases)
    if weights.dtype.kind not in "iu" or weights.shape != (len(chances),):
        raise MalformedInput("a table must hold one integer for each bias")
    terms: Terms = Counter()
    for (weight, bias), count in Counter(zip(weights.tolist(), chances, strict=True)).items():
        if not 0 < bias < 1:
            raise MalformedInput("every bias must lie between 0 and 1")
        if weight > 0:
            terms[weight, Fraction(bias)] += count
        elif weight < 0:
            terms[-weight, 1 - Fraction(bias)] += count
            score -= weight * count
    if score <= 0:
        return Fraction(1)
    if score > sum(step * count for (step, _), count in terms.items()):
        return Fraction(0)

    tilt = _iv.mpf(math.exp(_centring_rate(terms, score)))
    bound, tilted = tilt**-score, []
    for (step, chance), count in terms.items():
        one = _iv.mpf(chance.numerator) / chance.denominator
        zero, one = 1 - one, one * tilt**step
        bound *= (zero + one) ** count
        tilted.append((step, zero / (zero + one), one / (zero + one), count))
    variance = sum(step**2 * count * float(p * (1 - p)) for (step, p), count in terms.items())
    if variance <= _MAX_DEVIATION**2:
        product = _product([_binomial(*term) for term in sorted(tilted, key=lambda t: t[0])])
        bound *= _discounted_mass(product, score, tilt)
    return min(_exactly(bound.b), Fraction(1))


def pattern_tail(total: int, variance: int, leakage: float) -> Fraction:
    """An upper bound on the chance that an innocent's pattern of one round reaches `total`.

    For any g from 0 to total / sqrt(variance) - leakage, it is at most exp(-g^2 / 2).
    """
    if total <= 0:
        return Fraction(1)
    gap = _iv.mpf(total) / _iv.sqrt(_iv.mpf(variance)) - _iv.mpf(leakage)
    if not gap.a > 0:
        return Fraction(1)
    least = min(gap.a, _iv.mpf(_MAX_GAP))
    return _exactly(_iv.exp(-(least**2) / 2).b)


def _centring_rate(terms: Terms, score: int) -> float:
    """ln t for which the tilted mean is `score`. Any value is sound, so floats may pick it."""
    steps, chances, counts = np.array([(*term, n) for term, n in terms.items()], np.float64).T
    low, high = 0.0, 100 / steps.min()
    for _ in range(80):
        rate = (low + high) / 2
        mean = (steps * counts) @ (chances / (chances + (1 - chances) * np.exp(-rate * steps)))
        low, high = (rate, high) if mean < score else (low, rate)
    return float(low)


def _exactly(endpoint: Any) -> Fraction:
    _, mantissa, exponent, _ = endpoint._mpi_[0]
    return int(mantissa) * Fraction(2) ** int(exponent)


def _fixed(interval: Any) -> int:
    """The lower end, in units of 2^-_BITS, rounded down."""
    return int((interval * (1 << _BITS)).a)


def _binomial(step: int, zero: Any, one: Any, count: int) -> Polynomial:
    """(zero + one * z^step)^count, by squaring."""
    power: Polynomial = (0, [1 << _BITS])
    for digit in f"{count:b}":
        power = _multiply(power, power)
        if digit == "1":
            power = _multiply(power, (0, [_fixed(zero), _fixed(one)]))
    lowest, coefficients = power
    spaced = [0] * (step * (len(coefficients) - 1) + 1)
    spaced[::step] = coefficients
    return lowest * step, spaced


def _product(factors: list[Polynomial]) -> Polynomial:
    if len(factors) == 1:
        return factors[0]
    half = len(factors) // 2
    return _multiply(_product(factors[:half]), _product(factors[half:]))


def _multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    """Kronecker substitution. Each side sums to at most 1, so no coefficient outgrows its slot."""
    slot = 2 * _BITS + 2
    packed = gmpy2.pack(left[1], slot) * gmpy2.pack(right[1], slot)
    coefficients = [coefficient >> _BITS for coefficient in gmpy2.unpack(packed, slot)]
    kept = [power for power, coefficient in enumerate(coefficients) if coefficient]
    return left[0] + right[0] + kept[0], coefficients[kept[0] : kept[-1] + 1]


def _discounted_mass(product: Polynomial, score: int, tilt: Any) -> Any:
    """E'[t^(s - S) if S >= s else 0], counting all mass that rounding lost as if it were at s."""
    lowest, coefficients = product
    discount = _fixed((1 / tilt).b) + 1
    total = 0
    for coefficient in reversed(coefficients[max(0, score - lowest) :]):
        total = coefficient + (total * discount >> _BITS) + 1
    lost = (1 << _BITS) - sum(coefficients)
    return (_iv.mpf(int(total)) / tilt ** max(0, lowest - score) + int(lost)) / (1 << _BITS)
