"""A LoRA adapter is traced from its product: in any basis, at any rank, and merged."""

from unittest import mock

import numpy as np
import pytest

import tracing
from benchmarks.support.sealed_copies import SealedHandout
from tests.registries import names
from tests.tracing import fine_tunes
from tracing import attacks
from zkcred import InvalidEvidence, UnsupportedModel


@pytest.fixture
def public():
    return fine_tunes.parent()


@pytest.fixture
def release(registry, public):
    return registry.release(fine_tunes.adapter(), name="v1", parent=public)


def in_kohyas_names(copy):
    spelt = {"lora_A": "lora_down", "lora_B": "lora_up"}
    return {
        "lora_unet_" + "_".join(name.split(".")[2:-2]) + f".{spelt[name.split('.')[-2]]}.weight": t
        for name, t in copy.items()
    }


def renamed(copy):
    return {f"t{number}": tensor for number, tensor in enumerate(copy.values())}


def split(copy):
    """Two adapters for each module, each full of noise that the other takes away."""
    noise, both = fine_tunes.adapter(seed=5), {}
    for name, tensor in attacks.rebased(copy).items():
        junk, is_up = 30 * noise[name], "lora_B" in name
        both[name.replace("weight", "one.weight")] = np.concatenate([tensor, junk], int(is_up))
        both[name.replace("weight", "two.weight")] = -junk if is_up else junk
    return both


WIDE_PAIR = {"z.lora_B.weight": np.ones((1, 60_000)), "z.lora_A.weight": np.ones((60_000, 1))}

