"""The second reader: weigh each part of a readout by how well it agrees with the code's biases.

A leaker who knows its own mark in some part of the model can invert it there, until the sum of all
parts is zero. But a mark leans towards 2p - 1, so a part's agreement with the biases shows what
became of it. An inverted part then counts against the leaker, and a drowned one drops out. No row
is used, and a certificate is conditional on the biases, so it holds as for any other readout.

The agreements would tell a leaker how well it stripped the mark. They never leave this module.
"""

from collections.abc import Sequence

import numpy as np

from tracing.codes import Biases
from tracing.decoders.tables import Values
from zkcred.arrays import Array

_QUANTILES = np.linspace(0, 1, 33)
_EM_STEPS = 40


def weigh_parts(bands: Sequence[Array], biases: Biases, least_gain: float = 0) -> Values:
    """Each band is a matrix with one part in each row: near +1 or -1 if its mark is untouched.

    A part counts by its gain, which is 1 for an untouched mark, over its mean square. The
    result is a weighted mean, and so in the same units. Gains under `least_gain` count as 0.
    """
    weights = [_weights(parts, biases, least_gain) for parts in bands]
    combined = np.zeros(len(biases))
    for parts, each in zip(bands, weights, strict=True):
        combined += each[each != 0].astype(np.float32) @ parts[each != 0]
    total = sum(np.abs(each).sum() for each in weights)
    return np.where(combined == 0, np.nan, combined / (total or 1))


def breadth_of_parts(bands: Sequence[Array], biases: Biases, least_gain: float) -> float:
    """The share of each band's parts on which `weigh_parts` rests: 1 if all count alike."""
    total = concentration = 0.0
    for parts in bands:
        weights = np.abs(_weights(parts, biases, least_gain))
        if weights.any():
            total += weights.sum()
            concentration += len(weights) * (weights @ weights) / weights.sum()
    return total / concentration if total else 1.0


def _weights(parts: Array, biases: Biases, least_gain: float) -> Values:
    lean, weights = (2 * biases - 1).astype(np.float32), np.zeros(len(parts))
    power = np.einsum("ij,ij->i", parts, parts).astype(np.float64)
    live = np.isfinite(power) & (power > 0)
    if live.any():
        parts = parts[live]
        errors = np.sqrt(np.einsum("ij,ij,j->i", parts, parts, lean**2)) / (lean @ lean)
        gains = _pooled(parts @ lean / (lean @ lean), errors)
        weights[live] = np.where(np.abs(gains) < least_gain, 0, gains / power[live])
    return weights


def _pooled(estimates: Array, errors: Array) -> Values:
    """Each part's expected gain, given its own estimate and those of the rest of its band.

    Most parts are too faint to be judged alone, but a leaker treats many of them alike. So EM fits
    a distribution of gains to the whole band (Kiefer and Wolfowitz, 1956), and each part gets its
    mean under that prior. Unlike a normal prior, it is not swayed by a few extreme parts.
    """
    estimates, errors = estimates.astype(np.float64), np.maximum(errors, 1e-30, dtype=np.float64)
    common = np.average(estimates, weights=errors**-2)
    gains = np.array([0, common, *np.quantile(estimates, _QUANTILES, method="nearest")])
    misfits = ((estimates[:, None] - gains) / errors[:, None]) ** 2 / 2
    likelihoods = np.exp(misfits.min(axis=1, keepdims=True) - misfits)
    prior = np.full(len(gains), 1 / len(_QUANTILES))
    prior[:2] = 1
    for _ in range(_EM_STEPS):
        posterior = likelihoods * prior
        posterior /= posterior.sum(axis=1, keepdims=True)
        prior = posterior.mean(axis=0)
    expected: Values = posterior @ gains
    return expected
