"""The judge confirms true evidence, and rejects each forgery, however carefully it is re-hashed."""

import base64
import json
import re
import shutil
import subprocess
import sys
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

import tracing
import zkcred
from tests.registries import names, seeded_registry, small_model
from tracing import attacks, records
from tracing.certificates import certifier as certificate
from tracing.derivation import derive
from tracing.formats import DEFAULT_LIMITS
from tracing.records.evidence import open_evidence, write_evidence


@dataclass
class Trial:
    evidence: Path
    suspect: dict
    innocent_copy: dict
    heads: dict
    finding: tracing.Finding
    secrets: list[bytes]
    innocent_row: object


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
    registry.revoke("dave")
    suspect = dict(attacks.quantised(attacks.average([copies["alice"], copies["bob"]]), 8))
    finding = registry.trace(suspect)
    registry.evidence(finding.case, folder / "evidence")
    heads["closed"] = registry.head()
    master_key = (registry.path / "secret.key").read_bytes()
    release_key = derive(master_key, "release", "v1", release.terms.base)
    secrets = [master_key, release_key, derive(release_key, "code", "spread")]
    row = release.disclose_row(registry.recipient("carol").slot)
    shutil.rmtree(registry.path)
    return Trial(folder / "evidence", suspect, copies["carol"], heads, finding, secrets, row)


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
        self.finding, self.parts = json.loads(self.dossier.finding), deepcopy(self.dossier.parts)
        self.proofs, self.charge = list(self.dossier.proofs), self.every("charged")[-1]
        self.rows, self.carriers = self.parts["v1"].rows, self.parts["v1"].carriers
        self.innocent_row = trial.innocent_row
        self.accused, self.reading = self.finding["accused"][0], self.finding["readings"][0]

    def first(self, kind):
        return self.every(kind)[0]

    def every(self, kind):
        return [record for record in self.log if record["type"] == kind]

    def save(self, path, *, reseal=True):
        finding = msgspec.json.encode(self.finding)
        if reseal:
            self.charge["finding"] = records.commit(self.dossier.salt, finding)
        log = [msgspec.json.encode(record).decode() for record in self.log]
        changes = {
            "log": log,
            "finding": finding.decode(),
            "parts": self.parts,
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


def test_the_judge_says_when_the_head_does_not_cover_the_accuseds_row(trial):
    """A row that is committed to after the leak can be made to fit it."""
    before, after = (
        " ".join(tracing.judge(trial.evidence, trial.suspect, head=trial.heads[moment]).not_checked)
        for moment in ("released", "closed")
    )
    assert "issue of the copy to 'alice' predates" in before
    assert "predates" not in after
    assert "latest head" in after


def test_the_judge_says_when_the_head_does_not_cover_another_opened_row(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(["alice", "bob"])
    release = registry.release(small_model(), name="v1")
    alice, head = release.issue("alice"), registry.head()
    suspect = dict(attacks.average([alice, release.issue("bob")]))
    registry.evidence(registry.trace(suspect).case, tmp_path / "evidence")
    gaps = " ".join(tracing.judge(tmp_path / "evidence", suspect, head=head).not_checked)
    assert "could have chosen one so that 'alice' is named" in gaps


def test_the_judge_loads_no_torch_and_no_registry(trial, tmp_path):
    tracing.write_model(trial.suspect, None, tmp_path / "suspect.safetensors")
    script = (
        "import sys, tracing;"
        "tracing.judge(sys.argv[1], tracing.open_model(sys.argv[2]), head=sys.argv[3]);"
        "assert not {'torch', 'sqlite3', 'tracing.registry'} & set(sys.modules)"
    )
    arguments = [trial.evidence, tmp_path / "suspect.safetensors", trial.heads["closed"]]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)


def test_evidence_is_private_and_holds_no_other_name_row_or_key(trial):
    assert trial.evidence.stat().st_mode & 0o077 == 0
    forgery = Forgery(trial)
    dossier = msgspec.json.encode(forgery.dossier)
    assert not re.search(rb"\b(carol|dave)\b", dossier)
    assert len(forgery.rows) == 2
    for secret in (*trial.secrets, trial.innocent_row.salt, *trial.innocent_row.bits):
        assert base64.b64encode(secret) not in dossier
        assert secret.hex().encode() not in dossier


def test_a_lead_beside_the_accused_stays_out_of_the_evidence(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(["alice", "in doubt"])
    release = registry.release(small_model(), name="v1")
    suspect = attacks.average([release.issue("alice"), release.issue("in doubt")])
    registry.demote("v1", "in doubt")
    finding = registry.trace(suspect)
    assert names(finding.leads) == names(registry.finding(finding.case).leads) == ["in doubt"]
    registry.evidence(finding.case, tmp_path / "evidence")
    assert b"in doubt" not in (tmp_path / "evidence").read_bytes()
    assert names(tracing.judge(tmp_path / "evidence", suspect, head=registry.head()).accused) == [
        "alice"
    ]


@pytest.mark.parametrize("attack", [attacks.minority, attacks.median, attacks.random_mix])
def test_a_coalition_that_needs_the_hard_decoder_is_confirmed_from_its_own_rows(tmp_path, attack):
    registry, people = seeded_registry(tmp_path / "registry"), [f"p{n}" for n in range(20)]
    registry.enroll_many(people)
    release = registry.release(small_model(), name="v1")
    suspect = dict(attack([release.issue(name) for name in people][:7]))
    finding = registry.trace(suspect)
    registry.evidence(finding.case, tmp_path / "evidence")
    ruling = tracing.judge(tmp_path / "evidence", suspect, head=registry.head())
    assert names(ruling.accused) == names(finding.accused)
    assert (
        {*names(ruling.accused)} <= {*registry.status().releases[0].leads_only_for} <= {*people[:7]}
    )


def test_an_unchanged_forgery_passes_so_each_rejection_below_is_for_its_change(trial, tmp_path):
    path = Forgery(trial).save(tmp_path / "same")
    assert tracing.judge(path, trial.suspect, head=trial.heads["closed"]).case == trial.finding.case


def swap_row(forgery):
    forgery.rows[0].bits[0] = forgery.rows[1].bits[0]


def swap_carrier_key(forgery):
    forgery.carriers["spread"] = replace(forgery.carriers["spread"], key=bytes(32))


def swap_biases(forgery):
    opened = forgery.carriers["spread"]
    forgery.carriers["spread"] = replace(opened, biases=opened.biases[2:] + opened.biases[:2])


def open_one_row_under_two_ids(forgery):
    forgery.rows.append(replace(forgery.rows[0], salt=bytes(32)))
    hidden = next(record for record in forgery.every("hidden") if record["kind"] == "issued")
    hidden["row"] = forgery.rows[-1].commitment()


def give_one_row_to_two_people(forgery):
    hidden = next(record for record in forgery.every("hidden") if record["kind"] == "issued")
    hidden["row"] = forgery.rows[0].commitment()


def name_an_innocent_with_its_true_row(forgery):
    forgery.rows.append(forgery.innocent_row)
    hidden = next(record for record in forgery.every("hidden") if record["kind"] == "issued")
    issued = {**forgery.first("issued"), "name": "carol", "row": hidden["row"]}
    forgery.log[forgery.log.index(hidden)] = issued
    forgery.accused["name"] = "carol"


def swap_name(forgery):
    forgery.accused["name"] = "carol"


def name_someone_without_a_copy(forgery):
    forgery.accused["name"] = "dave"


def swap_names_in_the_roster(forgery):
    first, second = forgery.every("issued")
    first["name"], second["name"] = second["name"], first["name"]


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
    forgery.log.remove(next(each for each in forgery.every("hidden") if each["kind"] == "issued"))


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


def drop_reader(forgery):
    forgery.reading["readers"] = ["sum"]


def overspend(forgery):
    forgery.first("charged")["budget"] = "1e-3"


def drop_charge(forgery):
    forgery.log.remove(forgery.charge)


def open_before_the_case(forgery):
    forgery.log.insert(forgery.log.index(forgery.charge), forgery.log.pop())


def change_verdict(forgery):
    forgery.finding["verdict"] = "certified-tamper"


def forge_receipt(forgery):
    receipt = forgery.first("receipted")
    forger = zkcred.SecretKey.generate()
    forgery.proofs = [
        tracing.Receipt.sign(forger, bytes.fromhex(receipt["digest"]), receipt["head"]).proof
    ]
    receipt["proof"] = records.proof_hash(forgery.proofs[0])
    forgery.forger = forger


def sign_with_a_strangers_key(forgery):
    forge_receipt(forgery)
    forgery.first("receipted")["public_key"] = str(forgery.forger.public_key)


@pytest.mark.parametrize(
    ("forge", "fault"),
    [
        (swap_row, "rows of 'v1' are not the ones"),
        (swap_carrier_key, "key and biases are not the ones"),
        (swap_biases, "key and biases are not the ones"),
        (open_one_row_under_two_ids, "opened twice"),
        (give_one_row_to_two_people, "rows of 'v1' are not the ones"),
        (name_an_innocent_with_its_true_row, "does not score high enough"),
        (swap_name, "no copy issued to 'carol'"),
        (name_someone_without_a_copy, "no copy issued to 'dave'"),
        (swap_names_in_the_roster, "never its own"),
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
        (lambda forgery: forgery.finding["readings"].append(forgery.reading), "repeats a reading"),
        (enlarge_share, "shared out"),
        (drop_reader, "among the carrier's readers"),
        (overspend, "overspent"),
        (drop_charge, "log does not hold"),
        (open_before_the_case, "leads only"),
        (change_verdict, "does not follow"),
        (forge_receipt, "does not verify"),
        (sign_with_a_strangers_key, "never its own"),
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
