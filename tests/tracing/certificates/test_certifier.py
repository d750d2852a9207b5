import re
from fractions import Fraction

import gmpy2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tracing.certificates.tails import exact_tail, known_tails, scored_tables
from tracing.certificates.certifier import InnocentScore, decimal_bound


def fraction(bound):
    return Fraction(*map(int, bound.as_integer_ratio()))


@pytest.mark.parametrize(("table", "biases", "row", "truth"), list(known_tails()))
def test_known_tails_are_enclosed_tightly(table, biases, row, truth):
    law, score = InnocentScore(table, np.array(biases, float), 1e-40), int(table @ row)
    assert truth <= fraction(law.tail(score)) <= truth * Fraction(1_000_001, 1_000_000)
    assert truth <= fraction(law.chernoff(score))


@settings(max_examples=250)
@given(scored_tables(), st.sampled_from([0.5, 1e-3, 1e-12, 1e-60]))
def test_innocent_tail_never_exceeds_its_bound(case, level):
    table, biases, score = case
    law, truth = InnocentScore(table, biases, level), exact_tail(table, biases, score)
    assert truth <= fraction(law.exact(score)) <= truth * (1 + 1e-8) + level * 1e-6
    assert truth <= fraction(law.chernoff(score))
    assert truth <= fraction(law.tail(score)) > 0


@given(scored_tables(), st.sampled_from([0.3, 1e-3, 1e-12]))
def test_the_threshold_is_the_least_score_within_the_level(case, level):
    table, biases, _ = case
    least = InnocentScore(table, biases, level).least_certified()
    if least is None:
        least = int(table[table > 0].sum()) + 1
    assert exact_tail(table, biases, least) <= level < exact_tail(table, biases, least - 1) * 1.001


def test_dropped_mass_is_charged_to_a_long_table():
    table, biases = np.full(3000, 3), np.full(3000, 0.25)
    law = InnocentScore(table, biases, 0.5)
    for ones in (750, 850, 900, 905, 950, 1500):
        ways = sum(gmpy2.comb(3000, k) * 3 ** (3000 - k) for k in range(ones, 3001))
        truth = Fraction(int(ways), 4**3000)
        assert truth <= fraction(law.exact(3 * ones))
        assert truth <= fraction(law.tail(3 * ones)) < 100 * truth


def test_a_perfect_match_is_bounded_far_below_the_smallest_float():
    bound = fraction(InnocentScore(np.full(4096, 8), np.full(4096, 0.5), 1e-9).tail(8 * 4096))
    assert 1 <= bound * 2**4096 < 1.01


@given(st.floats(1e-300, 1), st.integers(0, 3000), st.fractions(1, 10**12))
def test_a_printed_bound_is_rounded_up_to_two_digits(tail, halvings, factor):
    tiny = gmpy2.mpfr(tail) / 2**halvings
    text, truth = decimal_bound(tiny, factor), fraction(tiny) * factor
    assert re.fullmatch(r"[1-9]\.\de-?\d+", text)
    assert truth < Fraction(text) < truth * Fraction(111, 100)
