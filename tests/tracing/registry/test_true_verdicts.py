"""The rules that keep a verdict true, as spec/threat-model.md numbers them."""

import json
import pickle
import re
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import tracing
import zkcred
from tests.registries import names, retrained, seeded_registry, small_model, snapshot
from tracing import attacks
from tracing.certificates.accusation import standard_scores
from tracing.codes import Code, paper_scheme


def test_a_copy_is_traced_to_exactly_its_owner(registry, copies):
    finding = registry.trace(copies["carol"])
    assert (finding.verdict, finding.release) == ("certified-attribute", "v1")
    assert [(entry.name, entry.tail) for entry in finding.accused] == [("carol", "positive")]
    assert 0 < Decimal(finding.accused[0].bound) < Decimal("1e-400")
    assert finding.summary().startswith("This model derives from the copy issued to carol")


def test_an_inverted_mark_is_certified_as_tampering(registry, base, copies):
    finding = registry.trace({key: 2 * base[key] - copies["bob"][key] for key in base})
    assert finding.verdict == "certified-tamper"
    assert [(entry.name, entry.tail) for entry in finding.accused] == [("bob", "negative")]


def test_the_papers_scheme_runs_in_the_same_pipeline(registry, base):
    release = registry.release(base, name="paper", scheme=paper_scheme(2048, 2))
    finding = registry.trace(attacks.average([release.issue("alice"), release.issue("bob")]))
    assert names(finding.accused) == ["alice", "bob"]
    assert {entry.decoder for entry in finding.accused} == {"symmetric"}


def test_rule_1_a_readout_derives_no_row(registry, release, copies, monkeypatch):
    expected = release.carrier("spread").read(copies["alice"]).values
    monkeypatch.delattr(Code, "__init__")
    reopened = tracing.Registry.open(registry.path).get_release("v1")
    assert np.array_equal(reopened.carrier("spread").read(copies["alice"]).values, expected)


def test_rule_2_only_issued_rows_can_be_accused(registry, release, base):
    release.issue("alice")
    row = release.code("spread").row(registry.recipient("bob").slot)
    forged = dict(release.carrier("spread").embed(base, row).model)
    finding = registry.trace(forged)
    assert (finding.accused, names(finding.leads)) == ((), ["bob"])
    release.issue("bob")
    assert names(registry.trace(forged).accused) == ["bob"]


def test_rule_2_the_capacity_is_the_n_of_the_bound_and_is_never_exceeded(registry, base):
    small = registry.release(base, name="small", capacity=5)
    finding = registry.trace(small.issue("erin"))
    assert (finding.readings[0].capacity, finding.readings[0].issued) == (5, 1)
    assert finding.accused[0].threshold > 5  # what one row alone would need is below 5
    registry.enroll("frank")
    with pytest.raises(zkcred.MalformedInput, match="room for 5"):
        small.issue("frank")
    with pytest.raises(zkcred.MalformedInput, match="at least"):
        registry.release(small_model(1), name="smaller", capacity=5)


def test_rule_2_every_release_that_aligns_takes_a_share(registry, base, copies):
    registry.release(small_model(1, width=192), name="other architecture")
    alone = registry.trace(copies["alice"])
    registry.release(retrained(base), name="v2").issue("bob")
    shared = registry.trace(copies["alice"])
    assert [(each.release, each.share) for each in alone.readings] == [("v1", "1")]
    assert [(each.release, each.share) for each in shared.readings] == [
        ("v1", "1/2"),
        ("v2", "1/2"),
    ]
    assert shared.readings[0].threshold > alone.readings[0].threshold
    assert (shared.release, names(shared.accused)) == ("v1", ["alice"])


def test_rule_3_the_same_question_is_free_and_a_new_one_is_charged(registry, release, copies):
    first = registry.trace(copies["alice"])
    assert registry.trace(dict(reversed(copies["alice"].items()))) == first
    assert registry.status().spent == "1e-6"
    registry.enroll("frank")
    release.issue("frank")
    assert registry.trace(copies["alice"]).case != first.case
    assert registry.trace(copies["alice"], budget=1e-9).budget == "1e-9"
    assert registry.status().spent == "2.001e-6"


def test_rule_3_a_spent_budget_refuses_all_but_stored_cases(tmp_path, base):
    registry = seeded_registry(tmp_path, total_budget=Fraction(3, 10**6))
    registry.enroll("alice")
    copy = registry.release(base, name="v1").issue("alice")
    findings = [registry.trace(retrained(copy, seed), budget="1e-6") for seed in range(3)]
    before = snapshot(tmp_path)
    with pytest.raises(zkcred.BudgetSpent, match="0 of 3e-6 left"):
        registry.trace(copy)
    assert registry.trace(retrained(copy, 0)) == findings[0]
    assert snapshot(tmp_path) == before


def test_rule_4_nothing_shown_depends_on_a_score_below_the_threshold(tmp_path, base):
    """Swap the innocent for another, with another score: the finding and the page stay the same."""
    shown, scores = [], []
    for innocent in ("victim", "stranger"):
        registry = seeded_registry(tmp_path / innocent)
        registry.enroll_many(["alice", innocent])
        release = registry.release(base, name="v1")
        suspect = attacks.average([release.issue("alice")])
        release.issue(innocent)
        finding = registry.trace(suspect)
        page = registry.report(finding.case).replace(registry.head(), "")
        shown.append(re.sub(r"\d{4}-\d\d-\d\d(T.{8})?", "", f"{finding.to_dict()}{page}"))
        values, slot = (
            release.carrier("spread").read(suspect).values,
            registry.recipient(innocent).slot,
        )
        scores.append(standard_scores(values, release.code("spread"), [slot])[0])
    assert scores[0] != scores[1]
    assert shown[0] == shown[1]


