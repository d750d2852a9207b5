"""Pilots: positions that hold a 1 in every copy, and so measure a round's mark without any row.

No coalition can tell them from the code's positions on which it agrees.
"""

import numpy as np

from tracing.carriers.interface import Row, Values

PILOTS = 256

_SIGNIFICANT = 4.0  # standard errors; a mark with fainter pilots could not name anyone
# In any mixture of copies, the amplitudes of the rounds' marks add up to 1. A far smaller sum is
# what the clients' training passed on to the base, and it would point to all of them.
_LEAST_MARK = 0.25
_BEYOND_CHANCE = 5.0  # standard errors; a false alarm would stop a run


def with_pilots(row: Row) -> Row:
    return np.concatenate([row, np.ones(PILOTS, row.dtype)])


def holds_mark(readout: Values, least: float) -> bool:
    """Whether one round's pilots show, beyond chance, at least the share `least` of its mark.

    The sign counts: what training undoes of a mark enters the base too, but negated.
    """
    pilots = readout[-PILOTS:]
    pilots = pilots[np.isfinite(pilots)]
    if len(pilots) < PILOTS // 2:
        return False
    error = pilots.std() / np.sqrt(len(pilots))
    return bool(pilots.mean() >= max(least, _BEYOND_CHANCE * error))


def amplitudes(readouts: Values) -> Values:
    """How much of each round's mark the readouts hold, from their pilots; 0 where that is noise.

    In an average of many rounds' copies each round is lost in the noise, so runs of consecutive
    rounds are tested too. The most significant run is subtracted, until none is significant.
    """
    pilots = np.ma.masked_invalid(readouts[:, -PILOTS:])
    unexplained = pilots.mean(1).filled(0)
    error = np.sqrt(np.median(pilots.var(1).filled(0) / np.maximum(pilots.count(1), 1)))
    error = max(error, 1e-4)  # a first round's copy is read with no noise at all
    count = len(unexplained)
    widths = np.unique(np.geomspace(1, count, 2 * count.bit_length()).round().astype(int))
    starts = np.concatenate([np.arange(count - width + 1) for width in widths])
    lengths = np.repeat(widths, count - widths + 1)
    found = np.zeros(count)
    for _ in range(2 * count):
        sums = np.concatenate([[0], np.cumsum(unexplained)])
        totals = sums[starts + lengths] - sums[starts]
        best = np.argmax(totals**2 / lengths)
        if abs(totals[best]) < _SIGNIFICANT * error * np.sqrt(lengths[best]):
            break
        run = slice(starts[best], starts[best] + lengths[best])
        found[run] += totals[best] / lengths[best]
        unexplained[run] -= totals[best] / lengths[best]
    return found


def combine(readouts: Values) -> tuple[Values, str]:
    """One readout from every round's, weighted by amplitude, and a note of which rounds count."""
    weights, code = amplitudes(readouts), readouts[:, :-PILOTS]
    if weights.clip(0).sum() < _LEAST_MARK:
        return np.full(code.shape[1], np.nan), "no round's mark"
    values = weights @ np.nan_to_num(code) / (weights @ weights)
    values[np.isnan(code).all(0)] = np.nan
    first, *others = np.flatnonzero(np.abs(weights) >= np.abs(weights).max() / 3) + 1
    note = f"marks of rounds {first} to {others[-1]}" if others else f"mark of round {first}"
    return values, note


def strongest_rounds(readouts: Values, most: int) -> tuple[int, ...]:
    """The rounds whose marks show, from the strongest down."""
    weights = amplitudes(readouts)
    order = np.argsort(-weights, kind="stable")[:most]
    return tuple(int(index) + 1 for index in order if weights[index] > 0)


def combined_precision(readouts: Values, precisions: Values) -> Values:
    """The precision of `combine`'s values, which scale each round's mark up to full amplitude."""
    return amplitudes(readouts) ** 2 @ precisions[:, :-PILOTS]
