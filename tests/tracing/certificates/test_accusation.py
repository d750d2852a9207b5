import math
import re
from fractions import Fraction

import msgspec
import numpy as np
import pytest

from tests.seeds import shifted_key
from tracing.certificates.accusation import (
    accuse,
    candidate_table,
    innocent_histogram,
    standard_scores,
)
from tracing.codes import TAILS, Code, default_scheme, linear_scheme, paper_scheme
from tracing.forecast.simulation import STRATEGIES, forge
from tracing.judgement.checker import row_tail
from tracing.planner import plan_scheme
from zkcred.errors import MalformedInput

KEY = shifted_key(bytes(32))
BUDGET = Fraction(1, 10**6)
SLOTS = np.sort(np.random.default_rng(0).integers(0, 2**62, 1000))
CODE = Code(plan_scheme(1000), KEY)
LENGTH = CODE.scheme.length
NOISE = np.random.default_rng(1).normal(size=LENGTH)


def trace(values, code=CODE, slots=SLOTS, **options):
    return accuse(values, code, slots, **{"capacity": 1000, "budget": BUDGET, **options})


def leak(count, attack="average", code=CODE, noise=0.0):
    return forge(code.rows(SLOTS[:count]), attack, noise, np.random.default_rng(2))


def named(found):
    return {(hit.slot, hit.tail) for hit in found.hits}


def members(count, tail="positive"):
    return {(slot, tail) for slot in SLOTS[:count].tolist()}


@pytest.mark.parametrize("count", [1, 2, 8, 32])
def test_an_average_names_exactly_its_members(count):
    found = trace(leak(count) + 0.02 * NOISE)
    assert named(found) == members(count)
    assert len(found.hits) == count
    assert all(
        hit.score >= hit.threshold and 0 < Fraction(hit.bound) <= BUDGET for hit in found.hits
    )


@pytest.mark.parametrize("attack", STRATEGIES)
def test_a_full_coalition_is_caught_whatever_its_strategy(attack):
    assert set() < named(trace(leak(8, attack, noise=0.04))) <= members(8)


@pytest.mark.parametrize("count", [1, 8])
def test_an_inverted_mark_is_on_the_negative_tail(count):
    assert named(trace(-leak(count))) == members(count, "negative")


def test_the_positive_tail_comes_first():
    one, other = 2.0 * CODE.rows(SLOTS[:2]) - 1
    found = trace(0.4 * one - other + 0.6 * (2 * CODE.biases - 1))
    assert [(hit.slot, hit.tail) for hit in found.hits] == list(zip(SLOTS[:2], TAILS, strict=True))


@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**-20, 2.0**1000])
def test_the_readouts_scale_changes_nothing(scale):
    values = leak(3) + 0.3 * NOISE
    assert trace(values * scale) == trace(values)


def test_erasures_and_wild_readings_do_not_hide_an_average():
    values = leak(8) + 0.02 * NOISE
    values[::3], values[1::90], values[2::200] = np.nan, np.inf, 1e308
    assert named(trace(values)) == members(8)


@pytest.mark.parametrize(
    "values", [NOISE, NOISE * 1e-17, np.ones(LENGTH), 2 * CODE.biases - 1, leak(1000), -leak(1000)]
)
def test_a_readout_that_singles_out_nobody_names_nobody(values):
    found = trace(values)
    assert found.hits == found.leads == ()


@pytest.mark.parametrize(("count", "size"), [(LENGTH, 0.0), (0, 1.0), (5, 1.0)])
@pytest.mark.parametrize("scheme", [CODE.scheme, paper_scheme(LENGTH, 2)])
def test_too_little_to_read_gives_no_threshold(count, size, scheme):
    code, values = Code(scheme, KEY), np.full(LENGTH, np.nan)
    # The fairest positions, because a few rare bits are enough to reach the paper's threshold.
    read = np.argsort(np.abs(code.biases - 0.5))[:count]
    values[read] = size * leak(1, code=code)[read]
    found = trace(values, code)
    assert found.hits == found.leads == ()
    assert {entry.score for entry in found.thresholds} == {None}


def test_only_issued_rows_are_named():
    assert named(trace(leak(2), slots=SLOTS[1:])) == members(2) - members(1)
    assert trace(leak(1), slots=[]).hits == ()


def test_a_negative_result_is_the_same_whoever_was_scored():
    faint = 0.08 * leak(1) + NOISE
    assert 2 < standard_scores(faint, CODE, SLOTS[:1])[0] < 5.5
    assert trace(faint) == trace(faint, slots=[])
    assert not re.search(r"array|Code", repr(trace(faint)))


def test_a_smaller_share_or_larger_capacity_raises_the_bound_in_proportion():
    code = Code(linear_scheme(512), KEY)
    values = leak(1, code=code) + NOISE[:512]
    whole = Fraction(trace(values, code).hits[0].bound)
    assert Fraction(trace(values, code, share=Fraction(1, 10)).hits[0].bound) == 10 * whole
    assert Fraction(trace(values, code, capacity=100_000).hits[0].bound) == 100 * whole


