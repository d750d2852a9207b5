"""The refusals of the commands for seals. docs/sealed.md runs the whole story."""

import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracing
from tests.registries import seeded_registry, small_model
from tests.zkcred.seals.parties import REGISTRY, evidence, honest, pending
from tests.zkcred.subjects import secret_key
from zkcred_cli.main import main


def run(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), "zkcred", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(autouse=True)
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    secret_key().save("alice.key")
    secret_key().public_key.save("alice.pub")
    secret_key(1).public_key.save("bob.pub")


def test_a_recipient_is_warned_and_kept_from_signing_for_its_opened_copy():
    registry = seeded_registry("reg")
    registry.enroll("alice", secret_key().public_key)
    tracing.write_model(small_model(), None, "base.npz")
    registry.release(tracing.open_model("base.npz"), name="v1")
    request = honest(0, registry.id, "v1", 0)
    Path("request").write_bytes(bytes(request))
    assert "for alice" in run("issue reg v1 --request request -o package")
    unseal = "unseal package --key alice.key --request request -o"
    assert "no record of this request" in run(f"{unseal} copy.npz", 1)
    pending("alice.requests", request)
    assert "another digest" in run(f"{unseal} copy.npz --digest {bytes(32).hex()}", 1)
    assert "name it copy.npz" in run(f"{unseal} copy.pt", 2)
    assert "Keep both from the operator" in run(f"{unseal} copy.npz")
    assert "already exists" in run(f"{unseal} copy.npz", 2)
    sign = f"receipt sign --key alice.key --head {registry.head()} -o receipt --model"
    assert "sign for its package" in run(f"{sign} copy.npz", 2)
    assert "sealed copy" in run("prove --key alice.key --model copy.npz -o proof", 2)
    run(f"{sign} package")
    assert "alice" in run("receipt file reg receipt")
    Path("package").write_bytes(Path("package").read_bytes()[:-1])
    assert "get the same one again" in run(f"{unseal} other.npz", 1)


def test_the_judge_needs_only_the_key_and_says_what_a_seal_does_not_show():
    Path("public").write_bytes(evidence())
    assert "not post-quantum" in run("judge public --recipient alice.pub")
    ruling = json.loads(run("judge public --recipient alice.pub --json"))
    assert ruling["recipient"] == secret_key().public_key.fingerprint
    assert "no secret of the key" in run("judge public --recipient bob.pub", 1)
    assert "'v1'" in run(f"judge public --recipient alice.pub --release v1 --registry {REGISTRY}")
    for dispute in ("--release v2", f"--registry {bytes(32).hex()}"):
        assert f"'v1' of {REGISTRY}" in run(f"judge public --recipient alice.pub {dispute}", 1)
    assert "64 hex digits" in run("judge public --recipient alice.pub --registry reg", 2)
    assert "is public evidence" in run(f"judge public --head {bytes(32).hex()}", 2)
    assert "not whole public evidence" in run("judge alice.pub --recipient alice.pub", 1)


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("judge public", "--recipient PUB"),
        ("judge public --recipient alice.pub --head 00", "no suspect, head or parent"),
        ("issue reg v1 --to alice --request request -o out", "either"),
        ("issue reg v1 --to alice --again -o out", "goes with --request"),
        ("request --key alice.key --registry reg --release v1 -o out", "64 hex digits"),
        ("request --key alice.key --registry 00 --release v1 -o alice.key --force", "is an input"),
        ("unseal package --key alice.key --request request -o alice.key --force", "is an input"),
        ("receipt sign --key alice.key --model m --head 00 -o alice.key --force", "is an input"),
    ],
)
def test_a_wrong_command_names_its_remedy(command, remedy):
    assert remedy in run(command, 2)
