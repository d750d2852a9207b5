"""The second reader finds a mark whose parts were inverted, dropped or drowned."""

import numpy as np
import pytest

from benchmarks.codes import both_readers
from tests.seeds import shifted_key
from tracing.codes import Code
from tracing.decoders.agreement import weigh_parts
from tracing.planner import plan_scheme


@pytest.fixture(scope="module")
def code():
    return Code(plan_scheme(1000), shifted_key(bytes(32)))


def parts(code, gains, noise, seed=0):
    signs, rng = 2.0 * code.row(0) - 1, np.random.default_rng(seed)
    return np.outer(gains, signs) + noise * rng.standard_normal((len(gains), len(signs)))


def correlation(values, code):
    return np.corrcoef(values, code.row(0))[0, 1]


def test_an_inverted_part_counts_against_the_leaker(code):
    band = parts(code, [1, 1, 1, -3], noise=2)
    assert abs(correlation(band.sum(axis=0), code)) < 0.1
    assert correlation(weigh_parts([band], code.biases), code) > 0.75


def test_parts_too_faint_to_judge_alone_are_judged_together_despite_an_outlier(code):
    faint = parts(code, np.ones(400), noise=60)
    decoy = 1e6 * np.random.default_rng(1).standard_normal((1, faint.shape[1]))
    dropped = parts(code, np.zeros(400), noise=60, seed=2)
    values = weigh_parts([np.vstack([faint, decoy]), dropped], code.biases)
    assert correlation(values, code) > 0.75 * correlation(faint.sum(axis=0), code)


def test_parts_of_zeros_or_infinities_are_left_out(code):
    band = parts(code, [1, 0, 0], noise=0)
    band[2, 5] = np.inf
    assert correlation(weigh_parts([band, band[:0]], code.biases), code) > 0.999
    assert np.isnan(weigh_parts([band[1:]], code.biases)).all()


def test_both_readers_keep_to_the_budget_unless_one_sees_a_row():
    suspects = both_readers.SUSPECTS
    [honest] = both_readers.measure("", suspects["colluders, with parts inverted or dropped"], 60)
    [peeking] = both_readers.measure("", suspects["noise"], 12, peek=True)
    assert honest["rate"] < 0.2
    assert peeking["rate by parts"] > 0.25
