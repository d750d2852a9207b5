"""`deliver`: files that the operator converts from a copy."""

import re

import onnx
import pytest
import torch

import tracing
import zkcred
from benchmarks.support import junk
from tests.registries import names, retrained, small_model
from tests.tracing import fine_tunes
from tests.tracing.formats.exports import perceptron, write_gguf
from tracing import Receipt, attacks, open_model, write_model
from tracing.formats import Limits
from zkcred import MalformedInput, UnsupportedModel


@pytest.fixture
def key(registry):
    key = zkcred.SecretKey.generate()
    registry.rekey("alice", key.public_key)
    return key


def convert(model, path):
    if path.suffix == ".gguf":
        write_gguf(path, model, "Q8_0")
    elif path.suffix == ".onnx":
        onnx.save(perceptron(model), path)
    else:
        write_model({name: array.astype("float16") for name, array in model.items()}, None, path)
    return path


def trace(registry, path):
    with open_model(path, suspect=True) as leak:
        return registry.trace(leak)


def judge(registry, finding, path):
    evidence = path.with_name("evidence")
    registry.evidence(finding.case, evidence, overwrite=True)
    with open_model(path, suspect=True) as leak:
        return tracing.judge(evidence, leak, head=registry.head())


@pytest.mark.parametrize("name", ["a.gguf", "a.onnx", "a.pt"])
def test_a_converted_file_is_logged_signed_for_and_shown_to_the_judge(
    registry, key, release, copies, tmp_path, name
):
    path = convert(copies["alice"], tmp_path / name)
    digest = release.deliver("alice", path).hex()
    assert registry.file_receipt(Receipt.sign_file(key, path, registry.head())) == "alice"
    finding = trace(registry, path)
    issued, converted = finding.accused[0].copies
    assert (issued.converted, issued.receipt) == (None, None)
    assert (converted.converted, converted.digest, bool(converted.receipt)) == (name, digest, True)
    assert f"identical to {name!r}, which was converted from it" in finding.summary()
    assert f"Converted to <bdi>{name}</bdi>" in registry.report(finding)
    ruling = judge(registry, finding, path)
    assert (ruling.summary, ruling.accused[0].delivery_proved) == (finding.summary(), True)
    assert [each.digest for each in ruling.accused[0].copies if each.receipt] == [digest]
    registry.verify()


def test_delivering_costs_nothing_and_changes_no_verdict(registry, release, copies, tmp_path):
    path = convert(copies["alice"], tmp_path / "a.gguf")
    before, left = trace(registry, path), registry.budget_left()
    release.deliver("alice", path)
    head = registry.head()
    release.deliver("alice", path)
    with pytest.raises(UnsupportedModel):
        release.deliver("bob", path)
    after = trace(registry, path)
    assert (registry.head(), registry.budget_left()) == (head, left)
    assert (after.case, after.accused[0].bound) == (before.case, before.accused[0].bound)
    assert names(registry.trace(copies["bob"]).accused) == ["bob"]


def test_a_refusal_does_not_tell_whose_a_file_is(registry, base, release, copies, tmp_path):
    inverse = {name: 2 * base[name] - copies["alice"][name] for name in base}
    head, messages = registry.head(), set()
    for model in (copies["bob"], base, small_model(1), inverse, small_model(width=32)):
        with pytest.raises(UnsupportedModel, match="does not trace to 'alice'") as caught:
            release.deliver("alice", convert(model, tmp_path / "a.gguf"))
        messages.add(str(caught.value))
    assert (len(messages), registry.head()) == (1, head)


def test_a_mark_that_a_trace_only_just_certifies_does_not_pass(registry, release, copies, tmp_path):
    for noise in (1.1**step for step in range(40)):
        faint = dict(attacks.noisy(copies["alice"], noise, 0))
        if float(registry.trace(faint).accused[0].bound) > 1e-16:
            break
    write_model(faint, None, tmp_path / "faint.npz")
    with pytest.raises(UnsupportedModel, match="beyond doubt"):
        release.deliver("alice", tmp_path / "faint.npz")


@pytest.mark.parametrize("share", [0.5, 0.05])
def test_a_file_that_could_name_an_innocent_is_refused_and_demotes_nobody(
    registry, release, copies, tmp_path, share
):
    alice, bob = copies["alice"], copies["bob"]
    mixed = {name: (1 - share) * alice[name] + share * bob[name] for name in alice}
    head = registry.head()
    with pytest.raises(UnsupportedModel, match="more than the copy of 'alice'") as caught:
        release.deliver("alice", convert(mixed, tmp_path / "a.gguf"))
    assert (re.search(r"\bbob", str(caught.value)), registry.head()) == (None, head)


def test_only_a_recipient_who_has_a_copy_and_may_get_one_is_delivered_to(
    registry, release, tmp_path
):
    path = convert(release.issue("alice"), tmp_path / "a.gguf")
    with pytest.raises(MalformedInput, match="'bob' has no copy of v1"):
        release.deliver("bob", path)
    registry.revoke("alice")
    with pytest.raises(MalformedInput, match="revoked"):
        release.deliver("alice", path)


