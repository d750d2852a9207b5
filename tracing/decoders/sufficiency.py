"""Whether a readout is strong enough to stop asking. It uses the biases, and never a row.

Stopping when some row scores high would give each innocent many chances, and void the bound.
"""

import math
from fractions import Fraction
from statistics import NormalDist

import numpy as np

from tracing.codes import Code
from tracing.decoders import normalise
from tracing.decoders.tables import Values

_SHARE = Fraction(2, 5)  # of the budget: about that of one decoder, on the positive tail
# Deviations over the threshold. The estimate and the score each have noise of about 1, so this
# stops too soon about once in 500 times.
_MARGIN = 4
_DOUBT = 2.5  # standard errors by which the colluders' variance may be overrated


def expected_score(values: Values, code: Code, colluders: int) -> float:
    """What each member of an average of at most `colluders` copies should score.

    An average of c copies reads as g (2p - 1), with a variance of g^2 4p(1 - p) / c beside the
    noise's. The first gives the gain g. Once the noise is low, the second shows that c is smaller.
    """
    readings = normalise(values, code)
    live = np.isfinite(readings)
    lean, readings = (2 * code.biases - 1)[live], readings[live]
    spread = 1 - lean**2
    if not lean.any():
        return 0
    gain = readings @ lean / (lean @ lean)
    squares = (readings - gain * lean) ** 2
    if not (gain and squares.any()):
        return 0
    each_share = 1 / colluders
    centred = spread - spread.mean()
    if centred @ centred > 1:
        variance = squares @ centred - _DOUBT * squares.std() * math.sqrt(centred @ centred)
        each_share = np.clip(variance / (centred @ centred) / gain**2, each_share, 1)
    return float(abs(gain) * each_share * math.sqrt(spread.sum() / squares.mean()))


def enough(budget: Fraction, capacity: int) -> float:
    """The expected score at which a member is all but sure to be named."""
    threshold = -NormalDist().inv_cdf(float(budget * _SHARE / capacity))
    return threshold + _MARGIN
