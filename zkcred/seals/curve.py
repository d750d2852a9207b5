"""P-256: the encodings of points and scalars, the generators, and pycryptodome's arithmetic."""

import copy
import itertools
import struct
from functools import cache

from Crypto.PublicKey.ECC import EccPoint
from gmpy2 import powmod

from zkcred._hashing import labelled_hash

ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
POINT_BYTES, SCALAR_BYTES = 33, 32

_PRIME = 2**256 - 2**224 + 2**192 + 2**96 - 1
_B = 0x5AC635D8AA3A93E7B3EBBD55769886BC651D06B0CC53B0F63BCE3C3E27D2604B
_G = bytes.fromhex("036b17d1f2e12c4247f8bce6e563a440f277037d812deb33a0f4a13945d898c296")


def encode_point(point: EccPoint) -> bytes:
    x, y = map(int, point.xy)
    if x == y == 0:  # the neutral element
        return bytes(POINT_BYTES)
    return bytes([2 + y % 2]) + x.to_bytes(32, "big")


def decode_point(data: bytes) -> EccPoint | None:
    """None unless `data` is the one encoding of a point other than the neutral element."""
    x = int.from_bytes(data[1:], "big")
    if len(data) != POINT_BYTES or data[0] not in (2, 3) or x >= _PRIME:
        return None
    square = (x**3 - 3 * x + _B) % _PRIME
    y = int(powmod(square, (_PRIME + 1) // 4, _PRIME))
    if y * y % _PRIME != square:
        return None
    return EccPoint(x, y if y % 2 == data[0] % 2 else _PRIME - y, "p256")


def encode_scalar(scalar: int) -> bytes:
    return scalar.to_bytes(SCALAR_BYTES, "big")


def hash_to_scalar(label: str, *fields: bytes) -> int:
    return 1 + int.from_bytes(labelled_hash(label, *fields, size=48), "big") % (ORDER - 1)


def le32(number: int) -> bytes:
    return struct.pack("<I", number)


@cache
def generators() -> tuple[EccPoint, EccPoint]:
    """G and H. Nobody knows the logarithm of one to the other's base."""
    hashes = (labelled_hash("seal generator", le32(count), size=32) for count in itertools.count())
    points = (decode_point(each) for each in itertools.chain([_G], (b"\2" + x for x in hashes)))
    found = (point for point in points if point is not None)
    return next(found), next(found)


def times(scalar: int, point: EccPoint) -> EccPoint:
    product = _clone(point)
    product *= scalar % ORDER
    return product


def plus(first: EccPoint, second: EccPoint) -> EccPoint:
    total = _clone(first)
    total += second
    return total


def is_multiple_of_h(point: EccPoint, scalar: int) -> bool:
    """Whether `point` is `scalar` H. For one who tries thousands, a table is five times faster."""
    total = _clone(_table_of_h()[0][0])
    for multiples, digit in zip(
        _table_of_h(), scalar.to_bytes(SCALAR_BYTES, "little"), strict=True
    ):
        total += multiples[digit]
    return bool(total == point)


@cache
def _table_of_h() -> list[list[EccPoint]]:
    """Entry [i][d] is d 256^i H."""
    step, table = generators()[1], []
    for _ in range(SCALAR_BYTES):
        *multiples, step = itertools.accumulate([step] * 256, plus, initial=times(0, step))
        table.append(multiples)
    return table


def _clone(point: EccPoint) -> EccPoint:
    """`EccPoint.copy`, which its operators call, takes as long as a hundred additions."""
    return copy.copy(point).set(point)
