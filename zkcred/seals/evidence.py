"""Public evidence: signed requests, each with the secret that its signer was to keep."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from zkcred._hashing import as_bytes
from zkcred.errors import InvalidProof, MalformedInput
from zkcred.keys import PublicKey
from zkcred.outputs import PathLike
from zkcred.seals.curve import SCALAR_BYTES, le32
from zkcred.seals.package import begins_with
from zkcred.seals.request import MOST_REQUEST_BYTES, SealRequest, parse_registry_id, split_request
from zkcred.seals.segments import SECRET_BITS

_MAGIC = b"zkcredE\x01"
_MOST_ENTRIES = 1024
MOST_EVIDENCE_BYTES = len(_MAGIC) + 4 + _MOST_ENTRIES * (4 + MOST_REQUEST_BYTES + SCALAR_BYTES)


class Disclosure(NamedTuple):
    request: SealRequest
    secret: bytes


def public_evidence(disclosures: Iterable[Disclosure]) -> bytes:
    by_id = {each.request.id: each for each in disclosures}
    if not 0 < len(by_id) <= _MOST_ENTRIES:
        raise MalformedInput(f"public evidence holds 1 to {_MOST_ENTRIES:,} secrets")
    entries = []
    for request, secret in (by_id[request_id] for request_id in sorted(by_id)):
        if len(as_bytes(secret, "a secret")) != SCALAR_BYTES or not _fits(request, secret):
            raise MalformedInput("a secret is not its request's; take it from `find_secret`")
        entries.append(le32(len(bytes(request))) + bytes(request) + secret)
    return _MAGIC + le32(len(entries)) + b"".join(entries)


def verify_public_evidence(
    evidence: bytes,
    recipient: PublicKey,
    *,
    registry: str | None = None,
    release: str | None = None,
) -> list[Disclosure]:
    """Return the recipient's entries, or raise InvalidProof with the spec's failure class.

    Get `recipient` from somewhere other than the maker of the evidence. With `registry` or
    `release`, only entries for those count.
    """
    registry_id = None if registry is None else parse_registry_id(registry).hex()
    own = []
    for signed, secret in _split_evidence(as_bytes(evidence, "evidence")):
        request = SealRequest.from_bytes(signed)
        if not _fits(request, secret):
            raise InvalidProof("the evidence does not hold the secret of its request", "secret")
        if request.public_key == recipient:
            own.append(Disclosure(request, secret))
    if not own:
        raise InvalidProof(
            f"the evidence shows no secret of the key {recipient.fingerprint}", "recipient"
        )
    first = own[0].request
    if registry_id is not None:
        own = [each for each in own if each.request.registry == registry_id]
    if release is not None:
        own = [each for each in own if each.request.release == release]
    if not own:
        raise InvalidProof(
            "the secret is that of a copy from another registry or release: "
            f"{first.release!r} of {first.registry}",
            "release",
        )
    return own


def is_public_evidence(path: PathLike) -> bool:
    return begins_with(Path(path), _MAGIC)


def _fits(request: SealRequest, secret: bytes) -> bool:
    return request.has_secret(int.from_bytes(secret, "big"))


def _split_evidence(data: bytes) -> list[tuple[bytes, bytes]]:
    malformed = InvalidProof(
        "this is not whole public evidence; `zkcred evidence --public` writes that", "format"
    )
    offset = len(_MAGIC) + 4
    count = int.from_bytes(data[len(_MAGIC) : offset], "little")
    if not data.startswith(_MAGIC) or not 0 < count <= _MOST_ENTRIES:
        raise malformed
    entries = []
    for _ in range(count):
        end = offset + 4 + int.from_bytes(data[offset : offset + 4], "little")
        entries.append((data[offset + 4 : end], data[end : end + SCALAR_BYTES]))
        offset = end + SCALAR_BYTES
    if offset != len(data):
        raise malformed
    ids = [split_request(signed).id for signed, _ in entries]
    too_large = any(int.from_bytes(secret, "big") >> SECRET_BITS for _, secret in entries)
    if too_large or any(first >= second for first, second in pairwise(ids)):
        raise malformed
    return entries
