"""A suspect's server learns no secret, and can neither redirect nor flood the client."""

import bisect
import gzip
from contextlib import closing

import msgspec
import pytest

from ml_adapters.llm import client
from ml_adapters.llm.client import ApiClient, EndpointError, clean_url
from tests.ml_adapters.llm.stand_in import StandIn, serving
from zkcred.errors import MalformedInput

KEY = "the-suspects-own-key"


def send(stand_in):
    with serving(stand_in) as url, closing(ApiClient(url)) as api:
        return api.send("/models")


@pytest.fixture(autouse=True)
def _no_retries(monkeypatch):
    monkeypatch.setattr(client, "_RETRIES", 0)


def test_only_the_suspects_own_key_is_sent(monkeypatch):
    for variable in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{variable}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nAuthorization: private")
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)
    server = StandIn(None, None)
    send(server)
    monkeypatch.setenv(client.KEY_VARIABLE, KEY + "\n")
    send(server)
    without, with_key = ({k.lower(): v for k, v in each.items()} for each, _ in server.seen)
    assert "private" not in str(server.seen)
    assert "authorization" not in without
    assert with_key["authorization"] == f"Bearer {KEY}"


def test_a_key_that_the_server_echoes_reaches_no_message_or_transcript(monkeypatch):
    monkeypatch.setenv(client.KEY_VARIABLE, KEY)
    echo = f'{{"key":\n "{KEY}"}}'.encode()
    assert send(StandIn(None, None, raw_reply=(200, {}, echo))) == b'{"key":"[key]"}'
    with pytest.raises(EndpointError, match=r"401.*\[key\].*ZKCRED_API_KEY"):
        send(StandIn(None, None, raw_reply=(401, {}, echo)))


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((307, {"location": "/v1/models"}, b""), "answered 307"),
        ((200, {}, b" " * 9_000_000), "over the limit"),
        ((500, {}, b" " * 9_000_000), "over the limit"),
        ((200, {"content-encoding": "gzip"}, gzip.compress(b"{}")), "compressed"),
        ((200, {}, b"<html>\x1b[2J"), r"no JSON: '<html>\\x1b"),
    ],
    ids=["redirect", "flood", "flood in an error", "compressed", "no JSON"],
)
def test_a_bad_response_is_an_error_after_one_request(reply, words):
    server = StandIn(None, None, raw_reply=reply)
    with pytest.raises(EndpointError, match=words):
        send(server)
    assert len(server.seen) == 1


def test_a_response_is_kept_only_if_a_transcript_could_nest_it():
    def nested(depth):
        return b"[" * depth + b"]" * depth

    def is_too_deep(depth):
        try:
            msgspec.json.decode(nested(depth), type=msgspec.Raw)
        except RecursionError:
            return True
        return False

    limit = bisect.bisect(range(1, 10**6), False, key=is_too_deep)
    with pytest.raises(EndpointError, match="no JSON"):
        send(StandIn(None, None, raw_reply=(200, {}, nested(limit - 50))))


@pytest.mark.parametrize("ending", ["", "/", " ", "/chat/completions", "/embeddings/"])
def test_a_pasted_url_gives_the_root(ending):
    assert clean_url(f"http://127.0.0.1:8080/v1{ending}") == "http://127.0.0.1:8080/v1"


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:8080",
        "file:///v1",
        "http://me:secret@127.0.0.1/v1",
        "http://127.0.0.1/v1?key=secret",
    ],
)
def test_a_url_that_is_none_or_holds_a_secret_is_refused_without_being_shown(url):
    with pytest.raises(MalformedInput, match="endpoint") as caught:
        clean_url(url)
    assert "secret" not in str(caught.value)
