import numpy as np
import pytest

from tests.seeds import shifted_key
from tracing.certificates import screening
from tracing.certificates.screening import find_marks
from tracing.codes import Code, default_scheme, linear_scheme, paper_scheme

KEY = shifted_key(bytes(32))
SCHEMES = [default_scheme(4096, 8), paper_scheme(4096, 2), linear_scheme(4096)]
SLOTS = np.arange(400)
NOISE = np.random.default_rng(0).normal(size=4096)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("copies", "noise"), [(1, 4), (5, 1), (400, 0.2)])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_copy_a_few_or_all_of_hundreds_are_caught(scheme, copies, noise, sign):
    code = Code(scheme, KEY)
    average = 2 * code.rows(SLOTS[:copies]).mean(axis=0) - 1
    assert find_marks(sign * average + noise * NOISE, code, SLOTS)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("values", [NOISE, NOISE**5, 0 * NOISE, np.nan * NOISE, 1 + 0 * NOISE])
def test_an_unmarked_base_passes(scheme, values):
    assert not find_marks(values, Code(scheme, KEY), SLOTS)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("noise", [0, 1])
def test_a_few_copies_are_singled_out_and_leave_the_others_clear(scheme, noise):
    code = Code(scheme, KEY)
    blend = [1, 0.5, -0.3] @ (2.0 * code.rows([3, 5, 8]) - 1)
    found = find_marks(blend + noise * NOISE, code, SLOTS)
    assert (sorted(found.slots), found.others) == ([3, 5, 8], False)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_crowd_behind_one_strong_copy_is_noticed(scheme):
    code = Code(scheme, KEY)
    signs = 2.0 * code.rows(SLOTS) - 1
    found = find_marks(signs[0] + signs.mean(axis=0) + 0.2 * NOISE, code, SLOTS)
    assert 0 in found.slots
    assert found.others


def test_a_copy_of_someone_forgotten_shows_by_the_biases():
    code = Code(SCHEMES[0], KEY)
    assert find_marks(2.0 * code.row(7) - 1, code, []).others


def test_unmarked_bases_are_refused_no_more_often_than_stated(monkeypatch):
    monkeypatch.setattr(screening, "FALSE_REFUSAL", 0.1)
    rng, scheme = np.random.default_rng(0), default_scheme(128, 8)
    refused = sum(
        find_marks(rng.standard_t(3, 128), Code(scheme, rng.bytes(32)), SLOTS[:20]) is not None
        for _ in range(600)
    )
    assert 0 < refused <= 60
