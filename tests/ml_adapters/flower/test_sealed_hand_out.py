"""With `sealed=True`, each node's final copy spells a secret that the server never sees."""

import pytest

import tracing
import zkcred
from ml_adapters.flower import hand_out
from tests.ml_adapters.flower.runs import CLIENTS, kinds, start
from tracing.records import Receipted, Sealed


def agree(lab):
    for node in lab.honest:
        node.config["zkcred-sealed"] = True


def logged(lab, kind, **fields):
    with lab.registry._store.reading() as log:
        return log.all(kind, **fields)


def test_final_copies_are_sealed_and_a_later_hand_out_sends_the_same_packages(lab):
    agree(lab)
    start(lab, sealed=True, name="run")
    alice, path = lab.honest[0], lab.folder / "alice-7.sealed.safetensors"
    assert kinds(alice) == ["train", "evaluate", "package"]
    finding = lab.registry.trace(tracing.open_model(path))
    lab.registry.public_evidence(finding.case, lab.folder / "public")
    key = zkcred.SecretKey.load(lab.folder / "alice.key").public_key
    assert tracing.judge_public(lab.folder / "public", key, release="run").shown

    copy = path.read_bytes()
    path.unlink()
    assert sorted(hand_out(lab, lab.registry, "run", sealed=True)) == CLIENTS
    assert path.read_bytes() == copy
    packages = [each.package for each in logged(lab, Sealed)]
    assert {each.digest for each in logged(lab, Receipted, release="run")} == set(packages)
    assert len(packages) == len(CLIENTS)


def test_no_request_is_signed_without_the_consent_of_the_nodes_owner(lab):
    start(lab, sealed=True, name="run")
    assert not logged(lab, Sealed)
    assert not list(lab.folder.glob("*.requests"))
    assert sorted(hand_out(lab, lab.registry, "run")) == CLIENTS


@pytest.mark.parametrize("fault", ["a spoiled package", "a crash"])
def test_no_reply_tells_the_server_whether_a_package_opened(lab, monkeypatch, fault):
    if fault == "a crash":
        monkeypatch.setattr("tracing.formats.sealed_model.write_model", lambda *_: 1 / 0)
    else:
        monkeypatch.setattr("zkcred.seals.package.tag_for", lambda *_: bytes(32))
    lab.honest[0].config["zkcred-sealed"] = True
    start(lab, sealed=True, name="run")
    assert [each.name for each in logged(lab, Receipted, release="run")] == ["alice"]
    assert [path.name for path in lab.folder.glob("alice-7*")] == ["alice-7.sealed.package"]
