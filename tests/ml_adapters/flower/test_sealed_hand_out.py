"""With `sealed=True`, each node's final copy spells a secret that the server never sees."""

import tracing
import zkcred
from ml_adapters.flower import hand_out
from tests.ml_adapters.flower.runs import CLIENTS, kinds, start
from tracing.records import Receipted, Sealed


def test_final_copies_are_sealed_and_a_later_hand_out_sends_the_same_packages(lab):
    start(lab, sealed=True, name="run")
    alice, path = lab.honest[0], lab.folder / "alice-7.safetensors"
    assert kinds(alice) == ["train", "evaluate", "package"]
    finding = lab.registry.trace(tracing.open_model(path))
    lab.registry.public_evidence(finding.case, lab.folder / "public")
    key = zkcred.SecretKey.load(lab.folder / "alice.key").public_key
    assert tracing.judge_public(lab.folder / "public", key, release="run").shown

    copy = path.read_bytes()
    path.unlink()
    assert sorted(hand_out(lab, lab.registry, "run", sealed=True)) == CLIENTS
    assert path.read_bytes() == copy
    with lab.registry._store.reading() as log:
        packages = [each.package for each in log.all(Sealed)]
        assert {each.digest for each in log.all(Receipted, release="run")} == set(packages)
    assert len(packages) == len(CLIENTS)


def test_the_server_cannot_tell_whether_a_package_opened(lab, monkeypatch):
    monkeypatch.setattr("zkcred.seals.package.tag_for", lambda *_: bytes(32))
    start(lab, sealed=True, name="run")
    with lab.registry._store.reading() as log:
        assert sorted(each.name for each in log.all(Receipted, release="run")) == CLIENTS
    assert (lab.folder / "alice-7.package").exists()
    assert not (lab.folder / "alice-7.safetensors").exists()
