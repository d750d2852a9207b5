"""What every decoder gives: integer weights d, so that a row x scores sum_j d[j] x[j]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracing.codes import Biases, Code, Rule, Slots, as_slots
from zkcred.jit import kernel

Table: TypeAlias = NDArray[np.int32]
Scores: TypeAlias = NDArray[np.int64]
Values: TypeAlias = NDArray[np.float64]

# An innocent's deviation per position. The exact certificate's work grows with it, and at 4
# rounding costs a thousandth of the signal. Chernoff's does not, so ZK-Trace's weights stay fine.
_COARSE, _FINE = 4, 4096


@dataclass(frozen=True)
class Decoding:
    """A table that depends on no row, and perhaps a way to sharpen it with other people's rows.

    `sharpen(slots, scores)` is given everyone's score under `table` except the candidate's, best
    first, and may leave out all past the `shortlist`. Only the shortlist is tried as candidates.
    It returns a table, and how many of the first `slots` it has used the rows of.
    """

    table: Table = field(repr=False)
    sharpen: Callable[[NDArray[np.int64], Scores], tuple[Table, int]] | None = None
    shortlist: int = 0


def table_scale(weights: Values, biases: Biases, rule: Rule) -> float:
    """The factor that brings real weights to a table's scale, or 0 if they are all 0."""
    variance = float(np.mean(biases * (1 - biases) * weights**2))
    return (_COARSE if rule == "exact" else _FINE) / variance**0.5 if variance > 0 else 0.0


def to_table(weights: Values, biases: Biases, rule: Rule) -> Table:
    """Scale and round. The integers are the score, so rounding adds no error to a certificate."""
    return np.rint(weights * table_scale(weights, biases, rule)).astype(np.int32)


def moments(table: Table, biases: Biases) -> tuple[float, float]:
    """The mean and the standard deviation of an innocent's score."""
    weights = table.astype(np.float64)
    return float(weights @ biases), float(weights**2 @ (biases * (1 - biases))) ** 0.5


def score_rows(tables: list[Table], code: Code, slots: Slots) -> Scores:
    """Exact scores, indexed by table and then by slot, in one pass over the keystream."""
    stacked = np.stack(tables)
    span = (2**31 - 1) // max(1, int(np.abs(stacked).max()))  # positions that cannot overflow
    scores = np.zeros((len(as_slots(slots)), len(tables)), np.int64)
    done = 0
    for draws in code.draws(slots):
        _score(draws, code.numerators, stacked, span, scores[done : done + len(draws)])
        done += len(draws)
    return scores.T


@kernel
def _score(
    draws: NDArray[np.uint16], numerators: NDArray[np.uint16], tables: Table, span: int, out: Scores
) -> None:
    """A bit is 1 where its draw is below its bias. Summing in 32 bits keeps the vectors full."""
    for start in range(0, len(numerators), span):
        limits = numerators[start : start + span]
        for t in range(len(tables)):
            table = tables[t, start:]
            for i in range(len(draws)):
                row, total = draws[i, start:], np.int32(0)
                for j in range(len(limits)):
                    weight = table[j]  # loaded either way, so that the loop has no branch
                    total = np.int32(total + (weight if row[j] < limits[j] else 0))
                out[i, t] += total
