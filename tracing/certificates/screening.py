"""Whether a model that is about to become a base already carries a release's marks.

Rows must not flow back into a base, or every later copy would hold them. A mistake here refuses a
base and accuses nobody, so the threshold is low.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from tracing.certificates.accusation import accuse
from tracing.codes import Code, Slots, as_slots
from tracing.decoders import decode, normalise
from tracing.decoders.tables import Values, moments, score_rows

FALSE_REFUSAL = 1e-4

_FOR_PARTS = FALSE_REFUSAL / 10
_BEYOND_DOUBT = 1e-9
_MOST_SINGLED_OUT = 64
_CHANCE_OF_A_MARK = 1e-7  # that an unrelated model follows the biases closely enough to be scored
_ROUNDING = 1e-9  # of readings near 1; the fit's own errors follow the rows, and so the biases


@dataclass(frozen=True)
class MarksFound:
    slots: list[int]  # whose rows stand out
    others: bool  # whether there are marks besides theirs, which could be anyone's


def find_marks(values: ArrayLike, code: Code, slots: Slots) -> MarksFound | None:
    """Test a readout, and its inverse, for single rows, for the biases, and for all rows together.

    The more copies are averaged, the less any row stands out, but the closer the average comes to
    2p - 1. A readout that owes nothing to the code is flagged with a chance below FALSE_REFUSAL.
    Rows that stand out are taken out of the readout, and the rest is tested again.
    """
    readings, rest, found = normalise(values, code), as_slots(slots), list[int]()
    level = (FALSE_REFUSAL - _FOR_PARTS) / 6  # three tests, two tails each
    unexplained, budget = readings, Fraction(2 * level)
    while len(rest):
        hits = accuse(unexplained, code, rest, capacity=len(rest), budget=budget).hits
        if not hits:
            break
        found += [hit.slot for hit in hits]
        if len(found) > _MOST_SINGLED_OUT:
            return MarksFound(found, others=True)
        unexplained, rest = _without_rows(readings, code, found), np.setdiff1d(rest, found)
    chance = min(_bias_chance(unexplained, code), _total_score_chance(unexplained, code, rest))
    if found:
        return MarksFound(found, others=chance < level)
    # A faint sign of many marks may be chance, and is far from certifying any one row.
    return MarksFound([], others=chance < _BEYOND_DOUBT) if chance < level else None


def rows_standing_out(values: ArrayLike, code: Code, slots: Slots) -> list[int]:
    """The one test that suits the reader of parts, whose values lean with the biases by design."""
    found = accuse(values, code, slots, capacity=len(slots), budget=Fraction(_FOR_PARTS))
    return [hit.slot for hit in found.hits]


def shows_mark(values: ArrayLike, code: Code) -> bool:
    """Whether a readout follows the biases too closely for chance. No row is used."""
    return _bias_chance(values, code) < _CHANCE_OF_A_MARK


def _bias_chance(values: ArrayLike, code: Code) -> float:
    """A bound on the chance that a readout without any mark leans so far with or against 2p - 1.

    It is Hoeffding's for random signs, on one tail: each bias is as likely to be p as 1 - p.
    """
    leans = np.nan_to_num(normalise(values, code)) * (2 * code.biases - 1)
    return math.exp(-(leans.sum() ** 2) / (2 * (leans @ leans))) if leans.any() else 1.0


def _total_score_chance(values: Values, code: Code, slots: Slots) -> float:
    """Bernstein's bound, on one tail, for the sum of all the rows' scores."""
    table = decode("soft", "positive", normalise(values, code), code, 1).table
    mean, deviation = moments(table, code.biases)
    excess = abs(float(score_rows([table], code, slots).sum()) - len(slots) * mean)
    variance = len(slots) * deviation**2 + int(np.abs(table).max()) * excess / 3
    return math.exp(-(excess**2) / (2 * variance)) if excess else 1.0


def _without_rows(readings: Values, code: Code, slots: list[int]) -> Values:
    """What least squares on the signs of these rows leaves of a readout."""
    live, signs = ~np.isnan(readings), 2.0 * code.rows(slots).T - 1
    left = readings - signs @ np.linalg.lstsq(signs[live], readings[live])[0]
    return np.where(np.abs(left) < _ROUNDING, 0, left)
