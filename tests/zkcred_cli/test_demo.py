import random
import shlex
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from click.testing import CliRunner

from tests.registries import small_model, snapshot
from tests.seeds import shifted
from zkcred_cli.demo import story as demo
from zkcred_cli.main import main

CAUGHT = "Named: 3 of the 3 colluders, and 0 of the other stations."


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """The demo draws its own keys and colluders; here a seed does."""
    source = random.Random(shifted(0))
    monkeypatch.setattr("secrets.token_bytes", source.randbytes)
    monkeypatch.setattr("os.urandom", source.randbytes)
    monkeypatch.setattr("secrets.SystemRandom", lambda: source)


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def test_trained_stations_are_traced_and_the_printed_command_convinces_a_judge(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(demo, "ROUNDS", 1)
    monkeypatch.setattr(demo, "SNAPSHOTS", 3000)
    status, output = run("demo", "-o", tmp_path / "it's kept")
    assert status == 0
    for phrase in ("simulated signals", "All ten proofs verify", "certified-attribute", CAUGHT):
        assert phrase in output
    assert "station-" in (tmp_path / "it's kept" / "report.html").read_text()
    commands = output.partition("To be the judge: zkcred")[2]
    replay, _, public = commands.partition("To check the public proof: zkcred")
    for command, phrase in ((replay, "derives from"), (public, "was disclosed")):
        status, output = run(*shlex.split(command))
        assert status == 0
        assert phrase in output


def test_a_given_model_skips_training_and_leaves_nothing_behind(tmp_path, monkeypatch):
    np.savez(tmp_path / "mine.npz", **small_model())
    before = snapshot(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    status, output = run("demo", "--model", tmp_path / "mine.npz")
    assert status == 0
    assert "Training is skipped" in output
    assert CAUGHT in output
    assert snapshot(tmp_path) == before


def test_without_torch_it_names_the_install_command_and_tells_the_rest():
    code = "import sys; sys.modules['torch'] = None; from zkcred_cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, text=True)
    output = " ".join(done.stdout.split())
    assert done.returncode == 0, done.stderr
    for phrase in (
        "Training is skipped",
        'pip install ".[torch]"',
        "verifies",
        "Anyone can",
        CAUGHT,
        "A judge",
    ):
        assert phrase in output


def test_an_existing_folder_is_never_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    status, output = run("demo", "-o", tmp_path)
    assert status == 2
    assert "already exists" in output
    assert snapshot(tmp_path) == {tmp_path / "report.html": b"mine"}


def test_a_model_too_small_to_mark_is_refused_and_no_folder_appears(tmp_path):
    np.savez(tmp_path / "tiny.npz", weight=np.eye(4, dtype=np.float32))
    status, output = run("demo", "--model", tmp_path / "tiny.npz", "-o", tmp_path / "out")
    assert status == 2
    assert "Error:" in output
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.npz"]
