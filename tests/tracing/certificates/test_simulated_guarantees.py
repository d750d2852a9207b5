"""Small, seeded runs of the benchmarks on false accusations and code lengths."""

from functools import partial

import numpy as np
import pytest

from benchmarks.codes import code_lengths, held_evidence
from benchmarks.codes.false_accusations import (
    FORGERS,
    SCHEMES,
    binomial_test,
    campaign,
    one_forgery,
    with_peeking,
)
from tracing.codes import default_scheme, paper_scheme
from tracing.forecast.simulation import STRATEGIES, forge


@pytest.mark.parametrize(
    ("scheme", "attack"),
    [*(("default", attack) for attack in FORGERS), ("paper", "framing by rare bits")],
)
def test_innocents_are_named_no_more_often_than_the_budget_allows(scheme, attack):
    assert binomial_test(SCHEMES[scheme], partial(one_forgery, FORGERS[attack]), 1000)["passes"]


def test_the_same_test_fails_when_a_decoder_peeks_at_the_row():
    # Peeking raises the rate only to 0.086, which 1,000 keys would miss in one run of ten.
    assert not with_peeking(3000)["passes"]


def test_reports_teach_an_attacker_nothing_unless_they_show_the_victims_score():
    assert binomial_test(SCHEMES["default"], partial(campaign, False), 30)["passes"]
    assert not binomial_test(SCHEMES["default"], partial(campaign, True), 30)["passes"]


def test_holding_one_cases_evidence_frames_nobody_unless_it_opens_their_row():
    *framing, control = held_evidence.measure([*held_evidence.FRAMING, held_evidence.CONTROL], 12)
    assert all(row["passes"] for row in framing)
    assert control["rate"] == 1


def test_the_default_at_half_the_length_misses_less_than_the_papers_decoder():
    def misses(scheme):
        return sum(code_lengths.misses(scheme, attack, 10, 200, 2, 200) for attack in STRATEGIES)

    assert misses(default_scheme(250, 3)) <= 10 < misses(paper_scheme(500, 3))


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        ("interleaving", [-1, -1 / 3, 1 / 3, 1]),
        ("average", [-1, -1 / 3, 1 / 3, 1]),
        ("majority", [-1, -1, 1, 1]),
        ("minority", [-1, 1, -1, 1]),
        ("coin flip", [-1, 0, 0, 1]),
        ("all ones", [-1, 1, 1, 1]),
    ],
)
def test_each_attack_is_what_its_name_says(attack, expected):
    rows = np.tile(np.array([[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]], np.uint8), 20_000)
    means = forge(rows, attack, 0.1, np.random.default_rng(0)).reshape(-1, 4).mean(axis=0)
    assert means == pytest.approx(0.8 * np.array(expected), abs=0.03)
