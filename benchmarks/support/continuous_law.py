"""ZK-Trace's continuous law of biases, to compare with the laws that codes are drawn from."""

import numpy as np
from mpmath.ctx_iv import MPIntervalContext

from tracing.forecast.completeness import PANELS, Panels
from tracing.forecast.intervals import Interval

_iv = MPIntervalContext()
_iv.dps = 30


def continuous_arcsine(colluders: int) -> Panels:
    """The paper's own law, p = sin^2 of a uniform angle, cut off at d = 1 / (300 c)."""
    first = _iv.atan2(1, _iv.sqrt(300 * colluders - 1))
    step = (_iv.pi / 2 - 2 * first) / PANELS
    edges = [_iv.sin(first + step * index) ** 2 for index in range(PANELS + 1)]
    biases = Interval.around([float(p.a) for p in edges[:-1]], [float(p.b) for p in edges[1:]])
    mass = np.full(PANELS, 1 / PANELS)
    return Panels(biases, Interval(mass, mass))
