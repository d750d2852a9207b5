import subprocess
import sys
from fractions import Fraction

import gmpy2
import numpy as np
import pytest
from hypothesis import given, settings

from tests.tracing.certificates.tails import exact_tail, known_tails, scored_tables
from tracing.judgement.checker import row_tail, score_tail
from zkcred.errors import MalformedInput

SLACK = 1 + Fraction(1, 10**9)


@pytest.mark.parametrize(("table", "biases", "row", "truth"), list(known_tails()))
def test_known_tails_are_enclosed_tightly(table, biases, row, truth):
    assert truth <= row_tail(table, biases, row) <= truth * SLACK


@settings(max_examples=200)
@given(scored_tables())
def test_the_bound_is_the_exact_tail_rounded_up(case):
    assert exact_tail(*case) <= score_tail(*case) <= exact_tail(*case) * SLACK


def test_a_tail_far_below_the_smallest_float_is_still_tight():
    truth = Fraction(int(sum(gmpy2.comb(4096, k) for k in range(3400, 4097))), 2**4096)
    assert truth < Fraction(1, 10**412)
    assert truth <= score_tail(np.full(4096, 7), [0.5] * 4096, 7 * 3400) <= truth * SLACK


def test_a_table_too_fine_to_multiply_out_gets_a_chernoff_bound():
    table, biases = np.array([90_001, -70_003, 50_021] * 8), [0.5, 0.25, 0.125] * 8
    truth = exact_tail(table, biases, 700_000)
    assert 2 * truth < score_tail(table, biases, 700_000) < 30 * truth


@pytest.mark.parametrize(
    ("table", "biases", "row"),
    [
        ([1.5], [0.5], [1]),
        ([1], [0.5], [2]),
        ([1], [0.5], [1, 0]),
        ([1], [0.5, 0.5], [1]),
        ([1], [0.0], [1]),
        ([1], [float("nan")], [1]),
    ],
)
def test_malformed_input_is_refused(table, biases, row):
    with pytest.raises(MalformedInput):
        row_tail(table, biases, row)


def test_the_checker_loads_none_of_the_certifier():
    script = "import sys, tracing.judgement.checker\n"
    script += "print({'tracing.certificates.certifier', 'numba'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
