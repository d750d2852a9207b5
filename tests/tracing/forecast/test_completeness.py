import math

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.support.continuous_law import continuous_arcsine
from tracing.codes import Code, bias_law, default_scheme, paper_scheme
from tracing.forecast.completeness import drawn_law, guarantee, proved_length
from tracing.forecast.intervals import Interval
from tracing.forecast.simulation import STRATEGIES, forge

SETTING = {"capacity": 10, "budget": 1e-3}


@pytest.mark.parametrize(
    ("colluders", "length", "noise", "thresholds", "misses"),
    [
        (2, 512, 0.04, (109.4799, 111.0004), (0.004997, 0.0096)),
        (3, 2048, 0.15, (206.6931, 214.9809), (9.0986e-05, 0.00201)),
    ],
)
def test_bounds_lie_between_the_float_optimum_and_the_papers_figure(
    colluders, length, noise, thresholds, misses
):
    for law in (continuous_arcsine(colluders), drawn_law(paper_scheme(length, colluders))):
        found = guarantee(law, length, colluders, noise=noise, **SETTING)
        assert thresholds[0] <= found.threshold <= thresholds[1]
        assert misses[0] <= found.miss <= misses[1]


def test_gauss_legendre_bounds_match_the_formulas_evaluated_directly():
    scheme, q = default_scheme(1700, 5), 0.04
    numerators, weights = bias_law(scheme)
    p, mass = numerators / 65536, weights / weights.sum()
    grid = np.geomspace(0.005, 1, 20_000)[:, None]

    def moment(y):
        return (1 - p) * np.exp(-y * grid * np.sqrt(p / (1 - p))) + p * np.exp(
            y * grid * np.sqrt((1 - p) / p)
        )

    def column(s, k, v):
        term = (2 * v - 1) * grid * (k - s * p) / np.sqrt(p * (1 - p))
        return (p**k * (1 - p) ** (s - k) * ((1 - q) * np.exp(-term) + q * np.exp(term))) @ mass

    def miss(s):
        allowed = [[0], *[[0, 1]] * (s - 1), [1]]
        terms = [np.max([column(s, k, v) for v in allowed[k]], axis=0) for k in range(s + 1)]
        factor = sum(math.comb(s, k) * terms[k] for k in range(s + 1))
        return math.exp(np.min(grid[:, 0] * s * z + 1700 * np.log(factor)))

    z = np.min((math.log(1e4) + 1700 * np.log(np.maximum(moment(1), moment(-1)) @ mass)) / grid.T)
    found = guarantee(drawn_law(scheme), 1700, 5, noise=q, **SETTING)
    assert found.threshold == pytest.approx(z, rel=1e-5)
    assert found.miss == pytest.approx(max(map(miss, range(1, 6))), rel=1e-3)
    assert 0.001 < found.miss < 0.9


@pytest.mark.parametrize("attack", STRATEGIES)
def test_simulated_coalitions_miss_less_often_than_the_bound(attack):
    scheme, rng = default_scheme(550, 3), np.random.default_rng(0)
    found = guarantee(drawn_law(scheme), 550, 3, noise=0.04, **SETTING)
    missed = 0
    for _ in range(300):
        code = Code(scheme, rng.bytes(32))
        rows, p = code.rows(range(3)), code.biases
        scores = (rows - p) / np.sqrt(p * (1 - p)) @ forge(rows, attack, 0.04, rng)
        missed += scores.max() <= found.threshold
    assert missed / 300 <= found.miss < 0.5


def test_the_proved_length_is_the_shortest_that_meets_the_target():
    law = drawn_law(default_scheme(1, 4))
    length = proved_length(law, 4, 0.01, noise=0.1, **SETTING)
    at, below = (guarantee(law, n, 4, noise=0.1, **SETTING) for n in (length, int(0.98 * length)))
    assert at.miss <= 0.01 < below.miss
    assert proved_length(law, 4, 0.01, noise=0.499, **SETTING) is None


@given(st.floats(-15, 15), st.floats(-15, 15), st.floats(1e-6, 1), st.integers(0, 64))
def test_intervals_enclose_the_true_value(a, b, c, k):
    x, y, p = (Interval.around([value], [value]) for value in (a, b, c))
    with mpmath.workdps(700):
        a, b, c = map(mpmath.mpf, (a, b, c))
        for found, truth in [
            ((x * y).exp(), mpmath.exp(a * b)),
            (x - y * p, a - b * c),
            (p ** np.array([k]), c**k),
            (p.inverse_root(), 1 / mpmath.sqrt(c)),
        ]:
            low, high = float(found.low[0]), float(found.high[0])
            assert low <= truth <= high <= low + 1e-10 * max(1, abs(low))
