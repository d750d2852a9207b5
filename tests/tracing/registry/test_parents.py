"""A leaker who has the public parent is traced, and no parent can frame anyone."""

import logging
from unittest import mock

import numpy as np
import pytest

import tracing
import zkcred
from tests.registries import names
from tests.tracing import fine_tunes
from tests.tracing.fine_tunes import FROZEN, TUNED
from tracing import attacks, records
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.formats import write_model
from zkcred import InvalidEvidence, MalformedInput, UnsupportedModel


@pytest.fixture
def public():
    return fine_tunes.parent()


@pytest.fixture
def base(public):
    return fine_tunes.fine_tune(public)


def stripped(copy, public, rank=8):
    return dict(attacks.quantised(attacks.extracted(copy, public, rank), 5))


def readers(finding):
    return {entry.name: entry.reader for entry in finding.accused}


def marked(release):
    return {name for site in release.carrier("spread").sites for name in site.names}


def test_a_release_with_a_parent_marks_only_what_was_tuned(registry, base, public):
    renamed = {f"backbone.{name}": tensor.astype("bfloat16") for name, tensor in public.items()}
    renamed["backbone.head.weight"] = np.ones((3, 256), np.float32)
    release = registry.release(base, name="v1", parent=renamed)
    assert marked(release) == set(TUNED)


@pytest.mark.parametrize("rank", [2, 8, 24])
def test_an_extraction_that_cancels_the_sum_is_traced_in_bands(registry, base, public, rank):
    copy = registry.release(base, name="v1", parent=public).issue("bob")
    finding = registry.trace(stripped(copy, public, rank))
    assert names(finding.accused) == ["bob"]
    assert finding.readings[0].parent == zkcred.digest(public).hex()


def test_a_copy_that_is_already_out_is_traced_once_the_parent_is_given(registry, copies, public):
    leak = stripped(copies["bob"], public) | {name: public[name] for name in FROZEN}
    alone, helped = registry.trace(leak), registry.trace(leak, parent=public)
    assert readers(helped).keys() == {"bob"}
    assert helped.accused[0].score > max([each.score for each in alone.accused], default=0) + 5
    assert helped.case != alone.case
    with mock.patch.object(SpreadCarrier, "study_parent") as study:
        assert registry.trace(leak, parent=public).case == helped.case
    study.assert_not_called()
    registry.verify()


def cancelled(copy, public):
    """The tuned and the frozen matrices are equally many, so their evidence sums to nothing."""
    return dict(attacks.frozen_inverted(copy, public, FROZEN, times=1))


def test_inverted_frozen_matrices_are_traced_without_a_parent(registry, copies, public):
    finding = registry.trace(dict(attacks.noisy(cancelled(copies["bob"], public), 0.2)))
    assert (finding.verdict, readers(finding)) == ("certified-attribute", {"bob": "parts"})


def test_a_mark_that_is_inverted_throughout_is_still_tampering(registry, copies, base, public):
    inverse = {name: 2 * base[name] - tensor for name, tensor in copies["bob"].items()}
    for finding in (registry.trace(inverse), registry.trace(inverse, parent=public)):
        assert (finding.verdict, readers(finding)) == ("certified-tamper", {"bob": "sum"})


def test_an_adapter_extracted_from_a_copy_is_traced_with_the_parent(registry, copies, public):
    leak = attacks.rebased(attacks.extracted_adapter(copies["bob"], public, rank=8))
    with pytest.raises(UnsupportedModel, match=r"LoRA adapter matches no release.*--parent"):
        registry.trace(leak)
    for suspect in (leak, public | dict(leak)):
        finding = registry.trace(suspect, parent=public)
        assert names(finding.accused) == ["bob"]
        assert "extracted as an adapter" in finding.readings[0].coverage.notes


def test_junk_in_a_few_channels_does_not_drown_the_bands(registry, base, public):
    leak = stripped(registry.release(base, name="v1", parent=public).issue("bob"), public)
    for name in TUNED:
        leak[name][:4] += np.random.default_rng(0).normal(0, 5, (4, 256))
    assert names(registry.trace(leak).accused) == ["bob"]


def test_the_parent_and_the_base_name_nobody(registry, copies, base, public):
    for suspect in (public, stripped(base, public)):
        assert registry.trace(suspect, parent=public).verdict == "no-certified-evidence"


