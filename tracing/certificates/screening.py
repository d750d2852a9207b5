"""Whether a model that is about to become a base already carries a release's marks.

Rows must not flow back into a base, or every later copy would hold them. A mistake here refuses a
base and accuses nobody, so the threshold is low.
"""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from tracing.certificates.accusation import accuse
from tracing.codes import Code, Slots, as_slots
from tracing.decoders import decode, normalise
from tracing.decoders.tables import moments, score_rows

FALSE_REFUSAL = 1e-4


def carries_marks(values: ArrayLike, code: Code, slots: Slots) -> bool:
    """Test a readout, and its inverse, for the biases, for one row, and for all rows together.

    The more copies are averaged, the less any row stands out, but the closer the average comes to
    2p - 1. A readout that owes nothing to the code is flagged with a chance below FALSE_REFUSAL.
    """
    issued, readings = as_slots(slots), normalise(values, code)
    if not len(issued):
        return False
    level = FALSE_REFUSAL / 6  # three tests, two tails each
    evidence = -math.log(level)

    # Hoeffding's bound for random signs: each bias is as likely to be p as 1 - p.
    leans = np.nan_to_num(readings) * (2 * code.biases - 1)
    if leans.sum() ** 2 > 2 * evidence * (leans @ leans):
        return True

    if accuse(readings, code, issued, capacity=len(issued), budget=Fraction(2 * level)).hits:
        return True

    # Bernstein's bound on the sum of all the scores.
    table = decode("soft", "positive", readings, code, len(issued)).table
    scores = score_rows([table], code, issued)[0]
    mean, deviation = moments(table, code.biases)
    excess = abs(float(scores.sum()) - len(issued) * mean)
    variance = len(issued) * deviation**2 + int(np.abs(table).max()) * excess / 3
    return excess**2 > 2 * evidence * variance