def test_a_later_receipt_does_not_hide_an_earlier_one(registry, key, release, copies, tmp_path):
    registry.file_receipt(Receipt.sign(key, zkcred.digest(copies["alice"]), registry.head()))
    head, path = registry.head(), convert(copies["alice"], tmp_path / "a.gguf")
    release.deliver("alice", path)
    unpublished = zkcred.SecretKey.generate()
    registry.rekey("alice", unpublished.public_key)
    registry.file_receipt(Receipt.sign_file(unpublished, path, registry.head()))
    registry.evidence(registry.trace(copies["alice"]).case, tmp_path / "evidence")
    [alice] = tracing.judge(tmp_path / "evidence", copies["alice"], head=head).accused
    assert (alice.delivery_proved, alice.public_key) == (True, str(key.public_key))


def test_a_batch_does_not_take_a_converted_file_for_the_copy(release, copies, tmp_path):
    (tmp_path / "out").mkdir()
    release.deliver("alice", convert(copies["alice"], tmp_path / "out/alice.safetensors"))
    with pytest.raises(MalformedInput, match="is not the copy"):
        release.save_all(tmp_path / "out")


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_a_folder_that_holds_another_copy_too_is_refused(release, copies, tmp_path, suffix):
    (tmp_path / "out").mkdir()
    convert(copies["alice"], tmp_path / f"out/model{suffix}")
    convert(copies["alice"], tmp_path / "out/other.onnx")
    release.deliver("alice", tmp_path / "out")
    coarser = {f"old.{name}": x for name, x in attacks.quantised(copies["bob"], 4).items()}
    convert(coarser, tmp_path / "out/stale.npz")
    with pytest.raises(UnsupportedModel, match="more than the copy of 'alice'"):
        release.deliver("alice", tmp_path / "out")


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_so_is_a_file_that_holds_another_copy_too(release, copies, tmp_path, suffix):
    def beside_alice(**others):
        tensors = {
            f"{prefix}.{name}": tensor
            for prefix, copy in others.items()
            for name, tensor in copy.items()
        }
        return convert(copies["alice"] | tensors, tmp_path / f"a{suffix}")

    again = attacks.quantised(copies["alice"], 8)
    release.deliver("alice", beside_alice(again=again, unrelated=small_model(1)))
    with pytest.raises(UnsupportedModel, match="more than the copy of 'alice'"):
        release.deliver("alice", beside_alice(again=again, old=attacks.quantised(copies["bob"], 4)))


@pytest.mark.parametrize("form", ["merged", "extracted"])
def test_a_second_copy_is_found_where_only_the_parent_shows_it(registry, tmp_path, form):
    public = fine_tunes.parent()
    base = fine_tunes.fine_tune(public) if form == "extracted" else fine_tunes.adapter()
    release = registry.release(base, name="v1", parent=public)
    alice, bob = release.issue("alice"), release.issue("bob")
    if form == "merged":
        alice, bob = (fine_tunes.merged(public, each) for each in (alice, bob))
    else:
        alice, bob = (attacks.extracted_adapter(each, public, 16) for each in (alice, bob))
    (tmp_path / "out").mkdir()
    write_model(alice, None, tmp_path / "out/model.safetensors")
    write_model(attacks.quantised(alice, 6), None, tmp_path / "out/small.safetensors")
    release.deliver("alice", tmp_path / "out")
    write_model(attacks.quantised(bob, 6), None, tmp_path / "out/small.safetensors")
    with pytest.raises(UnsupportedModel, match="more than the copy of 'alice'"):
        release.deliver("alice", tmp_path / "out")


@pytest.mark.parametrize("related", [False, True])
def test_a_copy_of_another_release_is_found_too(registry, base, release, tmp_path, related):
    later = registry.release(retrained(base) if related else small_model(1), name="v2")
    (tmp_path / "out").mkdir()
    convert(release.issue("alice"), tmp_path / "out/model.safetensors")
    bob = later.issue("bob")
    release.deliver("alice", tmp_path / "out")
    convert(attacks.quantised(bob, 4), tmp_path / "out/stale.safetensors")
    with pytest.raises(UnsupportedModel, match="more than the copy of 'alice'"):
        release.deliver("alice", tmp_path / "out")


def test_marks_that_a_base_inherited_do_not_stop_a_delivery(registry, copies, tmp_path):
    later = registry.release(retrained(copies["bob"]), name="v2", trained_on=["v1"])
    later.deliver("alice", convert(later.issue("alice"), tmp_path / "a.gguf"))


def test_the_weights_that_a_receipt_covers_must_be_those_that_trace(release, copies, tmp_path):
    models = {"model": {"w": small_model(1)["layers.1.weight"]}, "ema": copies["alice"]}
    tensors = {key: {n: torch.tensor(x) for n, x in each.items()} for key, each in models.items()}
    torch.save(tensors, tmp_path / "a.pt")
    with pytest.raises(UnsupportedModel, match="does not trace to 'alice'"):
        release.deliver("alice", tmp_path / "a.pt")


def test_a_file_that_was_not_read_whole_is_not_logged_or_signed_for(
    registry, key, release, copies, tmp_path
):
    junk.zeros(copies["alice"], tmp_path / "a.npz", 8)
    tight = Limits(max_unpacked_bytes=1000)
    with pytest.raises(UnsupportedModel, match=r"not logged.*--max-unpacked-bytes"):
        release.deliver("alice", tmp_path / "a.npz", limits=tight)
    with pytest.raises(MalformedInput, match=r"not read whole.*--max-unpacked-bytes"):
        Receipt.sign_file(key, tmp_path / "a.npz", registry.head(), limits=tight)
