"""The oblivious transfer: the operator has two keys for each segment, and a recipient one."""

import hmac
from dataclasses import dataclass, field

import numpy as np
from Crypto.PublicKey.ECC import EccPoint
from numpy.typing import NDArray

from zkcred._hashing import labelled_hash
from zkcred.seals.curve import (
    POINT_BYTES,
    encode_point,
    generators,
    hash_to_scalar,
    le32,
    plus,
    times,
)
from zkcred.seals.request import SealRequest, pieces
from zkcred.seals.segments import SECRET_BITS, SEGMENTS, bit_matrix, codeword, parity_sets

_KEY_BYTES, _CHECK_BYTES = 32, 8
_BOX_BYTES = 2 * _KEY_BYTES  # a label and a share
_CHECKS_START = POINT_BYTES + 2 * SECRET_BITS * _BOX_BYTES
TRANSFER_BYTES = _CHECKS_START + 2 * SEGMENTS * _CHECK_BYTES


@dataclass(frozen=True)
class Offer:
    """The operator's side."""

    message: bytes  # R, the boxes and the checks
    outer: bytes = field(repr=False)
    keys: tuple[list[bytes], list[bytes]] = field(repr=False)  # by version, then by segment


@dataclass(frozen=True)
class Choice:
    """The recipient's side: one version of each segment, and its key."""

    outer: bytes = field(repr=False)
    bits: list[int] = field(repr=False)
    keys: list[bytes] = field(repr=False)
    intact: bool  # whether every check was right


def offer(request: SealRequest, entropy: bytes) -> Offer:
    root, (g, h) = labelled_hash("seal package", entropy, request.id, size=32), generators()
    ephemeral = hash_to_scalar("seal ephemeral", root)
    offset = labelled_hash("seal offset", root, size=_KEY_BYTES)
    labels, shares = (
        [labelled_hash(label, root, le32(bit), size=_KEY_BYTES) for bit in range(SECRET_BITS)]
        for label in ("seal label", "seal share")
    )
    public, less_h = encode_point(times(ephemeral, g)), times(-ephemeral, h)
    message, context = [public], (request.id, public)
    for bit, point in enumerate(request.points):
        shared = times(ephemeral, point)
        other = _xor(labels[bit], offset)
        message.append(_xor(labels[bit] + shares[bit], _pad(context, bit, 0, shared)))
        message.append(_xor(other + shares[bit], _pad(context, bit, 1, plus(shared, less_h))))

    outer, sums = _outer_key(request, shares), _label_sums(parity_sets(request.id), labels)
    keys_0, checks_0 = _segment_keys(outer, sums)
    keys_1, checks_1 = _segment_keys(outer, sums ^ np.frombuffer(offset, np.uint8))
    message += [zero + one for zero, one in zip(checks_0, checks_1, strict=True)]
    return Offer(b"".join(message), outer, (keys_0, keys_1))


def choose(
    request: SealRequest, secret: int, blinds: list[int], public: EccPoint, message: bytes
) -> Choice:
    """`public` is the message's R. A spoiled message takes as much work as a good one."""
    boxes, labels, shares = pieces(message[POINT_BYTES:_CHECKS_START], _BOX_BYTES), [], []
    context = request.id, message[:POINT_BYTES]
    for bit, blind in enumerate(blinds):
        value = secret >> bit & 1
        opened = _xor(boxes[2 * bit + value], _pad(context, bit, value, times(blind, public)))
        labels.append(opened[:_KEY_BYTES])
        shares.append(opened[_KEY_BYTES:])

    outer, sets = _outer_key(request, shares), parity_sets(request.id)
    (keys, checks), bits = _segment_keys(outer, _label_sums(sets, labels)), codeword(sets, secret)
    offered = pieces(message[_CHECKS_START:], _CHECK_BYTES)
    expected = b"".join(offered[2 * segment + bit] for segment, bit in enumerate(bits))
    return Choice(outer, bits, keys, hmac.compare_digest(b"".join(checks), expected))


def _pad(context: tuple[bytes, bytes], bit: int, value: int, shared: EccPoint) -> bytes:
    fields = *context, le32(bit), bytes([value]), encode_point(shared)
    return labelled_hash("seal transfer", *fields, size=_BOX_BYTES)


def _outer_key(request: SealRequest, shares: list[bytes]) -> bytes:
    return labelled_hash("seal outer", request.id, b"".join(shares), size=_KEY_BYTES)


def _label_sums(sets: list[int], labels: list[bytes]) -> NDArray[np.uint8]:
    """For each segment, the exclusive or of the labels in its parity set."""
    sums = np.zeros((len(sets), _KEY_BYTES // 8), np.uint64)
    for members, label in zip(bit_matrix(sets).T, labels, strict=True):
        sums ^= np.outer(members, np.frombuffer(label, np.uint64))
    return sums.view(np.uint8)


def _segment_keys(outer: bytes, sums: NDArray[np.uint8]) -> tuple[list[bytes], list[bytes]]:
    hashes = [
        labelled_hash("seal segment", outer, le32(j), row.tobytes(), size=_KEY_BYTES + _CHECK_BYTES)
        for j, row in enumerate(sums)
    ]
    return [each[:_KEY_BYTES] for each in hashes], [each[_KEY_BYTES:] for each in hashes]


def _xor(first: bytes, second: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(first, second, strict=True))
