"""The decoder for averaged copies, which weighs each position by the size of its reading."""

import numpy as np

from tracing.codes import Code
from tracing.decoders.tables import Decoding, Values, to_table

_ROUNDING = 1e-18  # less variance than this means that the biases explain the whole readout


def decode(readings: Values, code: Code, capacity: int) -> Decoding:
    """The log-likelihood ratio for a member of an average, were the readings Gaussian.

    d_j = (r_j - b (2 p_j - 1)) / (u p_j (1 - p_j) + v). Least squares gives the slope b, the
    colluders' variance u and the noise's variance v, so no amplitude is assumed.
    """
    usable = ~np.isnan(readings)
    weights = np.zeros(len(readings))
    if usable.any():
        biases = code.biases[usable]
        residuals = readings[usable] - _projection(readings[usable], 2 * biases - 1)
        if np.mean(residuals**2) > _ROUNDING:
            weights[usable] = residuals / _variances(residuals**2, biases * (1 - biases))
    return Decoding(to_table(weights, code.biases, code.scheme.rule))


def _projection(values: Values, direction: Values) -> Values:
    return direction * (values @ direction) / (direction @ direction + _ROUNDING)


def _variances(squares: Values, spreads: Values) -> Values:
    """Fit u * spreads + v to the squared residuals, with neither u nor v below zero."""
    centred = spreads - spreads.mean()
    slope = squares @ centred / (centred @ centred + _ROUNDING)
    slope = min(max(slope, 0), squares.mean() / spreads.mean())
    variances: Values = squares.mean() + slope * centred
    return variances
