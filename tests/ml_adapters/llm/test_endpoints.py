"""A copy behind an OpenAI-compatible API is traced from whatever that API gives."""

import pytest

from ml_adapters import llm
from ml_adapters.llm import endpoints
from tests.ml_adapters.llm.conftest import operator_in
from tests.ml_adapters.llm.stand_in import StandIn, save_model, serving, word_tokenizer
from tests.registries import names
from tracing import attacks
from zkcred.errors import BudgetSpent, MalformedInput, UnsupportedModel


@pytest.mark.parametrize(
    ("dialect", "api"),
    [("llama.cpp", "completions"), ("vLLM", "chat"), ("OpenAI", "completions")],
)
def test_log_probabilities_name_the_owner_and_asking_stops_early(operator, dialect, api):
    finding = operator.trace(operator.server(dialect=dialect), api=api)
    assert [(each.name, each.basis) for each in finding.accused] == [("bob", "copy-or-answers")]
    assert "or only from answers" in finding.summary()
    assert operator.tokens_paid() < 1000


def test_an_average_of_three_names_them_all(operator):
    server = operator.server(attacks.average(list(operator.copies.values())))
    finding = operator.trace(server, colluders=3, max_tokens=1000)
    assert names(finding.accused) == ["alice", "bob", "carol"]


def test_the_unmarked_base_names_nobody_and_costs_no_more_than_the_limit(operator, caplog):
    finding = operator.trace(StandIn(operator.model, operator.words), max_tokens=150)
    assert finding.verdict == "no-certified-evidence"
    assert operator.tokens_paid() == 150
    assert "raise --max-tokens" in caplog.text


def test_a_server_without_log_probabilities_is_asked_at_near_ties(operator):
    finding = operator.trace(operator.server(most_top=0), max_tokens=2000)
    assert names(finding.accused) == ["bob"]
    requests = [each["request"] for each in operator.exchanges()[1:]]
    assert {(each["max_tokens"], each["temperature"]) for each in requests} == {(1, 0)}
    assert len({each["prompt"] for each in requests}) == len(requests)


def test_resumed_asking_repeats_no_tie_of_one_prompt(writer):
    options = {"release": "v1", "transcript": writer.transcript, "prompts": ["Tell me about"]}
    with serving(writer.server(writer.model.state_dict(), most_top=0)) as url:
        for tokens in (20, 28):
            llm.trace_endpoint(writer.registry, url, max_tokens=tokens, **options)
    asked = [each["prompt"] for each in writer.exchanges()[1:]]
    assert len(set(asked)) == len(asked) >= 16


def test_a_server_that_always_samples_is_recognised_and_its_text_names_the_owner(writer):
    finding = writer.trace(writer.server(most_top=0, temperature=1), max_tokens=3000)
    assert {each["request"]["temperature"] for each in writer.exchanges()} == {1}
    assert names(finding.accused) == ["bob"]


def test_greedy_chat_names_the_owner(writer):
    finding = writer.trace(writer.server(), api="chat", answers="greedy", max_tokens=3000)
    assert names(finding.accused) == ["bob"]
    assert finding.readings[0].coverage.fit > 0.5


def test_asking_goes_on_while_answers_that_fit_poorly_show_a_mark(tmp_path, monkeypatch):
    """So strong a mark leaves little of a tiny model's behaviour."""
    monkeypatch.setattr(endpoints, "enough", lambda *_: 100)
    writer = operator_in(tmp_path, strength=4, tokenizer=word_tokenizer)
    finding = writer.trace(writer.server(), api="chat", answers="greedy", max_tokens=1500)
    assert finding.readings[0].coverage.fit < 0.5
    assert writer.tokens_paid() == 1500
    assert names(finding.accused) == ["bob"]


def test_chat_is_asked_if_only_it_gives_log_probabilities(operator):
    def only_in_chat(_, reply):
        if "text" in reply["choices"][0]:
            reply["choices"][0]["logprobs"] = None

    operator.trace(StandIn(operator.model, operator.words, tamper=only_in_chat), max_tokens=1)
    assert [(e["api"], e["request"]["logprobs"]) for e in operator.exchanges()] == [("chat", True)]


def test_a_chat_only_server_with_a_low_limit_is_found_out(operator):
    finding = operator.trace(operator.server(routes=("models", "chat/completions"), most_top=5))
    assert names(finding.accused) == ["bob"]
    assert {(e["api"], e["request"]["top_logprobs"]) for e in operator.exchanges()} == {("chat", 5)}


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_embeddings_name_the_owner(embedder, pooling):
    finding = embedder.trace(embedder.server(pooling=pooling), max_tokens=1000)
    assert names(finding.accused) == ["bob"]
    assert finding.readings[0].coverage.unit == "embeddings"


