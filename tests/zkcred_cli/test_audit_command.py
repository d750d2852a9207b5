import json
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from tests.registries import seeded_registry, small_model, snapshot
from tests.seeds import shifted_key
from tracing.formats import write_model
from zkcred_cli.main import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(small_model(), None, Path("model.safetensors"))
    seeded_registry(Path("reg")).release(small_model(), name="v1", colluders=3)
    Path("old.svg").write_text("mine")
    with mock.patch("secrets.token_bytes", return_value=shifted_key(bytes(32))):
        yield


def audit(*arguments):
    return CliRunner().invoke(main, ["audit", *arguments])


def test_a_model_file_gives_a_table_and_a_plot():
    result = audit("model.safetensors", "--colluders", "2", "--plot", "new.svg")
    lines = {line.split("  ")[0]: line for line in result.stdout.splitlines()}
    assert "1 of 1" in lines["int4"]
    assert "2 of 2" in lines["average of 2"]
    assert "Innocents named: 0" in result.stdout
    assert "average of 2" in Path("new.svg").read_text()


def test_a_release_is_audited_on_its_own_terms_and_left_unchanged():
    before = snapshot(Path())
    result = json.loads(audit("reg", "v1", "--json").stdout)
    outcomes = {outcome["attack"]: outcome for outcome in result["outcomes"]}
    assert outcomes["average of 3"]["named"] == 3
    assert (result["carriers"], result["capacity"]) == (["spread"], 1000)
    assert snapshot(Path()) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reg"], "name the release"),
        (["reg", "v2"], "no release 'v2'"),
        (["reg", "v1", "--colluders", "4"], "audit the MODEL"),
        (["reg", "v1", "--plot", "reg/plot.svg"], "inside the registry"),
        (["missing.safetensors"], "missing.safetensors"),
        (["model.safetensors", "v1"], "not a registry"),
        (["model.safetensors", "--exclude", "backbone.*"], "matches"),
        (["model.safetensors", "--colluders", "40"], "release it with --colluders"),
        (["model.safetensors", "--plot", "old.svg"], "already exists"),
        (["model.safetensors", "--plot", "plot.png"], ".svg"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(arguments, cause):
    before = snapshot(Path())
    result = audit(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr
    assert snapshot(Path()) == before
