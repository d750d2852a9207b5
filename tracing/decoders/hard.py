"""The decoder on signs: it learns the colluders' strategy, then uses the likely ones' rows.

The strategy is theta[k], the chance of reading 1 where k colluders hold a 1. The given rows of a
candidate are those of the other likely colluders, on which its table is conditioned.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tracing.codes import BIAS_UNIT, Code
from tracing.decoders.tables import Decoding, Scores, Table, Values, table_scale, to_table
from zkcred.jit import kernel

_PRIOR_NOISE = 0.04
_PRIOR_WEIGHT = 32  # pseudo-counts for each k
_STEPS = 30
_LEAST_LOG_ODDS = -3.0  # of a row worth conditioning on
_SURE = 0.9
_MOST_GIVEN_ROWS = 11  # each one doubles the kinds of position; see `_likelihoods`
_FAINT = 0.3  # a reading below this share of the median magnitude is faint


def decode(readings: Values, code: Code, capacity: int) -> Decoding:
    """d_j = ln P(y_j | x_j = 1) / P(y_j | x_j = 0), for a row that is one of the colluders."""
    size, rule = code.scheme.coalition, code.scheme.rule
    usable = _usable(readings, code.biases)
    bits, biases = readings[usable] > 0, code.biases[usable]

    def at_all_positions(weights: Values) -> Values:
        full = np.zeros(len(usable))
        full[usable] = weights
        return full

    if_zero, if_one = _likelihoods(bits, biases, size, np.empty((0, len(bits)), np.uint8), [])
    weights = at_all_positions(np.log(if_one / if_zero))
    table, scale = to_table(weights, code.biases, rule), table_scale(weights, code.biases, rule)
    if not scale:
        return Decoding(table)
    # A row's log-odds of guilt are its score / scale + offset. The second sum takes out the mean
    # of the table's rounding error.
    offset = float(np.log(if_zero / (biases * if_one + (1 - biases) * if_zero)).sum())
    offset += float((weights - table / scale) @ code.biases) + math.log(size / capacity)

    @cache
    def table_given(given: tuple[tuple[int, float], ...]) -> Table:
        rows = code.rows([slot for slot, _ in given])[:, usable]
        if_zero, if_one = _likelihoods(bits, biases, size, rows, [guilt for _, guilt in given])
        return to_table(at_all_positions(np.log(if_one / if_zero)), code.biases, rule)

    def sharpen(slots: NDArray[np.int64], scores: Scores) -> tuple[Table, int]:
        log_odds = scores[: min(size - 1, _MOST_GIVEN_ROWS)] / scale + offset
        guilt = 1 / (1 + np.exp(-log_odds[log_odds >= _LEAST_LOG_ODDS]))
        given = tuple(zip(slots[: len(guilt)].tolist(), guilt.tolist(), strict=True))
        return table_given(given) if given else table, len(given)

    return Decoding(table, sharpen, 2 * size)


def _usable(readings: Values, biases: Values) -> NDArray[np.bool_]:
    """Erase faint readings, unless their signs follow the biases and so are more than noise.

    Without that exception, colluders could amplify the positions where they differ until those
    where they agree were erased.
    """
    sizes = np.abs(readings)
    usable = sizes > 0
    if not usable.any():
        return usable
    faint = usable & (sizes < _FAINT * np.sort(sizes[usable])[usable.sum() // 2])
    expected = 2 * biases[faint] - 1
    informative = np.sign(readings[faint]) @ expected > 3 * math.sqrt(expected @ expected)
    return usable if informative else usable & ~faint


def _likelihoods(
    bits: NDArray[np.bool_], biases: Values, size: int, rows: NDArray[np.uint8], guilt: list[float]
) -> tuple[Values, Values]:
    """P(y_j | x_j = 0) and P(y_j | x_j = 1), where `rows` are colluders with chances `guilt`."""
    # Positions with the same bias and the same bits in `rows` are of one kind, and fitted as one.
    kinds = (biases * BIAS_UNIT).astype(np.int32)
    for row in rows:
        kinds = 2 * kinds + row
    distinct, kind, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    examples = np.empty(len(distinct), np.intp)
    examples[kind] = np.arange(len(kinds))
    # The chance that each of the other colluders holds a 1, for each kind of position.
    chances = np.tile(biases[examples], (size, 1))
    chances[: len(rows)] += np.array(guilt)[:, None] * (rows[:, examples] - biases[examples])
    ones = np.bincount(kind, bits, len(distinct)).astype(np.float64)
    # theta[0] and theta[-1] stay fixed until a colluder is known, or EM could invert the strategy.
    fit_ends = bool(guilt) and guilt[0] > _SURE
    reads_one = _fit_strategy(chances, ones, counts - ones, fit_ends)[:, kind]
    if_zero, if_one = np.where(bits, reads_one, 1 - reads_one)
    return if_zero, if_one


@kernel
def _fit_strategy(chances: Values, ones: Values, zeros: Values, fit_ends: bool) -> Values:
    """Fit theta by EM, and return P(y = 1 | x) by x and kind. The last colluder's bit is x."""
    size, kinds = chances.shape
    others = np.zeros((kinds, size + 1))  # the law of the number of ones, without the last
    everyone = np.zeros((kinds, size + 1))
    for g in range(kinds):
        everyone[g, 0] = 1.0
        for member in range(size):
            chance = chances[member, g]
            for k in range(member, -1, -1):
                others[g, k] = everyone[g, k]
                everyone[g, k + 1] += chance * others[g, k]
                everyone[g, k] = (1 - chance) * others[g, k]

    prior = np.empty(size + 1)
    for k in range(size + 1):
        prior[k] = _PRIOR_NOISE + (1 - 2 * _PRIOR_NOISE) * k / size
    theta = prior.copy()
    first = 0 if fit_ends else 1
    for _ in range(_STEPS):
        to_one, to_zero = np.zeros(size + 1), np.zeros(size + 1)
        for g in range(kinds):
            one = 0.0
            for k in range(size + 1):
                one += everyone[g, k] * theta[k]
            per_one, per_zero = ones[g] / one, zeros[g] / (1 - one)
            for k in range(size + 1):
                to_one[k] += everyone[g, k] * per_one
                to_zero[k] += everyone[g, k] * per_zero
        for k in range(first, size + 1 - first):
            seen_one, seen_zero = to_one[k] * theta[k], to_zero[k] * (1 - theta[k])
            theta[k] = (seen_one + _PRIOR_WEIGHT * prior[k]) / (
                seen_one + seen_zero + _PRIOR_WEIGHT
            )

    reads_one = np.zeros((2, kinds))
    for g in range(kinds):
        for k in range(size):
            reads_one[0, g] += others[g, k] * theta[k]
            reads_one[1, g] += others[g, k] * theta[k + 1]
    return reads_one