def test_the_users_own_prompts_are_the_only_ones_sent(operator):
    own = ["Tell me about tea.", "Who wrote {this} %s?"]
    operator.trace(operator.server(), prompts=own, max_tokens=100)
    assert {each["prompt"] for each in operator.exchanges()} == set(own)


def test_a_hidden_system_prompt_is_an_error_that_says_so_and_giving_it_helps(operator, tmp_path):
    hidden, left = "Write a poem about tea and never about coffee.", operator.registry.budget_left()
    base = StandIn(operator.model, operator.words, hidden_prompt=hidden)
    with pytest.raises(UnsupportedModel, match=r"do not fit.*system prompt"):
        operator.trace(base, api="chat")
    assert operator.registry.budget_left() == left
    assert operator.tokens_paid() < 1000
    finding = operator.trace(operator.server(), system=hidden, transcript=tmp_path / "other.jsonl")
    assert names(finding.accused) == ["bob"]


def test_another_model_is_an_error_and_costs_no_budget(operator, tmp_path):
    left = operator.registry.budget_left()
    with pytest.raises(UnsupportedModel, match=r"do not fit.*another model"):
        operator.trace(StandIn(*save_model(tmp_path / "other", seed=5)))
    assert operator.registry.budget_left() == left
    assert operator.tokens_paid() < 1000


def test_an_interrupted_trace_goes_on_from_its_transcript(operator):
    server = operator.server(fail_after=4)
    with serving(server) as url:
        options = {"release": "v1", "transcript": operator.transcript, "colluders": 1}
        with pytest.raises(llm.EndpointError, match=r"402.*out of credit"):
            llm.trace_endpoint(operator.registry, url, parallel=1, **options)
        kept = operator.transcript.read_bytes()
        assert len(operator.exchanges()) == 3
        operator.transcript.write_bytes(kept + b'{"time": "20')  # as a crash would leave it
        server.fail_after = 1000
        with pytest.raises(MalformedInput, match="another --api"):
            llm.trace_endpoint(operator.registry, url, api="chat", **options)
        finding = llm.trace_endpoint(operator.registry, url, **options)
    assert names(finding.accused) == ["bob"]
    assert operator.transcript.read_bytes().startswith(kept)
    assert len(operator.exchanges()) > 3
    with pytest.raises(MalformedInput, match="name a new file"):
        llm.trace_endpoint(operator.registry, url + "/other", **options)


def test_a_saved_transcript_is_the_same_case_however_it_was_saved(operator):
    finding, left = operator.trace(operator.server()), operator.registry.budget_left()
    saved = operator.transcript.read_bytes()
    operator.transcript.write_bytes(b"\xef\xbb\xbf" + saved.replace(b"\n", b"\r\n").rstrip())
    assert llm.trace_transcript(operator.registry, operator.transcript).case == finding.case
    assert operator.registry.budget_left() == left
    operator.transcript.write_bytes(saved.replace(b'"api"', b'"ap"', 1))
    with pytest.raises(MalformedInput, match="line 2 is damaged"):
        llm.trace_transcript(operator.registry, operator.transcript)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"budget": "0.5"}, BudgetSpent, "budget"),
        ({"prompts": ["tea " * 3000]}, MalformedInput, "prompt 1 has"),
        ({"system": "tea " * 3000}, MalformedInput, "--system has"),
        ({"api": "embeddings", "top": 5}, MalformedInput, "embeddings take no"),
        ({"prompts": "tea"}, MalformedInput, "a list"),
        ({"top": 5, "answers": "greedy"}, MalformedInput, "--top"),
        ({"colluders": 0}, MalformedInput, "colluders"),
        ({"transcript": "no/such/folder/file"}, (MalformedInput, OSError), "folder"),
    ],
)
def test_bad_options_are_refused_before_anything_is_asked(operator, options, error, words):
    server = operator.server()
    with pytest.raises(error, match=words):
        operator.trace(server, **options)
    assert not server.seen


def test_a_release_that_is_no_folder_points_to_trace_outputs(operator):
    operator.registry.release(operator.model.model.state_dict(), name="v2")
    with pytest.raises(UnsupportedModel, match="trace_outputs"):
        llm.trace_endpoint(
            operator.registry, "http://127.0.0.1:1/v1", release="v2", transcript=operator.transcript
        )