def test_rule_5_a_base_that_carries_marks_is_refused(registry, copies):
    before = set(snapshot(registry.path))
    for returned in ([copies["alice"]], list(copies.values())):
        with pytest.raises(zkcred.UnsupportedModel, match="--trained-on v1"):
            registry.release(retrained(attacks.average(returned)), name="v2")
    assert set(snapshot(registry.path)) == before


def test_rule_5_a_release_that_was_trained_on_gives_leads_only(registry, copies):
    merged = retrained(attacks.average(list(copies.values())))
    second = registry.release(merged, name="v2", trained_on="v1")
    new = registry.trace(second.issue("bob"))
    assert (new.release, names(new.accused), new.leads) == ("v2", ["bob"], ())
    old = registry.trace(copies["alice"])
    assert (old.verdict, old.accused, names(old.leads)) == ("uncertified-lead", (), ["alice"])
    assert "v2 was trained on copies of v1" in old.leads[0].reason


def test_rule_5_marks_of_a_release_that_no_longer_certifies_need_no_declaring(registry, copies):
    registry.demote("v1")
    second = registry.release(retrained(copies["alice"]), name="v2")
    third = registry.release(retrained(second.base, seed=1), name="v3")
    assert second.terms.trained_on == third.terms.trained_on == ["v1"]
    finding = registry.trace(third.issue("bob"))
    assert (names(finding.accused), finding.leads) == (["bob"], ())
    assert registry.release(small_model(seed=9), name="v4").terms.trained_on == []


def test_rule_5_a_training_runs_base_is_screened_for_marks_that_certify(registry, base, copies):
    merged = attacks.average([base, base, *copies.values()])
    registry.require_unmarked(retrained(base))
    with pytest.raises(zkcred.UnsupportedModel, match="trained_on='v1'"):
        registry.require_unmarked(merged)
    registry.release(merged, name="v2", trained_on="v1")
    registry.require_unmarked(merged)


def test_rule_5_an_inverted_mark_is_no_lead_in_a_training_run(registry, base):
    copy = registry.release(base, name="rounds", leads_only=True).issue("bob")
    assert names(registry.trace(copy).leads) == ["bob"]
    assert registry.trace({key: 2 * base[key] - copy[key] for key in base}).leads == ()


def test_rule_5_the_same_base_is_not_released_twice(registry, base, release):
    with pytest.raises(zkcred.MalformedInput, match="already released as v1"):
        registry.release(dict(reversed(base.items())), name="v2")


def test_rule_6_evidence_gives_up_the_rows_that_it_opens_and_no_other(
    registry, release, copies, tmp_path
):
    finding = registry.trace(copies["alice"])
    assert registry.evidence(finding.case, tmp_path / "evidence") == []
    assert registry.trace(copies["alice"]) == finding
    later = registry.trace(attacks.average([copies["alice"], copies["bob"]]))
    assert (names(later.accused), names(later.leads)) == (["bob"], ["alice"])
    assert f"evidence of case {finding.case}" in later.leads[0].reason
    assert "how the marks of v1 are read" in later.cautions[0]
    registry.enroll("frank")
    assert names(registry.trace(release.issue("frank")).accused) == ["frank"]
    assert registry.status().releases[0].leads_only_for == ["alice"]


def test_rule_7_the_base_and_its_descendants_give_no_evidence(registry, base, copies):
    for suspect in (base, retrained(base), attacks.quantised(base, 4)):
        finding = registry.trace(suspect)
        assert (finding.verdict, finding.accused, finding.leads) == (
            "no-certified-evidence",
            (),
            (),
        )
        assert "does not show that nobody leaked" in finding.summary()


def test_rule_7_a_model_that_no_carrier_matches_is_an_error_and_costs_nothing(registry, copies):
    before = snapshot(registry.path)
    with pytest.raises(zkcred.UnsupportedModel, match="no carrier"):
        registry.trace({"conv": np.random.default_rng(0).normal(size=(64, 32, 3, 3))})
    assert snapshot(registry.path) == before


def test_rule_7_many_names_come_with_the_caveat_and_a_finding_is_no_boolean(registry, copies):
    finding = registry.trace(attacks.average([copies["alice"], copies["dave"]]))
    assert names(finding.accused) == ["alice", "dave"]
    assert "merge of copies that they had returned" in finding.summary()
    with pytest.raises(TypeError, match="no truth value"):
        bool(finding)


def test_rule_8_two_registries_share_no_secret(tmp_path, base):
    digests = set()
    for name in "ab":
        registry = tracing.Registry.create(tmp_path / name)
        registry.enroll("alice")
        digests.add(zkcred.digest(registry.release(base, name="v1").issue("alice")))
    assert len(digests) == 2


def test_rule_8_keys_stay_out_of_everything_that_is_shown(registry, release, copies, tmp_path):
    finding = registry.trace(copies["alice"])
    release.save("alice", tmp_path / "copy.safetensors")
    texts = [*map(repr, (registry, release, finding, registry.status(), release.carrier("spread")))]
    texts += [json.dumps(finding.to_dict()), registry.report(finding.case)]
    shown = "".join(texts).encode() + pickle.dumps((registry, release))
    shown += (tmp_path / "copy.safetensors").read_bytes()
    shown += (registry.path / "registry.sqlite").read_bytes()
    master = (registry.path / "secret.key").read_bytes()
    for key in (master, tracing.derivation.derive(master, "release", "v1", release.terms.base)):
        assert key not in shown
        assert key.hex().encode() not in shown
        assert repr(key).encode() not in shown
