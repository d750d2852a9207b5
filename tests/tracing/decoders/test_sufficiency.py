"""The biases alone tell what each colluder will score."""

from fractions import Fraction

import numpy as np
import pytest

from tracing.certificates.accusation import accuse, standard_scores
from tracing.codes import Code
from tracing.decoders.sufficiency import enough, expected_score
from tracing.planner import plan_scheme


def average_in_noise(copies, noise):
    rng = np.random.default_rng(copies)
    code = Code(plan_scheme(1000), rng.bytes(32))
    signs = 2.0 * code.rows(range(max(copies, 1))) - 1
    return code, signs.mean(0) * bool(copies) + rng.normal(0, noise, code.scheme.length)


@pytest.mark.parametrize(("copies", "noise"), [(1, 3), (3, 1), (8, 0.2)])
def test_the_expected_score_is_a_members(copies, noise):
    code, values = average_in_noise(copies, noise)
    scores = standard_scores(values, code, range(copies))
    assert expected_score(values, code, copies) == pytest.approx(scores.mean(), rel=0.35)


def test_a_clear_readout_shows_that_fewer_colluded_than_were_planned_for():
    code, faint = average_in_noise(1, 5)
    assert expected_score(faint, code, 8) < expected_score(faint, code, 1) / 2
    code, clear = average_in_noise(1, 0.7)
    assert expected_score(clear, code, 8) > expected_score(clear, code, 1) / 2


def test_noise_or_nothing_is_never_enough():
    code, noise = average_in_noise(0, 1)
    assert expected_score(noise, code, 1) < 5
    assert expected_score(noise * np.nan, code, 1) == 0


def test_enough_is_about_four_deviations_over_the_real_threshold():
    (code, noise), budget = average_in_noise(0, 1), Fraction(1, 10**6)
    thresholds = accuse(noise, code, [0], capacity=1000, budget=budget).thresholds
    assert enough(budget, 1000) - thresholds[1].score == pytest.approx(4, abs=0.3)
