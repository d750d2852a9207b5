from itertools import combinations

import numpy as np
import pytest

from tracing.carriers.margin_bounds import changed_bits, measured_drop, score_drop
from zkcred.errors import MalformedInput


def score(row, biases, signs):
    return signs @ ((row - biases) / np.sqrt(biases * (1 - biases)))


@pytest.mark.parametrize("changed", range(5))
def test_the_drop_is_that_of_the_worst_choice_of_bits(changed):
    rng = np.random.default_rng(0)
    biases, row = rng.uniform(0.01, 0.99, 9), rng.integers(0, 2, 9)
    word = 2 * row - 1
    lowest = min(
        score(row, biases, np.where(np.isin(range(9), flips), -word, word))
        for flips in combinations(range(9), changed)
    )
    assert score_drop(row, biases, changed) == pytest.approx(score(row, biases, word) - lowest)


@pytest.mark.parametrize("seed", range(10))
def test_a_student_that_aims_its_errors_stays_within_every_bound(seed):
    rng = np.random.default_rng(seed)
    biases = rng.uniform(0.05, 0.95, 200)
    row = rng.random(200) < biases
    teacher = (2 * row - 1) * rng.normal(1, 0.4, 200)
    residuals = np.where(rng.random(200) < 0.2, 1.001 * np.abs(teacher), 0.01)
    student, square = teacher - np.sign(teacher) * residuals, np.mean(residuals**2)
    changed = changed_bits(teacher, square, 0.7)
    assert np.sum(student * teacher < 0) <= changed < 200
    drop = score(row, biases, np.sign(teacher)) - score(row, biases, np.sign(student))
    sharper = measured_drop(row, biases, teacher, residuals)
    assert 0 < drop <= sharper + 1e-9 < score_drop(row, biases, changed)


def test_changed_bits_adds_weak_margins_to_what_the_residual_can_reach():
    assert changed_bits([0.1, -2, 2, 1, -1, np.nan, 3, 3, 3, 3], 0.3, 1) == 2 + 3
    assert changed_bits([1, 1], np.inf, 1) == 2
    with pytest.raises(MalformedInput):
        changed_bits([1, 1], 0.1, 0)