LEAKS = {
    "beside a pair of huge rank": lambda copy, public: copy | WIDE_PAIR,
    "split into two that cancel": lambda copy, public: split(copy),
    "renamed, with a decoy": lambda copy, public: (
        renamed(copy) | dict(attacks.rank_cut(attacks.noisy(fine_tunes.adapter(), 1.0), 0.1))
    ),
    "as issued": lambda copy, public: copy,
    "change of basis": lambda copy, public: attacks.rebased(copy),
    "half the rank": lambda copy, public: attacks.rank_cut(attacks.rebased(copy)),
    "rescaled": lambda copy, public: {name: 1e4 * tensor for name, tensor in copy.items()},
    "other names": lambda copy, public: in_kohyas_names(attacks.rebased(copy)),
    "meaningless names": lambda copy, public: renamed(copy),
    "beside the parent": lambda copy, public: public | dict(attacks.rebased(copy)),
    "merged": lambda copy, public: fine_tunes.merged(public, copy),
    "merged at half weight": lambda copy, public: fine_tunes.merged(public, copy, 0.5),
    "merged, int4": lambda copy, public: attacks.quantised(fine_tunes.merged(public, copy), 4),
    "merged, permuted": lambda copy, public: attacks.shuffled(fine_tunes.merged(public, copy)),
    "merged, with a decoy": lambda copy, public: (
        fine_tunes.merged(public, copy) | dict(attacks.noisy(fine_tunes.adapter(), 1.0))
    ),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_leaked_adapter_names_its_owner(registry, release, public, leak):
    release.issue("alice")
    finding = registry.trace(dict(LEAKS[leak](release.issue("bob"), public)))
    assert (finding.verdict, names(finding.accused)) == ("certified-attribute", ["bob"])
    assert finding.accused[0].score > 15


def test_an_average_of_three_names_all(registry, copies, public):
    three = [copies[name] for name in ("alice", "bob", "carol")]
    products = attacks.average([fine_tunes.merged(public, attacks.rebased(c)) for c in three])
    for leak in (attacks.average(three), products):
        assert names(registry.trace(dict(leak)).accused) == ["alice", "bob", "carol"]


def test_the_unmarked_adapter_names_nobody(registry, copies, public):
    base = fine_tunes.adapter()
    for suspect in (attacks.rebased(base), fine_tunes.merged(public, base)):
        assert registry.trace(dict(suspect)).verdict == "no-certified-evidence"


def test_the_parent_and_its_other_fine_tunes_name_nobody(registry, copies, public):
    other = fine_tunes.adapter(seed=9)
    for suspect in (public, fine_tunes.merged(public, other)):
        finding = registry.trace(suspect)
        assert (finding.verdict, finding.readings[0].coverage.notes) == (
            "no-certified-evidence",
            (),
        )
    with pytest.raises(UnsupportedModel, match="nothing was traced or charged"):
        registry.trace(other)


def test_an_adapter_released_without_a_parent_is_traced_merged_with_one(registry, public):
    copy = registry.release(fine_tunes.adapter(), name="v1").issue("bob")
    finding = registry.trace(fine_tunes.merged(public, copy, scale=2), parent=public)
    assert names(finding.accused) == ["bob"]


def test_an_adapter_of_rank_2_is_marked(registry, public):
    release = registry.release(fine_tunes.adapter(rank=2), name="v1", parent=public, colluders=3)
    leak = fine_tunes.merged(public, release.issue("bob"))
    assert names(registry.trace(leak).accused) == ["bob"]


def test_a_base_with_a_merged_copy_in_it_is_refused(registry, copies, public):
    with pytest.raises(UnsupportedModel, match="carries the marks of v1"):
        registry.release(fine_tunes.merged(public, copies["alice"]), name="v2")


def test_the_judge_confirms_a_merged_adapter(registry, copies, public, tmp_path):
    leak = dict(attacks.quantised(fine_tunes.merged(public, copies["bob"]), 4))
    registry.evidence(registry.trace(leak).case, tmp_path / "evidence")
    ruling = tracing.judge(tmp_path / "evidence", leak, head=registry.head())
    assert names(ruling.accused) == ["bob"]
    assert "parent" not in " ".join(ruling.not_checked)


def test_what_cannot_be_released_as_an_adapter_is_refused_with_the_cause(registry, public):
    adapter = fine_tunes.adapter()
    untrained = {n: np.zeros_like(t) if "lora_B" in n else t for n, t in adapter.items()}
    together = {f"base_model.model.{name}": t for name, t in public.items()} | adapter
    narrower = {name: tensor[:128] for name, tensor in public.items()}
    for model, parent, cause in (
        (untrained, public, "train it first"),
        (together, public, "adapter beside the weights"),
        (adapter, narrower, "no tensor with the name and shape of .*layers.0.q_proj"),
    ):
        with pytest.raises(UnsupportedModel, match=cause):
            registry.release(model, name="v1", parent=parent)


@pytest.mark.parametrize("knows_parent", [False, True])
def test_an_innocents_merged_copy_is_refused_as_the_parent(registry, public, knows_parent):
    release = registry.release(
        fine_tunes.adapter(), name="v1", parent=public if knows_parent else None
    )
    alice, bob = (fine_tunes.merged(public, release.issue(name)) for name in ("alice", "bob"))
    with pytest.raises(UnsupportedModel, match=r"parent (carries|may carry) the marks of v1"):
        registry.trace(bob, parent=alice)


def test_the_judge_rejects_a_merged_copy_as_the_parent(registry, public, tmp_path):
    release = registry.release(fine_tunes.adapter(), name="v1")
    alice, bob = (fine_tunes.merged(public, release.issue(name)) for name in ("alice", "bob"))
    with mock.patch("tracing.registry.new_parents._unnoticed", return_value=0):
        finding = registry.trace(bob, parent=alice)
    assert "alice" in names(finding.accused)
    registry.evidence(finding.case, tmp_path / "evidence")
    with pytest.raises(InvalidEvidence, match="could have come from the parent"):
        tracing.judge(tmp_path / "evidence", bob, head=registry.head())


def test_a_mark_in_a_later_releases_parent_is_a_lead(registry, public):
    built_on = fine_tunes.merged(
        public, registry.release(fine_tunes.adapter(), name="v1").issue("alice")
    )
    second = registry.release(fine_tunes.adapter(seed=7), name="v2", parent=built_on)
    finding = registry.trace(fine_tunes.merged(built_on, second.issue("bob")), parent=public)
    assert "alice" not in names(finding.accused)
    assert "alice" in names(finding.leads)


def test_an_adapter_that_was_marked_as_a_plain_model_is_still_read_as_one(registry):
    """As version 0.1.0 marked it: rank 2 was too thin, so only the head has the mark."""
    head = {"head": np.random.default_rng(0).normal(size=(100, 256)).astype(np.float32)}
    with mock.patch("tracing.carriers.spread.fitting.is_adapter", return_value=False):
        release = registry.release(fine_tunes.adapter(rank=2) | head, name="v1")
    assert names(registry.trace(release.issue("bob")).accused) == ["bob"]


def test_a_copy_in_a_few_modules_of_the_parent_certifies_nobody(registry, public):
    base = fine_tunes.adapter()
    alice = fine_tunes.merged(public, registry.release(base, name="v1").issue("alice"))
    partly = public | {name: alice[name] for name in fine_tunes.TUNED[:2]}
    finding = registry.trace(fine_tunes.merged(public, base), parent=partly)
    assert (names(finding.accused), names(finding.leads)) == ([], ["alice"])


def test_no_seal_is_read_from_a_mark_that_came_with_the_parent(registry, public, tmp_path):
    registry.release(fine_tunes.adapter(rank=16), name="v1")
    out = SealedHandout(registry, tmp_path)
    ann, ben = dict(out.copy("ann")), dict(out.copy("ben"))
    mistaken = fine_tunes.merged(public, ann, 0.5)
    finding = registry.trace(fine_tunes.merged(public, ben), parent=mistaken)
    assert "ann" in names(finding.leads)
    assert {seal.name: seal.read for seal in finding.seals} == {"ann": False, "ben": True}