@pytest.mark.parametrize("change", [dict, lambda copy: dict(attacks.quantised(copy, 4))])
def test_an_innocents_copy_is_refused_as_the_parent_and_nothing_is_lost(registry, copies, change):
    head = registry.head()
    with pytest.raises(UnsupportedModel, match="parent carries the marks of v1") as refusal:
        registry.trace(copies["bob"], parent=change(copies["alice"]))
    assert "alice" not in str(refusal.value)
    assert registry.head() == head
    assert names(registry.trace(copies["alice"]).accused) == ["alice"]


def test_a_release_on_a_marked_parent_is_refused_and_remembered(registry, copies):
    with pytest.raises(UnsupportedModel, match="parent carries the marks of v1"):
        registry.release(fine_tunes.adapter(), name="v2", parent=copies["alice"])
    assert registry.trace(copies["alice"]).verdict == "uncertified-lead"


def test_a_base_whose_mark_only_the_second_reader_sees_is_refused(registry, copies, public):
    hidden = dict(attacks.noisy(cancelled(copies["alice"], public), 0.2))
    with pytest.raises(UnsupportedModel, match="carries the marks of v1"):
        registry.release(hidden, name="v2")


def test_a_mark_that_a_new_parent_reveals_in_a_later_base_is_a_lead(registry, copies, public):
    inherited = stripped(copies["alice"], public) | {name: public[name] for name in FROZEN}
    with mock.patch("tracing.registry.releasing.screen", return_value=[]):  # as if it was missed
        second = registry.release(inherited | {"extra": np.ones(3)}, name="v2", exclude=TUNED)
    finding = registry.trace(second.issue("bob"), parent=public)
    assert names(finding.accused) == ["bob"]
    assert [(e.name, e.reason) for e in finding.leads] == [
        ("alice", "the model of v2 carries this recipient's mark")
    ]


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [(lambda base: fine_tunes.parent(seed=5), "resembles"), (dict, "equals the parent's")],
)
def test_a_model_that_is_no_parent_is_refused(registry, base, wrong, cause):
    with pytest.raises(UnsupportedModel, match=cause):
        registry.release(base, name="v1", parent=wrong(base))
    copy = registry.release(base, name="v1").issue("bob")
    with pytest.raises(UnsupportedModel, match="parent fits no release"):
        registry.trace(copy, parent=wrong(base))
    assert registry.budget_left() == "1e-3"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("README.md", "---\r\nlicense: mit\r\nbase_model:\r\n- acme/public-1\r\n---\r\n# Card"),
        ("README.md", '\ufeff---\nbase_model: "acme/public-1"\n---\n'),
        ("config.json", '{"_name_or_path": "acme/public-1"}'),
    ],
)
def test_release_asks_for_a_parent_that_the_files_name(
    registry, base, tmp_path, caplog, file, text
):
    (tmp_path / "model").mkdir()
    write_model(base, None, tmp_path / "model/model.safetensors")
    (tmp_path / "model" / file).write_bytes(text.encode())
    with tracing.open_model(tmp_path / "model") as model, caplog.at_level(logging.WARNING):
        registry.release(model, name="v1")
    assert "made from 'acme/public-1'" in caplog.text
    assert "--parent" in caplog.text


def test_strength_scales_the_mark(registry, base):
    copy = registry.release(base, name="v1").issue("bob")
    other = base | {"extra": np.ones(3)}
    stronger = registry.release(other, name="v2", strength=3).issue("bob")
    before, after = (np.std(each[TUNED[0]] - base[TUNED[0]]) for each in (copy, stronger))
    assert after / before == pytest.approx(3, rel=0.05)
    for strength in (0, 11, float("nan")):
        with pytest.raises(MalformedInput, match="strength"):
            registry.release(base | {"more": np.ones(3)}, name="v3", strength=strength)


def test_the_judge_replays_a_case_with_its_parent(registry, copies, public, tmp_path):
    leak = stripped(copies["bob"], public) | {name: public[name] for name in FROZEN}
    finding = registry.trace(leak, parent=public)
    registry.evidence(finding.case, tmp_path / "evidence")

    def judge(**options):
        return tracing.judge(tmp_path / "evidence", leak, head=registry.head(), **options)

    assert names(judge().accused) == ["bob"]
    assert "chosen after the release" in " ".join(judge().not_checked)
    assert "chosen after the release" not in " ".join(judge(parent=public).not_checked)
    with pytest.raises(InvalidEvidence, match="another parent"):
        judge(parent=fine_tunes.parent(seed=5))


