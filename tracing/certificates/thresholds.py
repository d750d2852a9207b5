"""Thresholds, in standard deviations of an innocent's score, and ZK-Trace's formulas for them.

`level` is the chance allowed to one innocent on one tail, and L = ln(1 / level).
"""

import math
from collections.abc import Iterable

import msgspec


class Threshold(msgspec.Struct, frozen=True):
    decoder: str
    tail: str
    score: float | None  # None if too little was read for any row to pass


def lowest_threshold(thresholds: Iterable[Threshold]) -> float | None:
    """The lowest score that would have named someone on the positive tail."""
    scores = [each.score for each in thresholds if each.tail == "positive" and each.score]
    return min(scores, default=None)


def cutoff(colluders: int) -> float:
    """d = 1 / (300 c): arcsine biases lie in [d, 1 - d]."""
    return 1 / (300 * colluders)


def candidate_threshold(level: float) -> float:
    """sqrt(2L), which a Gaussian score would justify. It proves nothing without a certificate."""
    return math.sqrt(-2 * math.log(level))


def bernstein_threshold(level: float, length: int, colluders: int) -> float:
    """(BL/3 + sqrt((BL/3)^2 + 2nL)) / sqrt(n), where B = sqrt((1 - d) / d) bounds each term."""
    least, evidence = cutoff(colluders), -math.log(level)
    linear = math.sqrt((1 - least) / least / length) * evidence / 3
    return linear + math.sqrt(linear**2 + 2 * evidence)
