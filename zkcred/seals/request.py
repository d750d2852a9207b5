"""A recipient's signed request, which commits to each bit of a secret."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Self, final

import numpy as np
from Crypto.PublicKey.ECC import EccPoint
from numpy.typing import ArrayLike

from zkcred._hashing import as_bytes, labelled_hash
from zkcred.errors import InvalidProof, MalformedInput
from zkcred.keys import PublicKey, Purpose, SecretKey
from zkcred.outputs import PathLike
from zkcred.parameters import PARAMETER_SETS
from zkcred.seals.curve import (
    ORDER,
    POINT_BYTES,
    SCALAR_BYTES,
    decode_point,
    encode_point,
    encode_scalar,
    generators,
    hash_to_scalar,
    is_multiple_of_h,
    le32,
    plus,
    times,
)
from zkcred.seals.records import record_request
from zkcred.seals.segments import SECRET_BITS, SEGMENTS, likely_secrets, parity_sets

MOST_REQUEST_BYTES = 1 << 18

_MAGIC = b"zkcredQ\x01"
_ID_BYTES = _NONCE_BYTES = 32
_LONGEST_NAME = 1024


class RequestFields(NamedTuple):
    """A request that has the right form, and is not verified yet."""

    registry: bytes
    release: str
    public_key: PublicKey
    nonce: bytes
    points: bytes
    scalars: bytes  # X, c and z
    body: bytes
    signature: bytes

    @property
    def id(self) -> bytes:
        return _id_of(self.body)


@final
@dataclass(frozen=True, repr=False)
class SealRequest:
    """Always verified: it comes from `make`, `from_bytes` or `load`. Send `bytes(request)`."""

    UNDERTAKING: ClassVar[str] = (
        "I ask for a sealed copy. I alone know the secret that this request commits to, I chose it "
        "so that nobody can guess it, and I answer for any disclosure of it, including through the "
        "copy or anything computed from the copy."
    )

    _fields: RequestFields
    points: tuple[EccPoint, ...] = field(compare=False)  # B_i, one for each bit of the secret
    commitment: bytes  # Y = s H

    @classmethod
    def make(cls, key: SecretKey, *, registry: str, release: str, records: PathLike) -> Self:
        """Commit to a fresh secret, and sign `UNDERTAKING`. `registry` is its id, in hex.

        The request is noted in the folder `records`, without which its package does not open.
        """
        registry_id, name = parse_registry_id(registry), _encode_name(release)
        nonce = os.urandom(_NONCE_BYTES)
        root = key._derive("seal root", registry_id, name, nonce)
        secret, blinds = _secrets(root)
        points = commit_to_bits(secret, blinds)
        total = sum(blind << bit for bit, blind in enumerate(blinds)) % ORDER
        claim = _MAGIC + registry_id + le32(len(name)) + name + bytes(key.public_key) + nonce
        claim += b"".join(map(encode_point, points)) + encode_scalar(total)

        _, h = generators()
        mask = hash_to_scalar("seal proof nonce", root, claim)
        challenge = _challenge(claim, times(mask, h))
        body = claim + encode_scalar(challenge) + encode_scalar((mask + challenge * secret) % ORDER)
        signature = key.prove(_id_of(body), context=cls.UNDERTAKING.encode(), purpose=Purpose.SEAL)
        record_request(Path(records), _id_of(body))
        return cls(split_request(body + signature), points, encode_point(times(secret, h)))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Verify a request, or raise InvalidProof with the failure class that the spec gives."""
        fields = split_request(as_bytes(data, "a request"))
        try:
            fields.public_key.verify(
                fields.signature, fields.id, context=cls.UNDERTAKING.encode(), purpose=Purpose.SEAL
            )
        except InvalidProof as error:
            raise InvalidProof(
                "the request was altered, or is not signed by its key; get it again", "signature"
            ) from error
        return cls(fields, *_check_commitment(fields))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with Path(path).open("rb") as file:
            return cls.from_bytes(file.read(MOST_REQUEST_BYTES + 1))

    @property
    def id(self) -> bytes:
        return self._fields.id

    @property
    def registry(self) -> str:
        return self._fields.registry.hex()

    @property
    def release(self) -> str:
        return self._fields.release

    @property
    def public_key(self) -> PublicKey:
        return self._fields.public_key

    def has_secret(self, secret: int) -> bool:
        _, h = generators()
        return 0 < secret < 1 << SECRET_BITS and encode_point(times(secret, h)) == self.commitment

    def find_secret(self, scores: ArrayLike) -> bytes | None:
        """The secret, if a leak's `scores` give it away. A wrong one is never returned.

        Each segment has a score: positive for version 1, larger the surer, and 0 if unknown.
        """
        values = np.asarray(scores, np.float64)
        if values.shape != (SEGMENTS,) or not np.isfinite(values).all():
            raise MalformedInput(f"give {SEGMENTS:,} finite scores, with 0 for a lost segment")
        candidates = likely_secrets(parity_sets(self.id), values)
        likeliest, commitment = next(candidates, 0), decode_point(self.commitment)
        if self.has_secret(likeliest):
            return encode_scalar(likeliest)
        for secret in candidates:
            if commitment is not None and is_multiple_of_h(commitment, secret):
                return encode_scalar(secret)
        return None

    def __bytes__(self) -> bytes:
        return self._fields.body + self._fields.signature

    def __repr__(self) -> str:
        return f"<SealRequest {self.id.hex()[:16]} for {self.release!r}>"


