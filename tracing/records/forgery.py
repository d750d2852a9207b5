"""Tell a mark that came from a copy's weights from one that the copy's answers could explain.

A served model's answers carry its mark, so one recipient can add some of another's mark to its own
copy. spec/forgery.md gives the argument, and docs/figures.md the measurements.
"""

from collections.abc import Sequence

import numpy as np

from tracing.carriers.interface import Readout, Values
from tracing.codes import Biases, Code

BEYOND_ANSWERS = 2_000_000  # twice the numbers in the top 20 log-probabilities of 50,000 tokens

_POOLED_COPIES = 8  # that a forger is assumed to hold
_WEAKEST_POSITIONS = 0.1  # the quantile of the precisions that stands for all of them


def numbers_to_forge(readout: Readout, code: Code, slots: Sequence[int]) -> list[int]:
    """For each slot, a low estimate of the observed numbers that forging its mark would take.

    `slots` are all the rows that were certified from `readout`, on either tail. A name comes from
    the copy's weights only if its figure is at least `BEYOND_ANSWERS`.
    """
    scores, unexplained = weight_scores(readout, code, slots)
    # All that the fit leaves over may be mark that is missing where the forger's copies agree.
    hidden = np.sqrt(_hidden_share(code.biases)) * scores - unexplained
    return [int(score**2) for score in hidden.clip(0)]


def weight_scores(readout: Readout, code: Code, slots: Sequence[int]) -> tuple[Values, float]:
    """How much of each row's own mark the weights hold, and the length of what no row explains.

    Both are in standard errors of the weights' noise, and are 0 if that cannot be measured.
    """
    nothing, freedom = (np.zeros(len(slots)), 0.0), len(readout.values) - len(slots) - 2
    # With too many rows, the fit would leave too little over to measure the noise.
    if readout.precision is None or freedom < len(readout.values) / 2:
        return nothing
    # Every position counts alike, or a forger would erase those that it could not forge.
    precision = float(np.quantile(readout.precision, _WEAKEST_POSITIONS))
    if not precision > 0:
        return nothing
    explained, unexplained = _regress(np.nan_to_num(readout.values), code, slots)
    noise = max(1 / precision, unexplained / freedom)
    return np.sqrt(explained / noise), float(np.sqrt(unexplained / noise))


def _regress(values: Values, code: Code, slots: Sequence[int]) -> tuple[Values, float]:
    """The sum of squares that each row alone explains, and that which nothing explains."""
    design = np.column_stack([*code.rows(slots), code.biases, np.ones(len(values))])
    inverse = np.linalg.pinv(design.T @ design, hermitian=True)  # fair bits have constant biases
    amplitudes = inverse @ (values @ design)
    explained = amplitudes[:-2] ** 2 / inverse.diagonal()[:-2]
    return explained, float(np.sum((values - design @ amplitudes) ** 2))


def _hidden_share(biases: Biases) -> float:
    """The share of a row's own variance that lies where all of a forger's copies agree.

    Wherever they differ, the forger knows the pattern, and needs to learn only one bit a position.
    """
    unanimous = biases**_POOLED_COPIES + (1 - biases) ** _POOLED_COPIES
    return float(np.average(unanimous, weights=biases * (1 - biases)))
