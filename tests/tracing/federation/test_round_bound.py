"""The bound of a certified round, against oracles and against its worst case."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from scipy.stats import kstest, norm

from benchmarks.federation.certified_innocents import TEST_BUDGET, worst_rounds
from tests.registries import names, seeded_registry
from tracing.certificates.certifier import pattern_tail
from tracing.federation import noise
from tracing.judgement import checker


@pytest.mark.parametrize("leakage", [0.0, 0.5, 2.0])
def test_it_exceeds_the_most_that_gaussian_noise_lets_an_exact_tail_grow_to(leakage):
    factors = [1, 1, 2, 3, 3, 5, 8, 8, 9, 13]
    totals = np.array([np.dot(signs, factors) for signs in product((-1, 1), repeat=10)])
    for total in range(1, sum(factors) + 1):
        worst = norm.cdf(norm.ppf(np.mean(totals >= total)) + leakage)  # Dong, Roth and Su
        assert worst <= pattern_tail(total, int(np.dot(factors, factors)), leakage)


@pytest.mark.parametrize("total", [-5, 0, 3_000, 47_000, 200_000, 10**9])
def test_the_certifier_and_the_checker_agree(total):
    ours = Fraction(*map(int, pattern_tail(total, 10**6 + 1, 31.7).as_integer_ratio()))
    assert math.isclose(ours / checker.pattern_tail(total, 10**6 + 1, 31.7), 1, rel_tol=1e-9)


def test_the_noise_is_normal_and_never_repeats(tmp_path):
    seeded_registry(tmp_path / "registry")
    first, second = noise._gaussian((50_001,)), noise._gaussian((50_001,))
    assert kstest(first, "norm").statistic < 0.012
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.025


def test_what_a_reply_decides_has_fewer_values_than_are_paid_for():
    values = np.geomspace(1e-30, 1e30, 100_000)
    rounded = np.array([noise.coarse(value) for value in values])
    assert len(set(rounded)) < 2**16
    assert (rounded >= values.clip(max=2.0**60)).all()


def test_an_innocent_that_returns_its_own_pattern_stays_within_the_budget(tmp_path):
    rows = list(worst_rounds(seeded_registry(tmp_path / "registry"), 25, noisy=True, mark=False))
    assert sum(row["bare"] for row in rows) <= 2 + 25 * TEST_BUDGET
    # The attack is nearly the best that the theorem allows, so the test could see a fault.
    assert -1.5 < np.mean([row["excess"] for row in rows]) < 0.9


@pytest.mark.parametrize("noisy", [True, False])
def test_the_same_innocent_is_certified_only_without_the_noise(tmp_path, noisy):
    registry = seeded_registry(tmp_path / "registry")
    for row in worst_rounds(registry, 3, noisy=noisy, mark=True):
        assert names(registry.trace(row["suspect"]).accused) == ([] if noisy else ["innocent"])
