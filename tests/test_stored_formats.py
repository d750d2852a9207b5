"""What a released version stored still opens whole, and still traces."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import ml_adapters
import tracing
import zkcred
from tests.registries import names, snapshot
from tracing import attacks, records
from zkcred_cli.main import main

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")


def test_every_format_has_a_fixture():
    assert sorted(folder.name for folder in FIXTURES.glob("format-*")) == [
        f"format-{number + 1}" for number in range(records.FORMAT)
    ]


def test_keys_proofs_and_receipts_verify(stored):
    public_key = zkcred.PublicKey.load(stored / "alice.pub")
    assert zkcred.SecretKey.load(stored / "alice.key").public_key == public_key
    assert (
        zkcred.SecretKey.load(stored / "locked.key", passphrase="fixture").public_key == public_key
    )
    digest = zkcred.digest(tracing.open_model(stored / "alice.safetensors"))
    public_key.verify((stored / "alice.proof").read_bytes(), digest, context=b"fixture")
    receipt = tracing.Receipt.from_bytes((stored / "alice.receipt").read_bytes())
    assert tracing.Registry.open(stored / "weights").file_receipt(receipt) == "alice"


def test_the_registry_remembers_its_cases_and_issues_the_same_copy(stored):
    registry = tracing.Registry.open(stored / "weights")
    registry.verify()
    status = registry.status()
    assert (status.revoked, status.spent, status.releases[0].closed) == (["revoked"], "1e-6", True)
    finding = registry.trace(tracing.open_model(stored / "alice.safetensors"))
    assert (finding.case, names(finding.accused)) == (status.cases[0].case, ["alice"])
    assert "alice" in registry.report(finding.case)
    copy = ml_adapters.open_model(stored / "zoe.pt")
    assert names(registry.trace(copy).accused) == ["Zoë"]
    again = registry.get_release("open").save(
        "Zoë", stored / "again.pt", write=ml_adapters.write_model
    )
    assert again == zkcred.digest(copy)


def test_evidence_is_confirmed(stored):
    suspect, head = tracing.open_model(stored / "alice.safetensors"), stored / "head.txt"
    [accused] = tracing.judge(stored / "alice.evidence", suspect, head=head.read_text()).accused
    assert (accused.name, accused.delivery_proved) == ("alice", True)


def test_a_federation_resumes_and_its_copies_give_leads(stored):
    registry = tracing.Registry.open(stored / "weights")
    copy = tracing.open_model(stored / "round.npz")
    assert names(registry.trace(copy).leads) == ["Zoë"]
    federation = tracing.Federation.open(registry, "run")
    assert (federation.round, list(federation.fold({"Zoë": copy}))) == (2, ["Zoë"])


@pytest.mark.parametrize("kind", ["function", "scale"])
def test_weights_with_the_other_marks_are_traced(stored, kind):
    finding = tracing.Registry.open(stored / kind).trace(
        tracing.open_model(stored / f"{kind}.safetensors")
    )
    assert [(entry.name, entry.carrier) for entry in finding.accused] == [("bob", kind)]


@pytest.mark.parametrize(
    ("registry", "kind"), [("function", "function"), ("scale", "feature"), ("scale", "trigger")]
)
def test_answers_to_stored_probes_are_traced(stored, registry, kind):
    with np.load(stored / f"{kind}-answers.npz") as arrays:
        finding = tracing.Registry.open(stored / registry).trace(answers=tracing.Answers(**arrays))
    assert [(entry.name, entry.carrier) for entry in finding.accused] == [("bob", kind)]


def test_a_registry_of_format_1_is_read_unchanged_and_upgraded_by_its_first_write(stored):
    before, registry = snapshot(stored), tracing.Registry.open(stored / "weights")
    status = registry.status()
    registry.report(status.cases[0].case)
    registry.verify()
    assert snapshot(stored) == before
    registry.enroll("newcomer")
    registry.verify()
    upgraded = registry.status()
    assert (upgraded.releases, upgraded.cases, upgraded.spent) == (
        status.releases,
        status.cases,
        "1e-6",
    )
    registry.evidence(status.cases[0].case, stored / "again.evidence")
    suspect = tracing.open_model(stored / "alice.safetensors")
    for head in (registry.head(), (stored / "head.txt").read_text()):
        [accused] = tracing.judge(stored / "again.evidence", suspect, head=head).accused
        assert (accused.name, accused.delivery_proved) == ("alice", True)


def test_evidence_closes_a_release_of_format_1_and_its_model_can_be_released_again(stored):
    registry = tracing.Registry.open(stored / "weights")
    registry.enroll("newcomer")
    old = registry.get_release("open")
    registry.demote("open", "alice")
    pooled = dict(attacks.average([old.issue(name) for name in ("newcomer", "Zoë", "alice")]))
    case = registry.trace(pooled).case
    assert registry.status().releases[1].leads_only_for == ["alice"]
    assert registry.closed_by_evidence(case) == registry.evidence(case, stored / "old") == ["open"]
    ruling = tracing.judge(stored / "old", pooled, head=registry.head())
    assert names(ruling.accused) == ["Zoë", "newcomer"]
    with pytest.raises(zkcred.MalformedInput, match="release its model again"):
        old.issue("alice")

    leak = registry.release(old.base, name="again", colluders=3, capacity=10).issue("newcomer")
    assert registry.evidence(registry.trace(leak).case, stored / "new") == []
    ruling = tracing.judge(stored / "new", leak, head=registry.head())
    assert (names(ruling.accused), ruling.spent) == (["newcomer"], "3e-6")
    assert not re.search("alice|Zoë|revoked".encode(), (stored / "new").read_bytes())


def test_the_command_asks_on_a_terminal_before_it_closes_a_release_of_format_1(stored, monkeypatch):
    registry = tracing.Registry.open(stored / "weights")
    case = registry.trace(tracing.open_model(stored / "zoe.pt")).case
    command = ["evidence", str(registry.path), case, "-o", str(stored / "zoe.evidence")]
    monkeypatch.setattr("zkcred_cli.prompts.on_terminal", lambda: True)
    for answer, status, closed in (("n", 2, False), ("y", 0, True)):
        result = CliRunner().invoke(main, command, input=answer)
        assert "open was made in format 1" in result.stderr
        assert (result.exit_code, registry.status().releases[1].closed) == (status, closed)


def test_format_2_restores_remembers_traces_and_is_judged(tmp_path, bookmarks):
    folder = FIXTURES / "format-2"
    head, leak = (folder / "head.txt").read_text(), tracing.open_model(folder / "leak.safetensors")
    [accused] = tracing.judge(folder / "alice.evidence", leak, head=head).accused
    assert (accused.name, accused.delivery_proved) == ("alice", True)

    registry = tracing.Registry.restore(folder / "backup.zip", tmp_path / "registry", head=head)
    [bookmark] = Path(bookmarks).iterdir()
    shutil.copyfile(folder / "bookmark.json", bookmark)
    status, finding = registry.status(), registry.trace(leak)
    assert (status.rolled_back, finding.case) == (False, status.cases[0].case)
    assert (names(finding.accused), names(finding.leads)) == (["alice"], ["refused"])
    assert status.releases[0].leads_only_for == ["alice", "refused", "revoked"]
    copy = tracing.open_model(folder / "zoe.safetensors")
    assert names(registry.trace(copy).accused) == ["Zoë"]
    assert zkcred.digest(registry.get_release("v1").issue("Zoë")) == zkcred.digest(copy)
    assert tracing.Federation.open(registry, "run").round == 2


def test_format_2_makes_the_same_package_and_still_reads_and_proves_its_seal(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2" / "sealed", tmp_path / "sealed")
    key, evidence = zkcred.SecretKey.load(folder / "alice.key"), folder / "alice.public"
    [(request, _)] = zkcred.seals.verify_public_evidence(evidence.read_bytes(), key.public_key)
    head = (folder / "head.txt").read_text()
    registry = tracing.Registry.restore(folder / "backup.zip", tmp_path / "registry", head=head)
    registry.get_release("v1").seal(request, tmp_path / "package")  # withheld if it differs
    own = {"key": key, "request": request, "records": folder / "alice.requests"}
    tracing.unseal(tmp_path / "package", tmp_path / "copy", **own)
    finding = registry.trace(attacks.quantised(tracing.open_model(tmp_path / "copy"), 8))
    registry.public_evidence(finding.case, tmp_path / "public")
    assert (tmp_path / "public").read_bytes() == evidence.read_bytes()


def test_format_2_issues_the_same_folder_with_its_variant_and_its_transposed_tie(tmp_path):
    folder = FIXTURES / "format-2" / "folder"
    head = (folder / "head.txt").read_text()
    registry = tracing.Registry.restore(folder / "backup.zip", tmp_path / "registry", head=head)
    release = registry.get_release("v1")
    assert list(release.layout.variants) == ["model.fp16.safetensors"]
    assert release.layout.reasons == {"train.py": "what no loader reads"}
    assert release.carrier("spread").transposes
    release.save("alice", tmp_path / "alice")
    stored, issued = (
        {path.name: path.read_bytes() for path in (place / "alice").iterdir()}
        for place in (folder, tmp_path)
    )
    assert issued == stored
    variant = tracing.open_model(folder / "alice" / "model.fp16.safetensors")
    assert names(registry.trace(variant).accused) == ["alice"]


def test_format_2_cases_on_answers_are_judged():
    from ml_adapters import llm, pytorch
    from tests.fixtures.make import answering_module

    folder = FIXTURES / "format-2" / "answered"
    head = (folder / "text.head").read_text()
    text = llm.judge(folder / "text.evidence", head=head, transcript=folder / "transcript.jsonl")
    head = (folder / "module.head").read_text()
    module = pytorch.judge_outputs(folder / "module.evidence", answering_module(), head=head)
    assert names(text.accused) == names(module.accused) == ["alice"]
