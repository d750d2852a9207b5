"""Challenge-and-response login over any transport.

    challenge = verifier.challenge(channel=channel)                          # server
    response = respond(key, challenge, verifier=name, channel=channel)       # client
    public_key = verifier.authenticate(response, channel=channel)            # server

A response is bound to the verifier's name and to the channel. Neither travels in the messages:
each side supplies its own view, so a response that was relayed from elsewhere does not verify.
"""

import os
import threading
import time
from collections import OrderedDict
from typing import Protocol

from zkcred._hashing import as_bytes, labelled_hash
from zkcred.errors import InvalidProof, MalformedInput
from zkcred.keys import DIGEST_BYTES, PublicKey, Purpose, SecretKey
from zkcred.parameters import PARAMETER_SETS

_CHALLENGE, _RESPONSE = b"zkcredC\x01", b"zkcredR\x01"
_NONCE_BYTES = 32
MAX_PENDING = 100_000


class ChallengeStore(Protocol):
    """Where open challenges wait. Replicas of a server share one, such as a Redis or a table."""

    def put(self, session: bytes, lifetime: float) -> None:
        """Keep `session` for `lifetime` seconds."""

    def take(self, session: bytes) -> bool:
        """Remove it in one atomic step, and say whether it was there and had not expired."""


class _MemoryStore:
    """Past MAX_PENDING the oldest lapse early.

    A forked child starts with none, or each could be answered twice.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deadlines: OrderedDict[tuple[int, bytes], float] = OrderedDict()

    def put(self, session: bytes, lifetime: float) -> None:
        now = time.monotonic()
        with self._lock:
            deadlines = self._deadlines
            while deadlines and (
                len(deadlines) >= MAX_PENDING or next(iter(deadlines.values())) < now
            ):
                deadlines.popitem(last=False)
            deadlines[os.getpid(), session] = now + lifetime

    def take(self, session: bytes) -> bool:
        with self._lock:
            deadline = self._deadlines.pop((os.getpid(), session), None)
        return deadline is not None and deadline >= time.monotonic()


class Verifier:
    """Issues challenges, and accepts one response to each. Safe to share between threads.

    Open challenges last `lifetime` seconds, in `store` or else in this object's memory.
    """

    def __init__(
        self, name: bytes, *, lifetime: float = 300.0, store: ChallengeStore | None = None
    ) -> None:
        if not lifetime > 0:
            raise MalformedInput(f"a challenge's lifetime must be above 0 seconds, not {lifetime}")
        self._name = _required(name, "the verifier's name")
        self._lifetime = lifetime
        self._store = _MemoryStore() if store is None else store

    def challenge(self, *, channel: bytes) -> bytes:
        """Return a fresh challenge for the peer on `channel`."""
        nonce = os.urandom(_NONCE_BYTES)
        self._store.put(_session(self._name, channel, nonce), self._lifetime)
        return _CHALLENGE + nonce

    def authenticate(self, response: bytes, *, channel: bytes) -> PublicKey:
        """Return the key that answered, or raise InvalidProof. Either way the challenge is spent.

        Anyone can make a key: look the result up among those that you know.
        """
        nonce, public_key, proof = _split(as_bytes(response, "a response"))
        session = _session(self._name, channel, nonce)
        # Anything else, such as a coroutine that was never awaited, must not pass for a yes.
        if self._store.take(session) is not True:
            raise InvalidProof(
                "the login answers no open challenge on this channel; ask for a new one", "nonce"
            )
        try:
            public_key.verify(proof, session, purpose=Purpose.LOGIN)
        except InvalidProof as error:
            raise InvalidProof(
                "the login was made for another verifier or channel, or was altered", error.reason
            ) from error
        return public_key


def respond(key: SecretKey, challenge: bytes, *, verifier: bytes, channel: bytes) -> bytes:
    """Answer a challenge. Keeps no state.

    `verifier` must come from the client's own configuration and `channel` from its own end of the
    transport. A client that takes them from its peer can be relayed.
    """
    challenge = as_bytes(challenge, "a challenge")
    nonce = challenge[len(_CHALLENGE) :]
    if not challenge.startswith(_CHALLENGE) or len(nonce) != _NONCE_BYTES:
        raise MalformedInput("this is not a zkcred login challenge; ask the verifier for a new one")
    session = _session(_required(verifier, "the verifier's name"), channel, nonce)
    return _RESPONSE + nonce + bytes(key.public_key) + key.prove(session, purpose=Purpose.LOGIN)


def _session(verifier: bytes, channel: bytes, nonce: bytes) -> bytes:
    channel = _required(channel, "the channel")
    return labelled_hash("login", verifier, channel, nonce, size=DIGEST_BYTES)


def _required(value: bytes, name: str) -> bytes:
    if not (value := as_bytes(value, name)):
        raise MalformedInput(f"{name} is empty; a login that is bound to nothing can be relayed")
    return value


def _split(response: bytes) -> tuple[bytes, PublicKey, bytes]:
    start = len(_RESPONSE) + _NONCE_BYTES
    parameters = PARAMETER_SETS.get(response[start]) if len(response) > start else None
    end = start + parameters.public_key_bytes if parameters else None
    if not response.startswith(_RESPONSE) or end is None or end > len(response):
        raise InvalidProof("this is not a zkcred login response", "format")
    nonce = response[len(_RESPONSE) : start]
    return nonce, PublicKey.from_bytes(response[start:end]), response[end:]
