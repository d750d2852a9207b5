"""What the registry has seen reaches later findings and the judge."""

import pytest

import tracing
import zkcred
from tests.registries import names, retrained, seeded_registry
from tracing import attacks
from tracing.records.doubts import Doubts


def refuse(registry, model):
    with pytest.raises(zkcred.UnsupportedModel, match="carries the marks of v1") as refusal:
        registry.release(model, name="v2")
    return str(refusal.value)


def test_a_refused_model_and_its_descendants_certify_nobody(registry, copies, tmp_path):
    model = retrained(copies["alice"])
    assert "leads only for 'alice'" in refuse(registry, model)
    other = seeded_registry(tmp_path / "other", seed=1)
    other.enroll("mallory")
    for suspect in (model, other.release(model, name="v2").issue("mallory")):
        finding = registry.trace(suspect)
        assert (finding.accused, names(finding.leads)) == ((), ["alice"])
        assert "was refused" in finding.leads[0].reason
    assert names(registry.trace(copies["bob"]).accused) == ["bob"]


def test_a_declaration_holds_although_its_release_fails(registry, copies, caplog):
    model = retrained(copies["alice"])
    with pytest.raises(zkcred.UnsupportedModel):
        registry.release(model, name="v2", trained_on="v1", exclude="*")
    assert "v1 gives leads only" in caplog.text
    assert registry.trace(retrained(model)).verdict == "uncertified-lead"


def test_refusing_one_model_twice_is_logged_once(registry, copies):
    refuse(registry, retrained(copies["alice"]))
    head = registry.head()
    refuse(registry, retrained(copies["alice"]))
    assert registry.head() == head


def test_a_refused_merge_of_a_crowd_demotes_the_whole_release(registry, release):
    crowd = [f"client {number}" for number in range(100)]
    registry.enroll_many(crowd)
    merged = attacks.average([release.issue(name) for name in crowd])
    assert "for every recipient" in refuse(registry, retrained(merged))
    assert registry.trace(release.issue("bob")).verdict == "uncertified-lead"


def test_a_federation_remembers_a_base_that_it_was_given_but_not_one_that_it_discarded(
    registry, base, copies
):
    federation = tracing.Federation.create(registry, base, name="run")
    sent = federation.dispatch("alice")
    blended = {name: sent[name] + copies["alice"][name] - base[name] for name in base}
    with pytest.raises(zkcred.UnsupportedModel, match="marks of v1"):
        federation.fold({"alice": blended})
    with pytest.raises(zkcred.UnsupportedModel, match="marks of v1"):
        federation.advance(copies["bob"])
    assert registry.status().releases[0].leads_only_for == ["bob"]


def test_a_case_is_withdrawn_once_its_suspect_is_a_logged_base(
    registry, copies, tmp_path, monkeypatch
):
    model = retrained(copies["alice"])
    case = registry.trace(model).case
    registry.release(model, name="v2", trained_on="v1")
    for finding in (registry.finding(case), registry.trace(model)):
        assert (finding.verdict, finding.accused) == ("uncertified-lead", ())
    assert "the base of v2" in registry.report(case)
    assert registry.status().cases[0].accused == []
    with pytest.raises(zkcred.MalformedInput, match=r"would reject.*the base of v2"):
        registry.evidence(case, tmp_path / "evidence")

    with monkeypatch.context() as careless:
        careless.setattr(Doubts, "against_earlier_case", lambda *_: None)
        registry.evidence(case, tmp_path / "evidence")
    with pytest.raises(zkcred.InvalidEvidence, match="the base of v2"):
        tracing.judge(tmp_path / "evidence", model, head=registry.head())


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (lambda registry, model: registry.release(model, name="v2", trained_on="v1"), "trained on"),
        (refuse, "was refused"),
        (lambda registry, _: registry.demote("v1", "alice"), "ended certificates"),
    ],
)
def test_what_is_logged_after_a_case_is_reported_with_it(registry, copies, tmp_path, later, words):
    leak = copies["alice"]
    first, other = registry.trace(leak), registry.trace(copies["bob"])
    later(registry, retrained(leak))
    [caution] = registry.finding(first.case).cautions
    assert words in caution
    assert words in registry.report(first.case)
    assert bool(registry.finding(other.case).cautions) == (words == "trained on")
    assert registry.trace(leak).verdict == "uncertified-lead"
    registry.evidence(first.case, tmp_path / "evidence")
    assert tracing.judge(tmp_path / "evidence", leak, head=registry.head()).cautions == (caution,)


def test_a_demoted_row_is_still_issued_and_a_closed_one_is_not(registry, release, copies):
    registry.demote("v1", "alice")
    registry.close("v1", ["Bob"])
    finding = registry.trace(
        attacks.average([release.issue("alice"), copies["bob"], copies["carol"]])
    )
    assert (names(finding.accused), names(finding.leads)) == (["carol"], ["alice", "bob"])
    with pytest.raises(zkcred.MalformedInput, match="closed to 'bob'"):
        release.issue("bob")
    with pytest.raises(zkcred.MalformedInput, match="name a recipient"):
        registry.demote("v1", [])


def test_the_model_of_a_closed_release_can_be_released_again(registry, base, release, copies):
    registry.close("v1")
    with pytest.raises(zkcred.MalformedInput, match="release its model again"):
        release.issue("bob")
    assert registry.trace(copies["alice"]).verdict == "uncertified-lead"
    finding = registry.trace(registry.release(base, name="v1b").issue("bob"))
    assert [(entry.name, entry.release) for entry in finding.accused] == [("bob", "v1b")]
