import numpy as np
import pytest

from tests.seeds import shifted_key
from tracing.certificates import screening
from tracing.certificates.screening import carries_marks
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
    assert carries_marks(sign * average + noise * NOISE, code, SLOTS)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("values", [NOISE, NOISE**5, 0 * NOISE, np.nan * NOISE, 1 + 0 * NOISE])
def test_an_unmarked_base_passes(scheme, values):
    assert not carries_marks(values, Code(scheme, KEY), SLOTS)


def test_a_release_with_no_copies_has_no_marks_to_carry():
    code = Code(SCHEMES[0], KEY)
    assert not carries_marks(2 * code.biases - 1, code, [])


def test_unmarked_bases_are_refused_no_more_often_than_stated(monkeypatch):
    monkeypatch.setattr(screening, "FALSE_REFUSAL", 0.1)
    rng, scheme = np.random.default_rng(0), default_scheme(128, 8)
    refused = sum(
        carries_marks(rng.standard_t(3, 128), Code(scheme, rng.bytes(32)), SLOTS[:20])
        for _ in range(600)
    )
    assert 0 < refused <= 60
