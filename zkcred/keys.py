"""Credentials: a secret key that proves, and a public key that verifies."""

import os
from dataclasses import dataclass
from enum import Enum
from typing import NoReturn, Self, final

from zkcred import _keytext, _proof
from zkcred._hashing import as_bytes, labelled_hash
from zkcred._keytext import Kind
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike, write_bytes
from zkcred.parameters import PARAMETER_SETS, Parameters, parameter_set

DIGEST_BYTES = 32


class Purpose(Enum):
    """What a proof is for. A proof made for one purpose verifies for no other."""

    MODEL = "model"
    LOGIN = "login"
    RECEIPT = "receipt"
    IDENTITY = "identity"
    SEAL = "seal"


def _parameters_of(payload: bytes, kind: Kind, source: str) -> Parameters:
    """The set that a key's first byte names, once the key is known to have the right length."""
    if payload and (found := PARAMETER_SETS.get(payload[0])):
        size = found.public_key_bytes if kind is Kind.PUBLIC else 1 + found.hash_bytes
        if len(payload) == size:
            return found
    raise MalformedInput(f"{source} is damaged, or needs a newer version of zkcred")


@final
@dataclass(frozen=True, slots=True, repr=False)
class PublicKey:
    """A credential's public half. `str(key)` is its line of text, and `bytes(key)` its bytes."""

    _encoded: bytes

    def __post_init__(self) -> None:
        object.__setattr__(self, "_encoded", as_bytes(self._encoded, "an encoded public key"))
        _parameters_of(self._encoded, Kind.PUBLIC, "the public key")

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Invert `bytes(key)`."""
        return cls(data)

    @classmethod
    def parse(cls, text: str, *, source: str = "the text") -> Self:
        """Invert `str(key)`. White space is ignored; `source` names the text in an error."""
        kind, payload = _keytext.decode(text, source)
        if kind is not Kind.PUBLIC:
            raise MalformedInput(f"{source} is a secret key; keep it private and use the .pub file")
        _parameters_of(payload, kind, source)
        return cls(payload)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a .pub file."""
        return cls.parse(_keytext.read(path), source=str(path))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a .pub file."""
        write_bytes(path, f"{self}\n".encode(), overwrite=overwrite)

    @property
    def parameters(self) -> Parameters:
        return PARAMETER_SETS[self._encoded[0]]

    @property
    def fingerprint(self) -> str:
        """32 hex digits, for two people to compare a key over another channel."""
        return labelled_hash("fingerprint", self._encoded, size=16).hex()

    def verify(
        self, proof: bytes, digest: bytes, *, context: bytes = b"", purpose: Purpose = Purpose.MODEL
    ) -> None:
        """Return nothing if the holder made `proof` for these arguments, or raise InvalidProof."""
        statement = self._statement(digest, context, purpose)
        _proof.verify(self.parameters, self._encoded[1:], statement, as_bytes(proof, "a proof"))

    def _statement(self, digest: bytes, context: bytes, purpose: Purpose) -> bytes:
        digest, context = as_bytes(digest, "a digest"), as_bytes(context, "a context")
        if len(digest) != DIGEST_BYTES:
            raise MalformedInput(
                f"a digest has {DIGEST_BYTES} bytes, not {len(digest)}; use zkcred.digest(model)"
            )
        if not isinstance(purpose, Purpose):
            raise TypeError(f"a purpose must be a zkcred.Purpose, not {type(purpose).__name__}")
        fields = self._encoded, purpose.value.encode(), digest, context
        return labelled_hash("statement", *fields, size=self.parameters.hash_bytes)

    def __bytes__(self) -> bytes:
        return self._encoded

    def __str__(self) -> str:
        return _keytext.encode(Kind.PUBLIC, self._encoded)

    def __repr__(self) -> str:
        return f"<PublicKey {self.fingerprint}>"


@final
class SecretKey:
    """A credential's secret half. It leaves this object only through `export` and `save`."""

    __slots__ = ("_public_key", "_seed", "_witness")

    def __init__(self, parameters: Parameters, seed: bytes) -> None:
        """Not for callers: use `generate`, `load` or `parse`."""
        public, self._witness = _proof.expand_key(parameters, seed)
        self._public_key = PublicKey(bytes([parameters.category]) + public)
        self._seed = seed

    @classmethod
    def generate(cls, *, category: int = 1) -> Self:
        """Make a new credential of NIST security category 1 or 5."""
        parameters = parameter_set(category)
        return cls(parameters, os.urandom(parameters.hash_bytes))

    @classmethod
    def parse(cls, text: str, *, passphrase: str | None = None, source: str = "the text") -> Self:
        """Invert `export`. Raises PassphraseError if the key is locked and stays so."""
        kind, payload = _keytext.decode(text, source)
        if kind is Kind.PUBLIC:
            raise MalformedInput(f"{source} is a public key; proving needs the .key file")
        if kind is Kind.LOCKED:
            payload = _keytext.unlock(payload, passphrase, source)
        return cls(_parameters_of(payload, kind, source), payload[1:])

    @classmethod
    def load(cls, path: PathLike, *, passphrase: str | None = None) -> Self:
        """Read a .key file."""
        return cls.parse(_keytext.read(path), passphrase=passphrase, source=str(path))

    def export(self, *, passphrase: str | None = None) -> str:
        """Return the secret as one line of text, encrypted if there is a passphrase."""
        payload = self._payload()
        if passphrase is None:
            return _keytext.encode(Kind.SECRET, payload)
        return _keytext.encode(Kind.LOCKED, _keytext.lock(payload, passphrase))

    def save(
        self, path: PathLike, *, passphrase: str | None = None, overwrite: bool = False
    ) -> None:
        """Write a .key file that only its owner can read."""
        text = self.export(passphrase=passphrase)
        write_bytes(path, f"{text}\n".encode(), overwrite=overwrite, private=True)

    @property
    def public_key(self) -> PublicKey:
        return self._public_key

    def prove(
        self, digest: bytes, *, context: bytes = b"", purpose: Purpose = Purpose.MODEL
    ) -> bytes:
        """Prove in zero knowledge that this key's holder vouches for `digest` in `context`."""
        public = self._public_key
        statement = public._statement(digest, context, purpose)
        return _proof.prove(
            public.parameters, bytes(public)[1:], self._witness, statement, os.urandom(32)
        )

    def _derive(self, label: str, *fields: bytes) -> bytes:
        """A secret for one use, from which nothing of this key can be learnt."""
        return labelled_hash(label, self._payload(), *fields, size=32)

    def _payload(self) -> bytes:
        return bytes([self._public_key.parameters.category]) + self._seed

    def __repr__(self) -> str:
        return f"<SecretKey for {self._public_key.fingerprint}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError("a SecretKey is never pickled; pass its path, or call export()")