def test_the_judge_rejects_a_parent_with_the_accuseds_mark(registry, copies, tmp_path):
    with mock.patch("tracing.registry.new_parents.screen"):
        finding = registry.trace(copies["alice"], parent=copies["alice"])
    registry.evidence(finding.case, tmp_path / "evidence")
    with pytest.raises(InvalidEvidence, match="parent carries the mark of an accused"):
        tracing.judge(tmp_path / "evidence", copies["alice"], head=registry.head())


def test_damaged_directions_are_an_error_and_no_verdict(registry, base, public):
    copy = registry.release(base, name="v1", parent=public).issue("bob")
    registry.trace(copy)
    with registry._store.reading() as log:
        [study] = log.all(records.Studied)
    path = registry.path / f"files/{study.arrays}.safetensors"
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096 - 1) + b"\1")
    for check in (registry.verify, lambda: tracing.Registry.open(registry.path).trace(copy)):
        with pytest.raises(MalformedInput, match="damaged"):
            check()


@pytest.mark.parametrize("share", [0.01, 0.03])
def test_a_trace_of_a_copy_in_the_parent_certifies_no_innocent(registry, public, share):
    """Screening misses so little of a mark, but reading with the parent brings it out."""
    release = registry.release(fine_tunes.fine_tune(public, TUNED + FROZEN), name="v1")
    alice, bob = release.issue("alice"), release.issue("bob")
    soup = {name: (1 - share) * public[name] + share * alice[name] for name in public}
    with mock.patch("tracing.registry.new_parents.screen"):
        as_adapter = registry.trace(attacks.extracted_adapter(bob, public, 8), parent=soup)
        in_weights = registry.trace(dict(attacks.extracted(bob, public, 2, 0)), parent=soup)
    assert names(as_adapter.accused) == names(in_weights.accused) == ["bob"]
    assert all("from the parent" in lead.reason for lead in as_adapter.leads)
    assert share < 0.02 or names(as_adapter.leads) == ["alice"]


def test_a_decoy_adapter_does_not_spoil_weights_that_hold_the_mark(registry, base, public):
    leak, rng = (
        registry.release(base, name="v1", parent=public).issue("bob"),
        np.random.default_rng(0),
    )
    decoys = attacks.extracted_adapter(leak, {name: public[name] for name in TUNED}, 1)
    for name in TUNED:
        up, down = (name.replace("weight", f"lora_{factor}.weight") for factor in "BA")
        columns = decoys[up] / np.linalg.norm(decoys[up]) / 2, np.eye(256, 1)
        rows = decoys[down], leak[name][:1] / np.linalg.norm(leak[name][0])
        leak[up] = np.hstack([*columns, rng.normal(size=(256, 16)) / 64])
        leak[down] = np.vstack([*rows, rng.normal(size=(16, 256)) / 16])
        leak[name][0] *= 300
    assert names(registry.trace(leak).accused) == ["bob"]


def test_the_judge_takes_the_parent_under_other_names(registry, copies, public, tmp_path):
    registry.evidence(registry.trace(copies["bob"], parent=public).case, tmp_path / "evidence")
    saved = {f"model.{name}": tensor for name, tensor in public.items()} | {
        "tied": public[TUNED[0]]
    }
    ruling = tracing.judge(tmp_path / "evidence", copies["bob"], head=registry.head(), parent=saved)
    assert "parent" not in " ".join(ruling.not_checked)


def test_a_mark_in_one_matrix_of_the_parent_certifies_nobody(registry, public):
    """The suspect has no mark, so the reader rests on the one matrix that seems to."""
    base, name = fine_tunes.fine_tune(public, TUNED + FROZEN), TUNED[0]
    alice = registry.release(base, name="v1").issue("alice")
    blended = public | {name: 0.9 * public[name] + 0.1 * alice[name]}
    with mock.patch("tracing.registry.new_parents.screen"):
        finding = registry.trace(attacks.extracted_adapter(base, public, 8), parent=blended)
    assert (names(finding.accused), names(finding.leads)) == ([], ["alice"])
