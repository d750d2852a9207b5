"""A package opens to a copy like any other, and the registry gives each request only one."""

import json

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import tracing
import zkcred
from tests.registries import names, small_model
from tests.tracing.formats.samples import assert_same, awkward_model, files_in, sharded
from tests.zkcred.seals.parties import honest, with_the_same_secret
from tracing import attacks, records
from tracing.carriers.seal.stripes import Stripes
from zkcred import MalformedInput, UnsupportedModel


def sealed(out, name="alice", file="package", nonce=0, **options):
    return out.release.seal(out.request(name, nonce), out.scratch / file, **options)


def logged(out, kind):
    with out.registry._store.reading() as log:
        return log.all(kind)


def saved_as(kind, folder):
    model = {name: array.astype(bfloat16) for name, array in small_model().items()}
    if kind == "folder":
        (sharded(folder / "base", small_model()) / "optimizer.pt").write_bytes(b"private")
        return folder / "base"
    if kind == ".pt":
        state = {name: torch.from_numpy(array) for name, array in small_model().items()}
        torch.save({"model": state | {"tied": state["layers.1.weight"]}}, folder / "base.pt")
    else:
        tracing.write_model(model | awkward_model(), None, folder / f"base{kind}")
    return folder / f"base{kind}"


@pytest.mark.parametrize("kind", [".safetensors", ".npz", ".pt", "folder"])
def test_a_sealed_copy_has_the_bases_format_and_gives_its_secret_away(hand_out, tmp_path, kind):
    base = tracing.open_model(saved_as(kind, tmp_path))
    out = hand_out(base)
    copy = out.opened("alice")
    assert copy.specs == base.specs
    assert (copy.layout.format, copy.layout.ties) == (base.layout.format, base.layout.ties)
    assert_same(copy, out.copy("alice"))  # the shortcut that other tests take
    assert copy.path.stat().st_mode & 0o077 == 0
    if kind == "folder":
        assert files_in(copy.path) == sorted(set(files_in(base.path)) - {"optimizer.pt"})
    finding = out.registry.trace(copy)
    assert [(seal.name, seal.read) for seal in finding.seals] == [("alice", True)]


@pytest.mark.parametrize("grid", ["float32", "bfloat16 as float32", "int8 as float32"])
def test_each_version_is_the_spread_marking_with_the_releases_dither(hand_out, grid):
    base = small_model()
    if grid != "float32":
        rounded = attacks.quantised(base, 8) if "int8" in grid else attacks.rounded(base, bfloat16)
        base = {name: np.array(array, np.float32) for name, array in rounded.items()}
    out = hand_out(base)
    site, seal = max(out.sites, key=lambda site: site.size), out.release.seal_carrier()
    name, amplitude = site.names[0], np.outer(site.rows, site.columns)
    ordinary = out.release.mark(out.registry.recipient("alice").slot)[0][name]
    zero, one = seal.versions(out.request("alice"), site, ordinary)
    other = seal.versions(out.request("bob"), site, ordinary)[1]
    assert 0.9 < np.std((one - zero) / amplitude / 2) < 1.2
    assert abs(np.corrcoef((one - zero).ravel(), (other - ordinary).ravel())[0, 1]) < 0.1
    if grid == "bfloat16 as float32":
        assert np.array_equal(one.astype(bfloat16), one)
    if grid == "int8 as float32":
        steps = one / np.abs(base[name]).max(axis=1, keepdims=True) * 127
        assert np.abs(steps - np.rint(steps)).max() < 0.01
    # With the release's own pattern, the two versions are the copies of two opposite rows.
    carrier = out.release.carrier("spread")
    seal._pattern = lambda request: seal._ordinary
    for bit, version in enumerate(seal.versions(None, site, base[name])):
        row = np.full(carrier.context.length, bit, np.uint8)
        assert np.array_equal(version, carrier.embed(base, row).model[name])


