import json
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import zkcred
from tests.registries import seeded_registry, small_model, snapshot
from tests.tracing.formats.exports import write_gguf
from tests.tracing.formats.samples import put
from tracing.records.evidence import open_evidence
from zkcred_cli.main import main


def run(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), "zkcred", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def office(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seeded_registry("reg")
    save_file(small_model(), "model.safetensors")
    run("keygen alice")
    run("enroll reg alice.pub --name bob --name ../carol")
    run("release reg model.safetensors --name v1")
    run("issue reg v1 --to alice -o leak.safetensors")


def test_the_whole_story_from_receipt_to_judge():
    head = run("head reg").stdout.strip()
    run(f"receipt sign --key alice.key --model leak.safetensors --head {head} -o alice.receipt")
    assert "alice" in run("receipt file reg alice.receipt").stdout
    finding = json.loads(run("trace reg leak.safetensors --json --report case.html").stdout)
    assert {key: finding[key] for key in ("release", "verdict", "budget", "leads")} == {
        "release": "v1",
        "verdict": "certified-attribute",
        "budget": "1e-6",
        "leads": [],
    }
    assert [(each["name"], each["tail"]) for each in finding["accused"]] == [("alice", "positive")]
    assert finding["case"] in Path("case.html").read_text(encoding="utf-8")
    run(f"evidence reg {finding['case']} -o case.evidence")
    assert "Leads only for: alice." in run("status reg --verify").stdout
    judge = f"judge case.evidence --head {head} --suspect"
    assert "delivery proved" in run(f"{judge} leak.safetensors").stdout
    assert json.loads(run(f"{judge} leak.safetensors --json").stdout)["case"] == finding["case"]
    assert "not the model" in run(f"{judge} model.safetensors", 1).stderr


def test_the_judge_opens_the_evidence_once():
    case = json.loads(run("trace reg leak.safetensors --json").stdout)["case"]
    run(f"evidence reg {case} -o case.evidence")
    head = run("head reg").stdout.strip()
    with mock.patch("tracing.judgement.replay.open_evidence", wraps=open_evidence) as opening:
        run(f"judge case.evidence --head {head} --suspect leak.safetensors")
    assert opening.call_count == 1


def test_the_report_and_the_json_identify_the_suspect_and_each_named_copy():
    head, digest = (
        run("head reg").stdout.strip(),
        zkcred.digest(load_file("leak.safetensors")).hex(),
    )
    size = Path("leak.safetensors").stat().st_size
    [first] = json.loads(run("trace reg leak.safetensors --json").stdout)["accused"][0]["copies"]
    assert (first["digest"], first["receipt"]) == (digest, None)
    run(f"receipt sign --key alice.key --model leak.safetensors --head {head} -o alice.receipt")
    run("receipt file reg alice.receipt")
    Path("leak.safetensors").rename("<b>found")
    finding = json.loads(run("trace reg '<b>found' --json --report case.html").stdout)
    assert finding["suspect"] == {"name": "<b>found", "size": size, "digest": digest}
    [copy], page = finding["accused"][0]["copies"], Path("case.html").read_text(encoding="utf-8")
    dates = f"Issued on {first['date'][:10]}", f"Receipt filed on {copy['receipt'][:10]}"
    for words in ("&lt;b&gt;found", f"{size:,} bytes", *dates):
        assert words in page
    assert page.count(digest) == 2


def test_a_restored_registry_certifies_again_once_it_is_reconciled():
    run("backup reg -o backup.zip")
    run("issue reg v1 --to bob -o bob.safetensors")
    assert "leads only for 'alice'" in run("release reg leak.safetensors --name v2", 2).stderr
    head = run("head reg").stdout.strip()
    assert "reconcile" in run(f"restore backup.zip new --head {head}").stdout
    assert "Rolled back" in run("status new").stdout
    assert "point to bob" in run("trace new bob.safetensors").stdout
    run("reconcile new --keep v1")
    run("issue new v1 --to bob -o again.safetensors")
    traced = run("trace new bob.safetensors").stdout
    assert "certified-attribute" in traced
    assert "The budget has 9.98e-4 left." in traced
    assert "was refused" in run("trace new leak.safetensors").stdout


def test_a_key_is_changed_and_a_row_or_a_release_is_given_up():
    run("keygen bob")
    assert "fingerprint" in run("rekey reg bob bob.pub").stdout
    run("demote reg v1 --recipient alice")
    assert "uncertified-lead" in run("trace reg leak.safetensors").stdout
    assert "for good" in run("close reg v1").stderr
    assert "closed" in run("issue reg v1 --to bob -o bob.safetensors", 2).stderr


def test_issuing_to_all_skips_the_revoked_and_stays_in_the_folder():
    run("revoke reg bob")
    run("issue reg v1 --all -o copies")
    files = sorted(Path("copies").iterdir())
    owners = [json.loads(run(f"trace reg '{file}' --json").stdout)["accused"] for file in files]
    assert sorted(entry["name"] for [entry] in owners) == ["../carol", "alice"]
    assert Path("copies/alice.safetensors").read_bytes() == Path("leak.safetensors").read_bytes()


def test_a_name_outside_the_encoding_of_a_pipe_is_escaped_in_text_and_kept_in_json():
    run("enroll reg --name 민준")
    run("issue reg v1 --to 민준 -o found.safetensors")
    windows, trace = CliRunner(charset="cp1252"), ["trace", "reg", "found.safetensors"]
    assert r"\ubbfc\uc900" in windows.invoke(main, trace).stdout
    finding = json.loads(windows.invoke(main, [*trace, "--json"]).stdout_bytes)
    assert finding["accused"][0]["name"] == "민준"


def test_a_copy_keeps_its_format_and_a_leak_may_change_it():
    np.savez("other.npz", **small_model(1, width=160))
    run("release reg other.npz --name v2 --colluders 3 --zk-trace")
    run("issue reg v2 --to bob -o bob.npz")
    with np.load("bob.npz") as copy:
        save_file({key: copy[key].astype(np.float16) for key in copy}, "found.safetensors")
    assert "derives from the copy issued to bob" in run("trace reg found.safetensors").stdout


def test_a_negative_result_exits_with_zero_and_shows_its_coverage():
    rng = np.random.default_rng(0)
    model = load_file("model.safetensors")
    np.savez("tuned.npz", **{k: v + rng.normal(0, 0.01, v.shape) for k, v in model.items()})
    output = run("trace reg tuned.npz").stdout
    for words in ("no-certified-evidence", "threshold 6.", "fit to the base 9", "165,888 of"):
        assert words in output


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("init reg", "already exists"),
        ("init new --total-budget 2", "probability"),
        ("enroll reg", "nobody"),
        ("enroll reg --name dave --name Alice", "already enrolled"),
        ("enroll reg --name dave erin", "--name before each"),
        ("enroll reg alice.key", "secret"),
        ("enroll reg --roster missing.csv", "missing.csv"),
        ("enroll nowhere --name dave", "not a registry"),
        ("revoke reg dave", "not enrolled"),
        ("release reg cut.safetensors --name v2", "cut.safetensors"),
        ("release reg empty.safetensors --name v2", "empty"),
        ("release reg alice.pub --name v2", "alice.pub"),
        ("release reg missing.npz --name v2", "missing.npz"),
        ("release reg tiny.npz --name v2", "so small a model"),
        ("release reg model.safetensors --name v2", "already released"),
        ("release reg tiny.npz --name V1", "exists"),
        ("release reg tiny.npz --name v2 --trained-on v0", "no release 'v0'"),
        ("release reg tiny.npz --name v2 --colluders 0", "colluders"),
        ("release reg tiny.npz --name v2 --capacity 2", "3 are enrolled"),
        ("issue reg v1 -o out", "--to NAME, --all or --request"),
        ("issue reg v2 --to bob -o out", "no release 'v2'"),
        ("issue reg v1 --to dave -o out", "not enrolled"),
        ("issue reg v1 --to bob -o leak.safetensors", "already exists"),
        ("issue reg v1 --to bob -o missing/out", "does not exist"),
        ("issue reg v1 --to bob -o bob.pt", "name it bob.safetensors"),
        ("issue reg v1 --all -o taken", "already exists"),
        ("issue reg v1 --all -o reg/copies", "inside the registry"),
        ("trace reg", "SUSPECT"),
        ("trace reg cut.safetensors", "cut.safetensors"),
        ("trace reg empty.safetensors", "empty"),
        ("trace reg alice.pub", "alice.pub"),
        ("trace reg tiny.npz", "no carrier"),
        ("trace reg leak.safetensors --budget 0.1", "1e-3 of 1e-3 left"),
        ("trace reg leak.safetensors --report alice.pub", "already exists"),
        ("trace reg --probes alice.pub --answers alice.pub", "zkcred probes"),
        ("trace reg --probes empty.safetensors --answers alice.pub", "zkcred probes"),
        ("probes reg v1 --count 8 -o probes.npy", "no carrier"),
        ("evidence reg 0123 -o out", "no case"),
        (f"judge leak.safetensors --suspect leak.safetensors --head {'0' * 64}", "not evidence"),
        (f"judge alice.pub --suspect leak.safetensors --head {'0' * 64}", "evidence"),
        ("judge leak.safetensors --head abc", "64 hex digits"),
        ("receipt file reg alice.pub", "not a whole receipt"),
        ("rekey reg dave alice.pub", "not enrolled"),
        ("rekey reg bob alice.pub", "key of 'alice'"),
        ("demote reg v2", "no release 'v2'"),
        ("close reg v1 --recipient dave", "not enrolled"),
        ("backup reg -o reg/backup", "inside the registry"),
        (f"restore alice.pub new --head {'0' * 64}", "alice.pub is damaged, or is not"),
        (f"restore missing new --head {'0' * 64}", "missing"),
        ("reconcile reg", "no rollback"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(tmp_path, command, cause):
    Path("cut.safetensors").write_bytes(Path("model.safetensors").read_bytes()[:-100])
    Path("empty.safetensors").touch()
    Path("taken").mkdir()
    Path("taken/bob.safetensors").touch()
    np.savez("tiny.npz", weight=np.random.default_rng(0).normal(size=(8, 8)))
    before = snapshot(tmp_path)
    result = run(command, 2)
    [line] = result.stderr.splitlines()
    assert cause in line
    assert not result.stdout
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "unloaded"),
    [("status reg", "numba"), ("--help", "torch"), ("trace reg leak.safetensors", "torch")],
)
def test_a_command_loads_only_what_it_needs(command, unloaded):
    script = (
        "import sys; from zkcred_cli.main import main; main(sys.argv[1:], standalone_mode=False);"
        f"assert {unloaded!r} not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, *command.split()], check=True)


def test_a_gguf_is_delivered_signed_for_and_shown_to_the_judge():
    write_gguf("alice.gguf", load_file("leak.safetensors"), "Q4_0")
    assert "traces to alice" in run("deliver reg v1 alice.gguf --to alice").output
    run("deliver reg v1 alice.gguf --to bob", 2)
    head = run("head reg").stdout.strip()
    run(f"receipt sign --key alice.key --model alice.gguf --head {head} -o alice.receipt")
    run("receipt file reg alice.receipt")
    finding = json.loads(run("trace reg alice.gguf --json").stdout)
    assert finding["accused"][0]["copies"][-1]["converted"] == "alice.gguf"
    run(f"evidence reg {finding['case']} -o case.evidence")
    ruling = run(f"judge case.evidence --head {head} --suspect alice.gguf").stdout
    assert f"'alice.gguf', digest {finding['suspect']['digest']}: signed for" in ruling


def test_release_says_what_copies_carry_and_why_not_the_rest():
    put(Path("folder"), {"LICENSE-MODEL": "terms", ".env": "A=1"})
    save_file(small_model(1), "folder/model.safetensors")
    said = run("release reg folder --name v2").stdout
    assert "Copies will carry 'LICENSE-MODEL', 'model.safetensors'." in said
    assert "Copies will not carry hidden files: '.env'." in said
