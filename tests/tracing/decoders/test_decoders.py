from fractions import Fraction

import numpy as np
import pytest

from tests.seeds import shifted_key
from tracing.certificates.accusation import accuse, standard_scores
from tracing.codes import Code, Scheme, default_scheme, paper_scheme
from tracing.decoders.tables import score_rows
from tracing.forecast.simulation import forge

KEY = shifted_key(bytes(32))
HARD = Scheme(4096, 8, decoders=(("hard", 1),))


def named(values, code):
    found = accuse(values, code, np.arange(200), capacity=1000, budget=Fraction(1, 10**6))
    return {hit.slot for hit in found.hits if hit.tail == "positive"}


@pytest.mark.parametrize("largest", [20, 2**29])
def test_scores_are_exact_even_where_32_bits_would_overflow(largest):
    code, slots = Code(default_scheme(1001, 5), KEY), np.arange(300) ** 7
    tables = np.random.default_rng(0).integers(-largest // 4, largest, (3, 1001), np.int32)
    expected = tables.astype(np.int64) @ code.rows(slots).T
    assert np.array_equal(score_rows(list(tables), code, slots), expected)


def test_the_symmetric_decoder_gives_the_papers_score():
    code = Code(paper_scheme(512, 2), KEY)
    rows, p = code.rows(range(20)), code.biases
    word = forge(rows[:2], "coin flip", 0.04, np.random.default_rng(0))
    paper = (rows - p) / np.sqrt(p * (1 - p)) @ word
    ours = standard_scores(word, code, range(20), decoder="symmetric") * np.sqrt(512)
    assert ours == pytest.approx(paper, abs=0.01)


def test_a_member_of_an_average_scores_the_root_of_length_over_members():
    rng, members, innocents = np.random.default_rng(0), [], []
    for _ in range(8):
        code = Code(default_scheme(4096, 8), rng.bytes(32))
        scores = standard_scores(2 * code.rows(range(16)).mean(axis=0) - 1, code, range(1016))
        members.append(scores[:16])
        innocents.append(scores[16:])
    assert np.mean(members) == pytest.approx(16, rel=0.03)
    assert (np.mean(innocents), np.std(innocents)) == pytest.approx((0, 1), abs=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_the_hard_decoder_survives_a_strategy_that_looks_like_an_inversion(seed):
    rng = np.random.default_rng(seed)
    code = Code(HARD, rng.bytes(32))
    theta = np.array([0, 1, 1, 0.88, 0.5, 0.62, 0, 0, 1])
    word = rng.random(4096) < theta[code.rows(range(8)).sum(axis=0)]
    assert set() < named(2.0 * (word ^ (rng.random(4096) < 0.04)) - 1, code) <= set(range(8))


def test_given_rows_name_colluders_whom_the_first_table_misses():
    rng, gained = np.random.default_rng(0), 0
    for _ in range(8):
        code = Code(Scheme(1200, 8, decoders=(("hard", 1),)), rng.bytes(32))
        word = forge(code.rows(range(8)), "majority", 0.04, rng)
        first = standard_scores(word, code, range(8), decoder="hard")
        gained += len(named(word, code)) - np.count_nonzero(first > 5.9)
    assert gained >= 8  # about five for each key


def test_amplifying_the_positions_where_colluders_differ_gains_nothing():
    code = Code(HARD, KEY)
    rows = code.rows(range(8))
    word = forge(rows, "coin flip", 0, np.random.default_rng(0))
    amplified = np.where(rows.min(axis=0) < rows.max(axis=0), 100 * word, word)
    assert named(amplified, code) == named(word, code) == set(range(8))


def test_the_hard_decoder_erases_faint_noise():
    code, rng = Code(HARD, KEY), np.random.default_rng(0)
    lost, mark = rng.random(4096) < 0.4, 2.0 * code.row(0) - 1
    faint, erased = (np.where(lost, fill, mark) for fill in (rng.normal(0, 0.01, 4096), np.nan))
    scores = [standard_scores(values, code, [0], decoder="hard") for values in (faint, erased)]
    assert scores[0] == scores[1]