@pytest.mark.parametrize(
    ("scheme", "count", "attack", "sign"),
    [
        (default_scheme(1024, 4), 1, "average", 1),
        (default_scheme(1024, 4), 6, "average", -1),
        (default_scheme(1024, 4), 4, "minority", 1),
        (default_scheme(1024, 4), 4, "coin flip", -1),
        (paper_scheme(1024, 2), 2, "majority", 1),
        (paper_scheme(1024, 2, "bernstein"), 1, "average", -1),
        (linear_scheme(512), 3, "average", 1),
    ],
)
def test_the_checker_confirms_every_bound(scheme, count, attack, sign):
    code = Code(scheme, KEY)
    values = sign * leak(count, attack, code, 0.04)
    hits = trace(values, code, share=Fraction(1, 3)).hits
    assert hits
    for hit in hits:
        choice = {"decoder": hit.decoder, "tail": hit.tail}
        table = candidate_table(values, code, SLOTS, capacity=1000, slot=hit.slot, **choice)
        tail = row_tail(table, code.biases, code.row(hit.slot))
        checked = tail * 3 * 1000 / scheme.share(**choice)
        assert checked <= Fraction(hit.bound) < 300 * checked
        p, weights = code.biases, table.astype(float)
        score = weights @ (code.row(hit.slot) - p) / math.sqrt(weights**2 @ (p * (1 - p)))
        assert hit.score == round(score, 2)


class Watched(Code):
    def draws(self, slots):
        self.seen.update(np.asarray(slots).tolist())
        return super().draws(slots)


def test_a_candidates_table_uses_the_other_colluders_rows_and_never_its_own():
    code, values = Watched(CODE.scheme, KEY), leak(8, "minority")
    tables = set()
    for slot in SLOTS[:8].tolist():
        code.seen = set()
        table = candidate_table(
            values, code, SLOTS, capacity=1000, slot=slot, decoder="hard", tail="positive"
        )
        assert code.seen == set(SLOTS.tolist()) - {slot}
        tables.add(table.tobytes())
    assert len(tables) == 8


def test_the_paper_rule_gives_a_lead_past_its_threshold_without_a_certificate():
    code = Code(paper_scheme(256, 8), KEY)
    biases = code.biases
    # A word of rare bits, whose skewed score reaches the candidate threshold too easily.
    values = np.where(np.minimum(biases, 1 - biases) < 0.03, np.sign(0.5 - biases), np.nan)
    found = accuse(values, code, np.arange(20_000), capacity=20_000, budget=Fraction(1, 10))
    assert found.leads
    for lead in found.leads:
        assert lead.score >= lead.threshold == round(math.sqrt(2 * math.log(400_000)), 2)
        assert Fraction(lead.bound) > Fraction(1, 10)
    assert not found.hits


def test_the_bernstein_rule_uses_the_papers_threshold():
    code = Code(paper_scheme(512, 2, "bernstein"), KEY)
    found = accuse(leak(1, code=code), code, SLOTS[:10], capacity=10, budget=Fraction(2, 1000))
    linear = math.sqrt(599) * math.log(10_000) / 3
    paper = linear + math.sqrt(linear**2 + 2 * 512 * math.log(10_000))
    assert found.hits[0].threshold == pytest.approx(paper / math.sqrt(512), abs=0.006)


@pytest.mark.parametrize("scheme", [CODE.scheme, paper_scheme(512, 2), linear_scheme(512)])
def test_the_histogram_is_a_standardised_density(scheme):
    code = Code(scheme, KEY)
    decoder = scheme.decoders[0][0]
    z, density = np.array(innocent_histogram(leak(1, code=code), code, decoder=decoder)).T
    moments = [density @ z**power * (z[1] - z[0]) for power in range(3)]
    assert moments == pytest.approx([1, 0, 1], abs=0.02)
    assert innocent_histogram(np.zeros(scheme.length), code, decoder=decoder) == []


def test_an_accusation_is_plain_data():
    found = trace(leak(2))
    assert msgspec.json.decode(msgspec.json.encode(found), type=type(found)) == found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": NOISE[1:]}, "positions"),
        ({"slots": [4, 9, 4]}, "twice"),
        ({"capacity": 999}, "capacity"),
        ({"budget": Fraction(1)}, "budget"),
        ({"budget": float("nan")}, "budget"),
        ({"share": Fraction(3, 2)}, "share"),
    ],
)
def test_input_that_would_void_the_bound_is_refused(options, message):
    with pytest.raises(MalformedInput, match=message):
        trace(**{"values": NOISE, **options})


def test_a_decoder_that_the_scheme_did_not_fix_has_no_table():
    with pytest.raises(MalformedInput, match="symmetric"):
        candidate_table(NOISE, CODE, [1], capacity=1, slot=1, decoder="symmetric", tail="positive")
