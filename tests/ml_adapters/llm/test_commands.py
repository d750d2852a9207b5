"""An API is traced, reported and judged through the command line."""

import json
import sys

import pytest
import torch
from click.testing import CliRunner

import ml_adapters
import tracing
from ml_adapters import llm, pytorch
from tests.ml_adapters.llm.stand_in import serving
from zkcred.errors import MalformedInput
from zkcred_cli.main import main


def run(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_judge_runs_the_pass_again_from_the_evidence_alone(operator, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfTell me about tea\r\n\r\n Few people\r\n")
    with serving(operator.server()) as url:
        asking = ["--release", "v1", "--endpoint", url, "--prompts", "prompts.txt"]
        traced = run("trace", "reg", *asking, "--max-tokens", 300, "--json", "--report", "a.html")
    finding, (transcript,) = json.loads(traced.stdout), tmp_path.glob("transcript-*.jsonl")
    assert [each["name"] for each in finding["accused"]] == ["bob"]
    assert "of enough" in traced.stderr
    assert transcript.name in (tmp_path / "a.html").read_text()
    assert f"case {finding['case']}" in run("trace", "reg", "--transcript", transcript).stdout
    run("status", "reg", "--verify")

    run("evidence", "reg", finding["case"], "-o", "evidence")
    head = operator.registry.head()
    ruling = json.loads(run("judge", "evidence", "--head", head, "--json").stdout)
    assert [(e["name"], e["basis"]) for e in ruling["accused"]] == [("bob", "copy-or-answers")]
    assert any("not asked again" in gap for gap in ruling["not_checked"])
    assert any("choice among true answers" in gap for gap in ruling["not_checked"])
    run("judge", "evidence", "--head", head, "--suspect", transcript)
    transcript.write_bytes(b"".join(transcript.read_bytes().splitlines(keepends=True)[:-1]))
    refused = run("judge", "evidence", "--head", head, "--suspect", transcript, status=1)
    assert "not the one that the case investigated" in refused.stderr
    with pytest.raises(MalformedInput, match="must be run again"):
        tracing.judge("evidence", head=head)


def test_a_judge_of_a_modules_outputs_is_told_what_to_call(embedder):
    tokens = torch.arange(64).view(4, 16)
    outputs = embedder.server().model(tokens)[0]
    finding = pytorch.trace_outputs(
        embedder.registry, embedder.model, tokens, outputs, release="v1"
    )
    embedder.registry.evidence(finding.case, "evidence")
    refused = run("judge", "evidence", "--head", embedder.registry.head(), status=2)
    assert "judge_outputs" in refused.stderr


def test_a_missing_extra_is_named(operator, monkeypatch):
    monkeypatch.delattr(ml_adapters, "llm")
    monkeypatch.delitem(sys.modules, "ml_adapters.llm")
    monkeypatch.setitem(sys.modules, "openai", None)
    assert '".[llm]"' in run("trace", "reg", "--transcript", "file", status=2).stderr


@pytest.mark.parametrize(
    ("content", "message"), [("thé".encode("utf-16"), "save it as UTF-8"), (b"\n", "no prompt")]
)
def test_a_file_of_prompts_that_cannot_be_used_is_refused(operator, tmp_path, content, message):
    (tmp_path / "prompts.txt").write_bytes(content)
    asking = ["--release", "v1", "--endpoint", "http://127.0.0.1:1/v1", "--prompts", "prompts.txt"]
    assert message in run("trace", "reg", *asking, status=2).stderr


def test_a_failure_says_how_to_go_on(operator):
    with serving(operator.server(fail_after=3)) as url:
        result = run("trace", "reg", "--release", "v1", "--endpoint", url, status=2)
    assert "add --transcript transcript-" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--endpoint http://127.0.0.1:1/v1", "needs --release"),
        ("model --release v1", "--release is for --endpoint"),
        ("--transcript file --top 5", "--top is for --endpoint"),
        ("model --transcript file", "traced alone"),
    ],
)
def test_options_that_do_not_go_together_are_refused(words, message):
    assert message in run("trace", "reg", *words.split(), status=2).stderr


def test_an_audit_estimates_tokens_that_suffice(operator):
    left = operator.registry.budget_left()
    forecast = json.loads(run("audit", "reg", "v1", "--tokens", "--json").stdout)
    assert operator.registry.budget_left() == left
    assert forecast["logprobs"] < forecast["greedy"] <= forecast["sampled"]
    finding = operator.trace(operator.server(), top=5, max_tokens=2 * forecast["logprobs"])
    assert [each.name for each in finding.accused] == ["bob"]
    weaker = json.loads(run("audit", "model", "--tokens", "--strength", 0.5, "--json").stdout)
    assert weaker["divergence"] < forecast["divergence"] / 2


def test_an_audit_of_an_encoder_counts_embeddings(embedder):
    release = embedder.registry.get_release("v1")
    assert 0 < llm.forecast_tokens(release, release.layout).embeddings < 100
    assert "embeddings" in run("audit", "reg", "v1", "--tokens").stdout