def test_one_request_gets_one_package_and_a_second_request_needs_the_operators_word(hand_out):
    out = hand_out()
    digest, head = sealed(out), out.registry.head()
    assert sealed(out, file="again") == digest
    assert (out.scratch / "again").read_bytes() == (out.scratch / "package").read_bytes()
    with pytest.raises(MalformedInput, match=r"another request.*--again"):
        sealed(out, file="second", nonce=1)
    assert out.registry.head() == head
    assert not (out.scratch / "second").exists()
    assert sealed(out, file="second", nonce=1, again=True) != digest
    assert len(logged(out, records.Sealed)) == 2
    out.registry.verify()


def test_a_package_that_would_differ_from_the_logged_one_is_withheld(hand_out):
    out = hand_out()
    sealed(out)
    carrier = out.release.carrier("spread")

    def otherwise(model, row):
        return carrier.embed({**model, "layers.0.bias": model["layers.0.bias"] + 1}, row)

    with pytest.raises(UnsupportedModel, match="withheld"):
        sealed(out, file="other", embedders={"spread": otherwise})
    assert not (out.scratch / "other").exists()


def test_a_repeated_commitment_is_refused_even_on_the_operators_word(hand_out):
    out = hand_out()
    out.copy("alice")
    twin = with_the_same_secret(out.request("alice"), number=1)
    with pytest.raises(MalformedInput, match="secret of an earlier one"):
        out.release.seal(twin, out.scratch / "twin", again=True)


def test_a_request_serves_only_its_registry_release_and_present_key(hand_out):
    out = hand_out()
    path, other = out.scratch / "package", out.beside(small_model(1), "v2")
    out.registry.revoke("bob")
    out.registry.rekey("carol", zkcred.SecretKey.generate().public_key)
    head = out.registry.head()
    for release, request, cause in [
        (out.release, honest(), "another registry"),
        (other.release, out.request("alice"), "for the release 'v1'"),
        (out.release, honest(0, out.registry.id, "V1"), "for exactly 'v1'"),
        (out.release, out.request("bob"), "revoked"),
        (out.release, out.request("carol"), "no recipient has the key"),
    ]:
        with pytest.raises(MalformedInput, match=cause):
            release.seal(request, path)
    assert out.registry.head() == head
    assert not path.exists()


def test_nobody_gets_both_a_sealed_and_an_unsealed_copy_by_accident(hand_out):
    out = hand_out()
    out.copy("alice")
    with pytest.raises(MalformedInput, match="has a sealed copy"):
        out.release.issue("alice")
    assert set(out.release.save_all(out.scratch / "all").written) == {"bob", "carol", "dave"}
    with pytest.raises(MalformedInput, match=r"has an unsealed copy.*--again"):
        sealed(out, "bob")
    out.registry.close("v1")
    again = out.beside(small_model(), "v2")
    with pytest.raises(MalformedInput, match="has a sealed copy of v1"):
        again.release.issue("alice")
    with pytest.raises(MalformedInput, match="has an unsealed copy of v1"):
        sealed(again, "bob")


def test_a_registry_that_may_have_forgotten_a_package_seals_no_new_request(hand_out):
    out = hand_out()
    out.registry.backup(out.scratch / "backup")
    out.copy("alice")
    older = tracing.Registry.restore(
        out.scratch / "backup", out.scratch / "older", head=out.registry.head()
    )
    with pytest.raises(MalformedInput, match="rolled back"):
        older.get_release("v1").seal(out.request("alice", nonce=1), out.scratch / "second")


def test_too_few_weights_are_refused():
    with pytest.raises(UnsupportedModel, match="16,384 marked weights"):
        Stripes([])


def test_a_receipt_for_the_package_proves_delivery_to_a_judge_of_confidential_evidence(hand_out):
    out = hand_out()
    digest, head = sealed(out), out.registry.head()
    assert out.registry.file_receipt(tracing.Receipt.sign(out.keys["alice"], digest, head))
    leak = dict(out.copy("alice"))
    finding = out.registry.trace(leak)
    out.registry.evidence(finding.case, out.scratch / "evidence")
    [confirmed] = tracing.judge(out.scratch / "evidence", leak, head=head).accused
    assert (confirmed.name, confirmed.delivery_proved) == ("alice", True)
    secret = logged(out, records.SealRead)[0].secret
    assert secret.encode() not in (out.scratch / "evidence").read_bytes()

    # The row now gives leads only, and the seal proves the next leak all the same.
    later = out.registry.trace(attacks.quantised(leak, 8))
    assert (names(later.accused), names(later.leads)) == ([], ["alice"])
    assert out.registry.public_evidence(later.case, out.scratch / "public") == ["alice"]


