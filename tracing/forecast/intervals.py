"""Interval arithmetic on arrays, so that thousands of panels are enclosed in one operation.

It rests only on IEEE 754's correctly rounded sum, product, quotient and root: each result is moved
one float outwards. mpmath does the same one number at a time, and takes minutes over a law.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.float64]

MAX_EXPONENT = 256


@dataclass(frozen=True)
class Interval:
    """Each true value lies between `low` and `high`. A plain operand is taken as exact."""

    low: Floats
    high: Floats

    @staticmethod
    def around(low: ArrayLike, high: ArrayLike) -> "Interval":
        """Enclose ends that were each rounded to the nearest float."""
        ends = np.asarray(low, np.float64), np.asarray(high, np.float64)
        return Interval(np.nextafter(ends[0], -np.inf), np.nextafter(ends[1], np.inf))

    def __getitem__(self, index: int) -> "Interval":
        return Interval(self.low[index], self.high[index])

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __add__(self, other: Any) -> "Interval":
        term = _interval(other)
        return Interval.around(self.low + term.low, self.high + term.high)

    def __sub__(self, other: Any) -> "Interval":
        return self + -_interval(other)

    def __mul__(self, other: Any) -> "Interval":
        factor = _interval(other)
        corners = [a * b for a in (self.low, self.high) for b in (factor.low, factor.high)]
        return Interval.around(np.min(corners, axis=0), np.max(corners, axis=0))

    def __pow__(self, exponents: NDArray[np.int64]) -> "Interval":
        """Whole powers, by squaring."""
        power = _interval(1.0)
        for bit in reversed(range(int(exponents.max(initial=1)).bit_length())):
            odd = (exponents >> bit) & 1
            factor = Interval(np.where(odd, self.low, 1), np.where(odd, self.high, 1))
            power = power * power * factor
        return power

    def inverse_root(self) -> "Interval":
        """1 / sqrt(x), for x > 0."""
        root = Interval.around(np.sqrt(self.low), np.sqrt(self.high))
        return Interval.around(1 / root.high, 1 / root.low)

    def exp(self) -> "Interval":
        """e^x, for |x| <= MAX_EXPONENT."""
        if max(-self.low.min(), self.high.max()) > MAX_EXPONENT:
            raise OverflowError("the exponential is enclosed only near 0")
        return Interval.around(_exp(self.low) * (1 - 2.0**-36), _exp(self.high) * (1 + 2.0**-36))


def _interval(value: Any) -> Interval:
    if isinstance(value, Interval):
        return value
    exact = np.asarray(value, np.float64)
    return Interval(exact, exact)


def _exp(x: Floats) -> Floats:
    """e^x within a relative 2^-37, which no platform's own exponential promises.

    For |y| <= 1/4, thirteen terms of the series by Horner's rule are within 61 roundings of e^y.
    Ten squarings raise that to under 2^16 roundings of 2^-53 each.
    """
    y, result = x / 1024, np.ones_like(x)
    for order in range(12, 0, -1):
        result = 1 + result * y / order
    for _ in range(10):
        result = result * result
    return result


def sum_above(values: Floats) -> float:
    """A float that is no less than the exact sum."""
    return math.nextafter(math.fsum(values.tolist()), math.inf)
