"""The keyed pattern: each weight's random word and code position, and sums over positions."""

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from tracing.carriers.interface import Values, Weighed
from tracing.carriers.spread import kernels
from tracing.carriers.spread.sites import Floats
from tracing.derivation import derive
from zkcred.arrays import Array
from zkcred.blake3_stream import stream_bytes


class Pattern:
    """Two seekable BLAKE3 streams."""

    def __init__(self, key: bytes, length: int) -> None:
        self.length = length
        self._words_key = derive(key, "spread", "words")
        self._shifts = blake3(key=derive(key, "spread", "shifts"))

    def words(self, start: int, count: int) -> NDArray[np.uint16]:
        """One word for each of the weights from `start`: its coefficient and its dither."""
        return stream_bytes(self._words_key, 2 * start, 2 * count).view("<u2")

    def shifts(self, start: int, count: int) -> NDArray[np.uint64]:
        """The shift of each cycle that these weights touch.

        A cycle is `length` consecutive weights, one for each position, starting from its shift.
        """
        first, last = start // self.length, (start + count - 1) // self.length
        return np.frombuffer(self._shifts.digest(8 * (last - first + 1), seek=8 * first), "<u8")

    def correlate(self, weighed: Weighed, sums: Array) -> None:
        """Add consecutive weights to each position's correlation and energy."""
        start, evidence, precision = weighed
        words, shifts = self.words(start, evidence.size), self.shifts(start, evidence.size)
        kernels.correlate(evidence.ravel(), precision.ravel(), words, shifts, start, sums)


class SignEstimator:
    """The least-squares estimate of every position's sign, gathered a chunk at a time."""

    def __init__(self, key: bytes, length: int) -> None:
        self.pattern = Pattern(key, length)
        self.sums = np.zeros((2, length))

    def add(self, start: int, evidence: Floats, precision: Floats) -> None:
        """Add the weights from `start`. `evidence` is each one's residual times its `precision`.

        A residual is in units of the weight's amplitude, so in an untouched copy it is the
        weight's coefficient times its position's sign.
        """
        self.pattern.correlate((start, evidence, precision), self.sums)

    def precision(self) -> Values:
        energies: Values = self.sums[1]
        return energies

    def values(self) -> Values:
        correlations, energies = self.sums
        live = energies > 0
        values = np.full(len(live), np.nan)
        if live.any():
            # A position with few weights is shrunk towards 0, or its noise would dominate.
            floor = np.median(energies[live]) / 4
            values[live] = correlations[live] / np.maximum(energies[live], floor)
        return values