def test_public_evidence_holds_only_the_named_and_changes_nothing(hand_out):
    out = hand_out()
    copies = [out.copy("alice"), out.copy("bob"), out.release.issue("dave")]
    out.copy("carol")
    finding, path = out.registry.trace(attacks.average(copies)), out.scratch / "public"
    assert names(finding.accused) == ["alice", "bob", "dave"]
    assert "public proof" in finding.summary()
    assert "was read from this model" in out.registry.report(finding)
    head = out.registry.head()
    assert out.registry.trace(attacks.average(copies)).seals == finding.seals
    assert sorted(out.registry.public_evidence(finding.case, path)) == ["alice", "bob"]
    assert out.registry.head() == head
    for name in ("alice", "bob"):
        [shown] = tracing.judge_public(path, out.keys[name].public_key).shown
        assert (shown.registry, shown.release) == (out.registry.id, "v1")
    with pytest.raises(zkcred.InvalidEvidence, match="no secret of the key"):
        tracing.judge_public(path, out.keys["carol"].public_key)
    requests = sum(len(bytes(out.request(name))) for name in ("alice", "bob"))
    assert path.stat().st_size == 12 + requests + 2 * 36
    secrets = [each.secret for each in logged(out, records.SealRead)]
    shown = json.dumps(finding.to_dict()) + out.registry.report(finding)
    assert not any(secret in shown for secret in secrets)


def test_an_operator_can_fake_a_finding_but_no_public_proof(hand_out):
    out = hand_out()
    sealed(out)
    forged = dict(out.release.mark(out.registry.recipient("alice").slot)[0])
    finding = out.registry.trace(forged)
    assert names(finding.accused) == ["alice"]
    assert [(seal.name, seal.read) for seal in finding.seals] == [("alice", False)]
    assert "No seal could be read for alice" in finding.summary()
    assert "could not be read" in out.registry.report(finding)
    with pytest.raises(MalformedInput, match=r"no seal was read.*without --public"):
        out.registry.public_evidence(finding.case, out.scratch / "public")
    out.registry.evidence(finding.case, out.scratch / "evidence")


def test_a_copy_that_the_operator_tried_to_release_is_no_leak(hand_out):
    out = hand_out()
    returned = dict(out.copy("alice"))
    case = out.registry.trace(returned).case
    with pytest.raises(UnsupportedModel):
        out.registry.release(returned, name="v2")
    with pytest.raises(MalformedInput, match="operator's own model"):
        out.registry.public_evidence(case, out.scratch / "public")
    later = out.registry.trace(attacks.quantised(returned, 8))  # the operator could have leaked it
    assert [(seal.name, seal.read) for seal in later.seals] == [("alice", False)]


def test_a_sealed_checkpoint_keeps_its_transposed_ties_and_small_values(hand_out, tmp_path):
    state = {name: torch.from_numpy(array) for name, array in small_model().items()}
    state |= {"decoder": state["layers.1.weight"].T, "a._extra_state": (b"a", torch.float16)}
    torch.save({"state_dict": state, "mean": torch.ones(3)}, tmp_path / "base.pt")
    out = hand_out(tracing.open_model(tmp_path / "base.pt"))
    copy = out.opened("alice")
    loaded = torch.load(copy.path, weights_only=True)
    assert np.array_equal(loaded["state_dict"]["decoder"], copy["layers.1.weight"].T)
    assert loaded["state_dict"]["a._extra_state"] == (b"a", torch.float16)
    assert loaded["mean"].tolist() == [1, 1, 1]
    assert [seal.read for seal in out.registry.trace(copy).seals] == [True]
