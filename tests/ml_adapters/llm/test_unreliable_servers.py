"""A few bad answers neither end a trace nor spoil its transcript."""

import base64

import numpy as np
import pytest

from ml_adapters import llm
from tests.registries import names
from zkcred.errors import UnsupportedModel


def test_refused_and_malformed_answers_are_left_out(operator, caplog):
    def tamper(number, reply):
        if number % 6 == 3:
            return 400
        if number % 6 == 4:
            reply["choices"] = []
        if number % 6 == 5:
            reply["choices"][0]["logprobs"]["content"][0]["logprob"] = float("nan")
        if number % 6 == 0:
            reply["choices"][0]["logprobs"]["content"][0]["logprob"] = 1e300
            reply["usage"] = {"prompt_tokens": "many", "completion_tokens": 2.5}
        return None

    assert names(operator.trace(operator.server(tamper=tamper)).accused) == ["bob"]
    assert "failed, and were left out" in caplog.text


def test_a_server_that_refuses_everything_ends_the_asking(operator):
    server = operator.server(tamper=lambda number, _: 400 if number > 2 else None)
    with pytest.raises(llm.EndpointError, match="answered 400"):
        operator.trace(server, max_tokens=13)
    assert len(operator.exchanges()) == 1


@pytest.mark.parametrize("claimed", [1, 10**9])
def test_a_false_count_neither_ends_the_asking_nor_lifts_the_limit(operator, claimed):
    def tamper(_, reply):
        reply["usage"]["completion_tokens"] = claimed

    operator.trace(operator.server(tamper=tamper), max_tokens=50)
    scored = [each["response"]["choices"][0]["logprobs"] for each in operator.exchanges()]
    assert 12 < sum(len(each["content"]) for each in scored) <= 50


def test_embeddings_that_the_base_cannot_have_given_are_gaps(embedder):
    not_numbers = base64.b64encode(np.full(96, np.nan, "<f4").tobytes()).decode()
    wild = {2: not_numbers, 3: [1.0] * 500, 4: [], 5: [1e300] * 96, 6: [0.0] * 96}

    def tamper(number, reply):
        reply["data"][0]["embedding"] = wild.get(number, reply["data"][0]["embedding"])

    finding = embedder.trace(embedder.server(pooling="first", tamper=tamper), max_tokens=1000)
    assert names(finding.accused) == ["bob"]


def test_embeddings_of_a_wider_model_are_an_error(embedder):
    server = embedder.server(tamper=lambda _, reply: reply["data"][0]["embedding"].append(1.0))
    with pytest.raises(UnsupportedModel, match="no embedding has 2 to 96 numbers"):
        embedder.trace(server)
