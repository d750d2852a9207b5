import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.zkcred import reference as ref
from tests.zkcred.subjects import reason, secret_key
from zkcred import MalformedInput, Purpose, login


@pytest.fixture
def verifier():
    return login.Verifier(b"operator")


def answer(challenge, verifier=b"operator", channel=b"line"):
    return login.respond(secret_key(), challenge, verifier=verifier, channel=channel)


def failure(verifier, response, channel=b"line"):
    return reason(verifier.authenticate, response, channel=channel)


@pytest.mark.parametrize("category", [1, 5])
def test_a_login_gives_the_key_once(verifier, category):
    key, challenge = secret_key(0, category), verifier.challenge(channel=b"line")
    first, second = (
        login.respond(key, challenge, verifier=b"operator", channel=b"line") for _ in range(2)
    )
    assert verifier.authenticate(first, channel=b"line") == key.public_key
    assert failure(verifier, first) == failure(verifier, second) == "nonce"


@pytest.mark.parametrize(
    "victims_view",
    [(b"relay", b"line"), (b"operator", b"line to relay"), (b"operatorl", b"ine")],
)
def test_a_relayed_challenge_gets_an_answer_that_fails(verifier, victims_view):
    challenge = verifier.challenge(channel=b"line")
    assert failure(verifier, answer(challenge, *victims_view)) == "mismatch"
    assert failure(verifier, answer(challenge)) == "nonce"


def test_a_response_seen_on_one_channel_is_useless_on_another_and_spends_nothing(verifier):
    response = answer(verifier.challenge(channel=b"line"))
    verifier.challenge(channel=b"other")
    assert failure(verifier, response, b"other") == "nonce"
    assert failure(login.Verifier(b"operator"), response) == "nonce"
    assert failure(verifier, response) is None


def test_a_response_cannot_be_given_another_nonce_or_key(verifier):
    response = answer(verifier.challenge(channel=b"line"))
    nonce = verifier.challenge(channel=b"line")[8:]
    assert failure(verifier, response[:8] + nonce + response[40:]) == "mismatch"
    other = bytes(secret_key(1).public_key)
    assert failure(verifier, response[:40] + other + response[145:]) == "mismatch"


@pytest.mark.parametrize("purpose", Purpose)
def test_no_proof_for_another_purpose_logs_in(verifier, purpose):
    key, nonce = secret_key(), verifier.challenge(channel=b"line")[8:]
    proof = key.prove(ref.hash_(b"login", 32, b"operator", b"line", nonce), purpose=purpose)
    response = b"zkcredR\1" + nonce + bytes(key.public_key) + proof
    assert failure(verifier, response) == (None if purpose is Purpose.LOGIN else "mismatch")


def test_challenges_lapse(verifier, monkeypatch):
    early, late = (answer(verifier.challenge(channel=b"line")) for _ in range(2))
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now + 200)
    assert failure(verifier, early) is None
    monkeypatch.setattr(time, "monotonic", lambda: now + 301)
    assert failure(verifier, late) == "nonce"


def test_unanswered_challenges_take_bounded_memory(verifier, monkeypatch):
    monkeypatch.setattr(login, "MAX_PENDING", 3)
    responses = [answer(verifier.challenge(channel=b"line")) for _ in range(5)]
    assert [failure(verifier, each) for each in responses] == ["nonce"] * 2 + [None] * 3


def test_of_racing_threads_one_wins(verifier):
    with ThreadPoolExecutor(8) as pool:
        for _ in range(20):
            response = answer(verifier.challenge(channel=b"line"))
            assert list(pool.map(failure, [verifier] * 8, [response] * 8)).count(None) == 1


def test_another_process_cannot_spend_the_same_challenge(verifier, monkeypatch):
    response, parent = answer(verifier.challenge(channel=b"line")), os.getpid()
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: parent + 1)
        assert failure(verifier, response) == "nonce"
    assert failure(verifier, response) is None


def test_broken_messages_are_refused(verifier):
    challenge = verifier.challenge(channel=b"line")
    response = answer(challenge)
    assert {failure(verifier, response[:size]) for size in range(145)} == {"format"}
    assert failure(verifier, response[:40] + b"\2" + response[41:]) == "format"
    assert failure(verifier, response[:-1]) == "length"
    for broken in (b"", challenge[:-1], challenge + b"\0", response[:40]):
        with pytest.raises(MalformedInput, match="not a zkcred login challenge"):
            answer(broken)


def test_a_login_must_be_bound_to_something(verifier):
    with pytest.raises(MalformedInput, match="channel is empty"):
        verifier.challenge(channel=b"")
    with pytest.raises(MalformedInput, match="name is empty"):
        login.Verifier(b"")
    with pytest.raises(MalformedInput, match="lifetime"):
        login.Verifier(b"operator", lifetime=float("nan"))


class SharedStore:
    def __init__(self):
        self.lifetimes = {}

    def put(self, session, lifetime):
        self.lifetimes[session] = lifetime

    def take(self, session):
        return self.lifetimes.pop(session, None) is not None


def test_replicas_that_share_a_store_accept_a_response_once_among_them():
    store = SharedStore()
    first, second = (login.Verifier(b"operator", lifetime=60, store=store) for _ in range(2))
    response = answer(first.challenge(channel=b"line"))
    assert list(store.lifetimes.values()) == [60]
    assert failure(login.Verifier(b"another", store=store), response) == "nonce"
    assert second.authenticate(response, channel=b"line") == secret_key().public_key
    assert [failure(replica, response) for replica in (first, second)] == ["nonce", "nonce"]


def test_a_store_that_answers_with_anything_but_true_lets_nobody_in():
    store = SharedStore()
    store.take = lambda session: object()
    verifier = login.Verifier(b"operator", store=store)
    assert failure(verifier, answer(verifier.challenge(channel=b"line"))) == "nonce"
