"""The judge confirms true evidence, and rejects each forgery, however carefully it is re-hashed."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest

import tracing
import zkcred
from tests.registries import names, seeded_registry, small_model
from tracing import attacks, records
from tracing.certificates import certifier as certificate
from tracing.formats import DEFAULT_LIMITS
from tracing.records.evidence import open_evidence, write_evidence


@dataclass
class Trial:
    evidence: Path
    suspect: dict
    innocent_copy: dict
    heads: dict
    finding: tracing.Finding
    master_key: bytes


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    registry, key = seeded_registry(folder / "registry"), zkcred.SecretKey.generate()
    registry.enroll_many([("alice", key.public_key), "bob", "carol", "dave"])
    heads = {"enrolled": registry.head()}
    release = registry.release(small_model(), name="v1")
    heads["released"] = registry.head()
    copies = {name: release.issue(name) for name in ("alice", "bob", "carol")}
    digest = zkcred.digest(copies["alice"])
    registry.file_receipt(tracing.Receipt.sign(key, digest, heads["released"]))
    registry.trace(copies["carol"])
    suspect = dict(attacks.quantised(attacks.average([copies["alice"], copies["bob"]]), 8))
    finding = registry.trace(suspect)
    registry.evidence(finding.case, folder / "evidence")
    heads["closed"] = registry.head()
    master_key = (registry.path / "secret.key").read_bytes()
    shutil.rmtree(registry.path)
    return Trial(folder / "evidence", suspect, copies["carol"], heads, finding, master_key)


class Forgery:
    """The evidence as plain data. Saving it recomputes the commitment to the finding."""

    def __init__(self, trial):
        with open_evidence(trial.evidence, DEFAULT_LIMITS) as evidence:
            self.dossier = evidence.dossier
            self.log = [json.loads(body) for body in self.dossier.log]
            self.models = {
                name: {key: array.copy() for key, array in evidence.model(name).items()}
                for name in msgspec.convert(self.first("released"), records.Released).models()
            }
        self.finding, self.keys = json.loads(self.dossier.finding), dict(self.dossier.keys)
        self.proofs, self.charge = list(self.dossier.proofs), self.log[-2]
        self.accused, self.reading = self.finding["accused"][0], self.finding["readings"][0]

    def first(self, kind):
        return next(record for record in self.log if record["type"] == kind)

    def save(self, path, *, reseal=True):
        finding = msgspec.json.encode(self.finding)
        if reseal:
            self.charge["finding"] = records.commit(self.dossier.salt, finding)
        log = [msgspec.json.encode(record).decode() for record in self.log]
        changes = {
            "log": log,
            "finding": finding.decode(),
            "keys": self.keys,
            "proofs": self.proofs,
        }
        write_evidence(msgspec.structs.replace(self.dossier, **changes), self.models, path)
        return path


def test_true_evidence_is_confirmed_without_the_registry_or_the_certifier(trial, monkeypatch):
    monkeypatch.delattr(certificate.InnocentScore, "__init__")
    ruling = tracing.judge(trial.evidence, trial.suspect, head=trial.heads["closed"])
    assert (ruling.verdict, names(ruling.accused)) == ("certified-attribute", ["alice", "bob"])
    for claimed, confirmed in zip(trial.finding.accused, ruling.accused, strict=True):
        assert Decimal(claimed.bound) / 10**4 < Decimal(confirmed.bound) <= Decimal(claimed.bound)
        assert confirmed.delivery_proved == (confirmed.name == "alice")
    assert ruling.spent == "2e-6"


def test_the_judge_says_when_the_head_does_not_cover_the_case(trial):
    gaps = {
        moment: " ".join(tracing.judge(trial.evidence, trial.suspect, head=head).not_checked)
        for moment, head in trial.heads.items()
        if moment != "enrolled"
    }
    assert "this case among them" in gaps["released"]
    assert "after that head" not in gaps["closed"]
    assert "Investigations left out" in gaps["closed"]


def test_the_judge_says_when_the_head_does_not_cover_the_accuseds_enrolment(tmp_path):
    """A row follows from a name, so a name that is chosen after the leak can be made to fit it."""
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll("early")
    release, first = registry.release(small_model(), name="v1"), registry.head()
    registry.enroll("late")
    second = registry.head()
    suspect = attacks.average([release.issue("early"), release.issue("late")])
    registry.evidence(registry.trace(suspect).case, tmp_path / "evidence")
    before, after = (
        " ".join(tracing.judge(tmp_path / "evidence", suspect, head=head).not_checked)
        for head in (first, second)
    )
    assert "enrolment of 'late' predates" in before
    assert "enrolment" not in after


def test_the_judge_loads_no_torch_and_no_registry(trial, tmp_path):
    tracing.write_model(trial.suspect, None, tmp_path / "suspect.safetensors")
    script = (
        "import sys, tracing;"
        "tracing.judge(sys.argv[1], tracing.open_model(sys.argv[2]), head=sys.argv[3]);"
        "assert not {'torch', 'sqlite3', 'tracing.registry'} & set(sys.modules)"
    )
    arguments = [trial.evidence, tmp_path / "suspect.safetensors", trial.heads["closed"]]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)


def test_evidence_is_private_and_hides_the_registrys_key_and_other_findings(trial):
    assert trial.evidence.stat().st_mode & 0o077 == 0
    forgery = Forgery(trial)
    assert trial.master_key not in (forgery.dossier.salt, *forgery.keys.values())
    assert "carol" not in json.dumps([r for r in forgery.log if r["type"] == "charged"])


def test_an_unchanged_forgery_passes_so_each_rejection_below_is_for_its_change(trial, tmp_path):
    path = Forgery(trial).save(tmp_path / "same")
    assert tracing.judge(path, trial.suspect, head=trial.heads["closed"]).case == trial.finding.case


def swap_row(forgery):
    forgery.keys["v1"] = bytes(32)


def swap_name(forgery):
    forgery.accused["name"] = "carol"


def name_someone_without_a_copy(forgery):
    forgery.accused["name"] = "dave"


def swap_names_in_the_roster(forgery):
    forgery.first("enrolled")["recipients"].reverse()


def swap_base(forgery):
    next(iter(forgery.models.values()))["layers.1.weight"][0, 0] += 1


def swap_suspect(forgery):
    forgery.charge["suspect"] = "00" * 32


def edit_bound(forgery):
    forgery.accused["bound"] = f"{Decimal(forgery.accused['bound']) / 10**20:e}"


def zero_bound(forgery):
    forgery.accused["bound"] = "0"


def flip_tail(forgery):
    forgery.accused["tail"] = "negative"


def shorten_capacity(forgery):
    forgery.reading["capacity"] = forgery.first("released")["capacity"] = 3


def shorten_roster(forgery):
    forgery.log.remove([record for record in forgery.log if record["type"] == "issued"][-1])


def claim_a_smaller_capacity(forgery):
    forgery.reading["capacity"] = 3


def choose_decoder_later(forgery):
    forgery.accused["decoder"] = "symmetric"


def commit_to_decoder_later(forgery):
    choose_decoder_later(forgery)
    forgery.first("released")["carriers"][0]["scheme"]["decoders"] = [["symmetric", 1]]


def release_again(forgery):
    forgery.log.insert(3, forgery.first("released"))


def enlarge_share(forgery):
    forgery.reading["share"] = "1000"


def overspend(forgery):
    forgery.first("charged")["budget"] = "1e-3"


def drop_charge(forgery):
    forgery.log.remove(forgery.charge)


def open_before_the_case(forgery):
    forgery.log.insert(-2, forgery.log.pop())


def change_verdict(forgery):
    forgery.finding["verdict"] = "certified-tamper"


def forge_receipt(forgery):
    receipt = forgery.first("receipted")
    forger = zkcred.SecretKey.generate()
    forgery.proofs = [
        tracing.Receipt.sign(forger, bytes.fromhex(receipt["digest"]), receipt["head"]).proof
    ]
    receipt["proof"] = records.proof_hash(forgery.proofs[0])


@pytest.mark.parametrize(
    ("forge", "fault"),
    [
        (swap_row, "rows, are not the ones"),
        (swap_name, "does not score high enough"),
        (name_someone_without_a_copy, "issued no copy"),
        (swap_names_in_the_roster, "never had this head"),
        (swap_base, "base"),
        (swap_suspect, "not the model"),
        (edit_bound, "claims a bound"),
        (zero_bound, "claims a bound"),
        (flip_tail, "does not score high enough"),
        (shorten_capacity, "never had this head"),
        (shorten_roster, "other recipients"),
        (claim_a_smaller_capacity, "other recipients"),
        (choose_decoder_later, "no 'symmetric' decoder"),
        (commit_to_decoder_later, "never had this head"),
        (release_again, "exactly once"),
        (enlarge_share, "shared out"),
        (overspend, "overspent"),
        (drop_charge, "ledger does not hold"),
        (open_before_the_case, "leads only"),
        (change_verdict, "does not follow"),
        (forge_receipt, "does not verify"),
    ],
)
def test_a_forgery_fails_even_at_the_earliest_head(trial, tmp_path, forge, fault):
    forgery = Forgery(trial)
    forge(forgery)
    with pytest.raises(zkcred.InvalidEvidence, match=fault):
        tracing.judge(
            forgery.save(tmp_path / "forged"), trial.suspect, head=trial.heads["released"]
        )


def test_any_edit_of_the_finding_breaks_its_commitment(trial, tmp_path):
    forgery = Forgery(trial)
    forgery.accused["score"] += 1
    path = forgery.save(tmp_path / "forged", reseal=False)
    with pytest.raises(zkcred.InvalidEvidence, match="charged for"):
        tracing.judge(path, trial.suspect, head=trial.heads["closed"])


def test_another_suspect_and_a_head_before_the_release_are_rejected(trial):
    with pytest.raises(zkcred.InvalidEvidence, match="not the model"):
        tracing.judge(trial.evidence, trial.innocent_copy, head=trial.heads["closed"])
    with pytest.raises(zkcred.InvalidEvidence, match="does not cover the release"):
        tracing.judge(trial.evidence, trial.suspect, head=trial.heads["enrolled"])
    with pytest.raises(zkcred.MalformedInput, match="give that model"):
        tracing.judge(trial.evidence, head=trial.heads["closed"])


def test_a_case_that_certifies_nobody_closes_nothing(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.release(small_model(), name="v1")
    with pytest.raises(zkcred.MalformedInput, match="certifies nobody"):
        registry.evidence(registry.trace(small_model()).case, tmp_path / "evidence")
    assert not registry.status().releases[0].closed
