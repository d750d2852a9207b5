"""Oracles for the certifier and the checker: exact fractions, and tails known by enumeration."""

import json
import math
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st


def exact_tail(table, biases, score):
    law = {0: Fraction(1)}
    for weight, bias in zip(table.tolist(), map(Fraction, biases), strict=True):
        grown = Counter()
        for total, chance in law.items():
            grown[total] += chance * (1 - bias)
            grown[total + weight] += chance * bias
        law = grown
    return sum((chance for total, chance in law.items() if total >= score), Fraction(0))


def known_tails():
    """Each case and tail, as an integer table, the biases, the row and the true tail."""
    for case in json.loads(Path(__file__).with_name("known_tails.json").read_bytes())["cases"]:
        steps = [Fraction(one) - Fraction(zero) for zero, one in case["weights"]]
        scale = math.lcm(*(step.denominator for step in steps))
        table = np.array([int(step * scale) for step in steps])
        biases, row = [Fraction(bias) for bias in case["biases"]], np.array(case["row"])
        for sign, side in ((1, "upper"), (-1, "lower")):
            truth = Fraction(case[side])
            yield pytest.param(sign * table, biases, row, truth, id=f"{case['name']}-{side}")


@st.composite
def scored_tables(draw):
    """A table with repeated terms and extreme biases, and a score in or just beyond its range."""
    numerators = st.integers(1, 65535) | st.sampled_from([1, 32768, 65535])
    groups = st.tuples(st.integers(-20, 20), numerators, st.integers(1, 9))
    weights, biases, counts = np.array(draw(st.lists(groups, min_size=1, max_size=6))).T
    table = np.repeat(weights, counts)
    score = draw(st.integers(int(table[table < 0].sum()) - 2, int(table[table > 0].sum()) + 2))
    return table, np.repeat(biases, counts) / 65536, score
