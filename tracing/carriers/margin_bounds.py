"""ZK-Trace's Theorem 5 and Proposition 2: how far a score can fall when a student copies features.

The bounds are deterministic, so the errors may be correlated or targeted. Scores are the paper's
S = sum_j (2 y_j - 1) (x_j - p_j) / sqrt(p_j (1 - p_j)); divide by sqrt(n) for standard deviations.
A margin is a teacher's projection on a probe's unit direction, and a residual is the length of the
difference between the student's and the teacher's features on that probe.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from zkcred.errors import MalformedInput


def flip_costs(row: ArrayLike, biases: ArrayLike) -> NDArray[np.float64]:
    """2 |x_j - p_j| / sqrt(p_j (1 - p_j)): how far a change of bit j moves this row's score."""
    bits, chances = _paired(row, biases)
    costs: NDArray[np.float64] = 2 * np.abs(bits - chances) / np.sqrt(chances * (1 - chances))
    return costs


def score_drop(row: ArrayLike, biases: ArrayLike, changed: int) -> float:
    """The most that any `changed` bits can lower the score: the sum of the largest costs."""
    if changed < 0:
        raise MalformedInput(f"the number of changed bits cannot be {changed}")
    return float(np.sort(flip_costs(row, biases))[::-1][:changed].sum())


def changed_bits(margins: ArrayLike, mean_square_residual: float, margin: float) -> int:
    """At most this many bits differ: #{|m_j| < mu} + floor(n e^2 / mu^2), for any mu = `margin`."""
    if not (margin > 0 and mean_square_residual >= 0):
        raise MalformedInput("the margin must be positive, and the squared residual not negative")
    weak = ~(np.abs(np.asarray(margins, np.float64)) >= margin)  # so NaN is weak too
    # The factor keeps a quotient that should be whole from being rounded to just below it.
    reached = min(1.0, mean_square_residual / margin / margin) * len(weak) * (1 + 1e-12)
    return min(len(weak), int(weak.sum()) + math.floor(reached))


def measured_drop(
    row: ArrayLike, biases: ArrayLike, margins: ArrayLike, residuals: ArrayLike
) -> float:
    """The sharper bound: only a probe whose own residual reaches its margin can change."""
    projections, lengths = _paired(margins, residuals)
    costs, exposed = _paired(flip_costs(row, biases), ~(lengths < np.abs(projections)))
    return float(costs @ exposed)


def _paired(first: ArrayLike, second: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    left, right = np.asarray(first, np.float64), np.asarray(second, np.float64)
    if left.ndim != 1 or left.shape != right.shape:
        raise MalformedInput(f"expected one value a position, not {left.shape} and {right.shape}")
    return left, right
