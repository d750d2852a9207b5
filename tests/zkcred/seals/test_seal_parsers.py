"""A short run of the fuzzer, whose checks are in `fuzz`."""

import random

import pytest

from tests.seeds import shifted
from tests.zkcred.seals import fuzz


@pytest.mark.parametrize(
    ("parser", "count"),
    [(fuzz.requests, 4), (fuzz.packages, 10), (fuzz.evidences, 6), (fuzz.indexes, 300)],
)
def test_changed_input_is_refused_in_the_specified_way(parser, count):
    rng = random.Random(shifted(0))
    failures = [parser(rng) for _ in range(count)]
    assert any(failures)
