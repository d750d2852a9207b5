"""A scan cannot end tracing."""

from fractions import Fraction

import pytest

import zkcred
from tests.registries import names, small_model, snapshot
from tracing.budget import default_budget


def test_unrelated_models_of_the_same_shapes_are_neither_scored_nor_charged(registry, copies):
    before = snapshot(registry.path)
    for seed in range(1, 41):
        with pytest.raises(zkcred.UnsupportedModel, match="fit no base"):
            registry.trace(small_model(seed))
    assert snapshot(registry.path) == before


def test_a_mark_is_scored_even_where_the_base_is_drowned(registry, base, release):
    """Nothing in this suspect resembles the base, but its mark still follows the biases."""
    copy, other = release.issue("alice"), small_model(1)
    suspect = {name: other[name] + 0.1 * base[name] + copy[name] - base[name] for name in base}
    assert not release.carrier("spread").read(suspect).related
    assert names(registry.trace(suspect).accused) == ["alice"]


@pytest.mark.parametrize("total", ["1e-3", "0.5", "1e-7"])
def test_default_budgets_never_use_up_the_total(total):
    left, charged = Fraction(total), []
    for _ in range(20_000):
        charged.append(default_budget(left, Fraction(total)))
        left -= charged[-1]
    assert charged == sorted(charged, reverse=True)
    assert left > Fraction(total) / 200
    assert charged[-1] > Fraction(total) / 10**7
    if total == "1e-3":
        assert set(charged[:500]) == {Fraction(1, 10**6)}


def test_the_default_shrinks_with_what_is_left_and_a_question_stays_free(registry, copies):
    registry.trace(copies["bob"], budget="9.9e-4")
    assert (registry.status().left, registry.status().default_budget) == ("1e-5", "4e-10")
    finding = registry.trace(copies["alice"])
    assert (finding.budget, names(finding.accused)) == ("4e-10", ["alice"])
    assert registry.trace(copies["carol"]).budget == "3e-10"
    assert registry.trace(copies["alice"]) == finding
    assert registry.budget_left() == "9.9993e-6"
