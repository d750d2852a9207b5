"""Personal patterns: what a certified round adds to a copy, beside the client's row.

A pattern is the spread mark of a row of ones, under a key that belongs to one client and one round.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracing.carriers.spread.marking import mark
from tracing.carriers.spread.pattern import SignEstimator
from tracing.carriers.spread.sites import Floats, Site
from zkcred.arrays import Model

_LENGTH = 1024  # of the row of ones; it has no effect on the pattern
_TABLE_UNIT, _TABLE_LIMIT = 4096, 32767
# A weight's level, 2 * byte - 255, is a sum of eight fair signs times 1, 2, 4, ... 128.
_LEVEL_VARIANCE = sum(4**bit for bit in range(8))


@dataclass(frozen=True)
class PatternScore:
    """A sum of independent fair signs with integer factors, if the suspect owes nothing to them."""

    total: int
    variance: int  # the sum of the factors' squares


def with_pattern(base: Model, sites: Sequence[Site], key: bytes) -> Model:
    return mark(base, sites, key, np.ones(_LENGTH, np.uint8)).model


class PatternScorer(SignEstimator):
    """Takes a reader's evidence, and correlates it with one pattern in exact integers."""

    def __init__(self, key: bytes) -> None:
        super().__init__(key, _LENGTH)
        self._total = self._squares = 0

    def add(self, start: int, evidence: Floats, precision: Floats) -> None:
        scaled = np.nan_to_num(evidence.ravel()).astype(np.float64) * _TABLE_UNIT
        table = np.rint(scaled.clip(-_TABLE_LIMIT, _TABLE_LIMIT)).astype(np.int64)
        # A weight's coefficient grows with its word, so the word's high byte follows it closely.
        levels = 2 * (self.pattern.words(start, table.size) >> 8).astype(np.int64) - 255
        self._total += int(table @ levels)
        self._squares += int(table @ table)

    def score(self) -> PatternScore:
        return PatternScore(self._total, _LEVEL_VARIANCE * self._squares)