def own_secrets(key: SecretKey, request: SealRequest) -> tuple[int, list[int]]:
    """The secret s of the key's own request, and the scalar x_i that blinds each of its bits."""
    fields = request._fields
    return _secrets(
        key._derive("seal root", fields.registry, fields.release.encode(), fields.nonce)
    )


def _secrets(root: bytes) -> tuple[int, list[int]]:
    secret = int.from_bytes(labelled_hash("seal secret", root, size=32), "big") % (1 << SECRET_BITS)
    return secret, [hash_to_scalar("seal blind", root, le32(bit)) for bit in range(SECRET_BITS)]


def commit_to_bits(secret: int, blinds: Iterable[int]) -> tuple[EccPoint, ...]:
    """B_i = x_i G + s_i H. Both values are computed, so that the work does not depend on s_i."""
    (g, h), points = generators(), []
    for bit, blind in enumerate(blinds):
        for_zero = times(blind, g)
        points.append((for_zero, plus(for_zero, h))[secret >> bit & 1])
    return tuple(points)


def split_request(data: bytes) -> RequestFields:
    malformed = InvalidProof(
        "this is not a whole request; make one with `zkcred request`", "format"
    )
    name_start = len(_MAGIC) + _ID_BYTES + 4
    length = int.from_bytes(data[name_start - 4 : name_start], "little")
    key_start = name_start + length
    parameters = PARAMETER_SETS.get(data[key_start]) if key_start < len(data) else None
    if not (data.startswith(_MAGIC) and 0 < length <= _LONGEST_NAME and parameters):
        raise malformed
    nonce_start = key_start + parameters.public_key_bytes
    points_start = nonce_start + _NONCE_BYTES
    scalars_start = points_start + SECRET_BITS * POINT_BYTES
    end = scalars_start + 3 * SCALAR_BYTES
    if not end <= len(data) <= MOST_REQUEST_BYTES:
        raise malformed
    try:
        release = data[name_start:key_start].decode()
    except UnicodeDecodeError:
        raise malformed from None
    return RequestFields(
        registry=data[len(_MAGIC) : name_start - 4],
        release=release,
        public_key=PublicKey(data[key_start:nonce_start]),
        nonce=data[nonce_start:points_start],
        points=data[points_start:scalars_start],
        scalars=data[scalars_start:end],
        body=data[:end],
        signature=data[end:],
    )


def _check_commitment(fields: RequestFields) -> tuple[tuple[EccPoint, ...], bytes]:
    """Return the points and Y, once the signer has shown that it knows Y's logarithm."""
    decoded = map(decode_point, pieces(fields.points, POINT_BYTES))
    points = tuple(point for point in decoded if point is not None)
    total, challenge, response = map(int.from_bytes, pieces(fields.scalars, SCALAR_BYTES))
    if len(points) < SECRET_BITS or max(total, challenge, response) >= ORDER:
        raise InvalidProof(
            "the request holds a point or number that is not valid; ask for a new one", "encoding"
        )
    g, h = generators()
    weighted = points[-1]
    for point in reversed(points[:-1]):
        weighted = plus(plus(weighted, weighted), point)
    commitment = plus(weighted, times(-total, g))
    mask = plus(times(response, h), times(-challenge, commitment))
    claim = fields.body[: -2 * SCALAR_BYTES]
    if commitment.is_point_at_infinity() or challenge != _challenge(claim, mask):
        raise InvalidProof(
            "the request's signer does not know the secret that it commits to; ask for a new one",
            "commitment",
        )
    return points, encode_point(commitment)


def pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def _challenge(claim: bytes, mask: EccPoint) -> int:
    return hash_to_scalar("seal challenge", claim, encode_point(mask))


def _id_of(body: bytes) -> bytes:
    return labelled_hash("seal request", body, size=32)


def parse_registry_id(text: str) -> bytes:
    try:
        registry = bytes.fromhex(text)
    except ValueError:
        registry = b""
    if len(registry) != _ID_BYTES:
        raise MalformedInput(
            f"a registry's id is the 64 hex digits that `zkcred status` prints, not {text[:80]!r}"
        )
    return registry


def _encode_name(release: str) -> bytes:
    try:
        name = release.encode()
    except UnicodeEncodeError:
        name = b""
    if not 0 < len(name) <= _LONGEST_NAME:
        raise MalformedInput(
            f"a release's name is 1 to {_LONGEST_NAME:,} bytes of text; ask the operator for it"
        )
    return name
