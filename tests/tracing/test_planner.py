from fractions import Fraction

import numpy as np
import pytest

from tracing.codes import paper_scheme
from tracing.forecast.simulation import ATTACKS, colluders_named
from tracing.planner import paper_estimate, plan_paper_scheme, plan_scheme
from zkcred.errors import MalformedInput


def test_the_default_is_long_enough_for_an_average_of_32():
    assert plan_scheme(1000).length == plan_scheme(1000, 8, Fraction(1, 10**6)).length == 4096


@pytest.mark.parametrize(
    "harder", [{"capacity": 10**6}, {"colluders": 9}, {"budget": 1e-9}, {"noise": 0.1}]
)
def test_a_harder_job_gets_a_longer_code(harder):
    assert plan_scheme(**{"capacity": 1000, **harder}).length > plan_scheme(1000).length


@pytest.mark.parametrize(("colluders", "noise"), [(2, 0.0), (5, 0.04), (3, 0.25)])
def test_a_planned_code_names_a_colluder(colluders, noise):
    scheme, rng = plan_scheme(100, colluders, 1e-6, noise), np.random.default_rng(0)
    options = {"capacity": 100, "budget": Fraction(1, 10**6), "noise": noise}
    assert all(colluders_named(scheme, attack, rng, **options) for attack in ATTACKS * 10)


def test_the_papers_estimate():
    assert paper_estimate(10, 2, 1e-3, 0.04) == 215  # 4.9348 * 4 / 0.8464 * 9.2103 = 214.8
    assert plan_paper_scheme(1000, 2) == paper_scheme(512, 2)


@pytest.mark.parametrize(
    "absurd",
    [
        {"capacity": 0},
        {"capacity": 10**12},
        {"colluders": 0},
        {"colluders": 1000},
        {"budget": 0},
        {"budget": 1},
        {"budget": float("nan")},
        {"budget": Fraction(1, 10**400)},
        {"noise": 0.5},
        {"noise": float("nan")},
        {"colluders": 64, "noise": 0.4},
    ],
)
def test_absurd_settings_are_refused(absurd):
    with pytest.raises(MalformedInput):
        plan_scheme(**{"capacity": 1000, **absurd})
