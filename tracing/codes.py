"""Tardos codes: a scheme's settings, and the biases and rows that a key derives from them.

spec/code.md gives the derivation to the byte.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Literal, TypeAlias, get_args

import msgspec
import numpy as np
from Crypto.Cipher import AES
from numpy.typing import NDArray

from tracing.derivation import derive, keystream
from zkcred.errors import MalformedInput

BIAS_UNIT = 1 << 16  # every bias is a whole multiple of 1 / BIAS_UNIT
MAX_CAPACITY = 1_000_000_000
MAX_COLLUDERS = 64
MAX_LENGTH = 1 << 20

Law: TypeAlias = Literal["gauss-legendre", "arcsine", "uniform"]
DecoderName: TypeAlias = Literal["hard", "soft", "symmetric"]
Rule: TypeAlias = Literal["exact", "candidate", "bernstein"]
Tail: TypeAlias = Literal["positive", "negative"]
Biases: TypeAlias = NDArray[np.float64]
Slots: TypeAlias = NDArray[np.int64] | Sequence[int]

TAILS: tuple[Tail, ...] = get_args(Tail)

_BLOCK_BYTES = 1 << 18  # of keystream at a time, so that it is scored while still in cache


class Scheme(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Everything about a code that a release fixes before any copy leaves.

    `decoders` pairs each decoder with its weight in the budget, and `tails` weighs the positive
    tail against the negative. Under the rule "exact" a certificate alone decides. The other two
    are ZK-Trace's: a score must also pass the named threshold, and that alone makes it a lead.
    """

    length: int
    colluders: int
    law: Law = "gauss-legendre"
    decoders: tuple[tuple[DecoderName, int], ...] = (("hard", 1), ("soft", 1))
    tails: tuple[int, int] = (9, 1)
    rule: Rule = "exact"
    version: Literal[1] = 1

    def __post_init__(self) -> None:
        require_count("the code's length", self.length, MAX_LENGTH)
        require_count("colluders", self.colluders, MAX_COLLUDERS)
        names = [name for name, _ in self.decoders]
        if not names or len(set(names)) < len(names):
            raise MalformedInput("a scheme needs at least one decoder, and each only once")
        choices = [(self.law, Law), (self.rule, Rule), *((name, DecoderName) for name in names)]
        for choice, known in choices:
            if choice not in get_args(known):
                raise MalformedInput(f"{choice!r} is not one of {', '.join(get_args(known))}")
        for weight in (*self.tails, *(weight for _, weight in self.decoders)):
            require_count("a weight in the budget", weight, 1_000_000)

    @property
    def coalition(self) -> int:
        """The size that the code is built for: one built for two fails outright against three."""
        return max(self.colluders, 3)

    def share(self, decoder: str, tail: str) -> Fraction:
        """The part of this code's budget that one decoder may spend on one tail."""
        weights: dict[str, int] = dict(self.decoders)
        sides: dict[str, int] = dict(zip(TAILS, self.tails, strict=True))
        if decoder not in weights or tail not in sides:
            raise MalformedInput(f"the scheme has no {decoder!r} decoder with a {tail!r} tail")
        return Fraction(weights[decoder] * sides[tail], sum(weights.values()) * sum(self.tails))


def require_count(what: str, value: int, most: int) -> None:
    """Refuse anything but a whole number from 1 to `most`."""
    if type(value) is not int or not 1 <= value <= most:
        raise MalformedInput(f"{what} must be a whole number from 1 to {most:,}, not {value!r}")


def require_capacity(capacity: int) -> None:
    """Refuse an absurd number of recipients."""
    require_count("the number of recipients", capacity, MAX_CAPACITY)


def default_scheme(length: int, colluders: int) -> Scheme:
    """Gauss-Legendre biases, the hard and soft decoders, and the exact certificate."""
    return Scheme(length, colluders)


def paper_scheme(length: int, colluders: int, rule: Rule = "candidate") -> Scheme:
    """ZK-Trace's settings: arcsine biases, the symmetric score, and half the budget a tail."""
    return Scheme(length, colluders, "arcsine", (("symmetric", 1),), (1, 1), rule)


def linear_scheme(length: int) -> Scheme:
    """Fair bits and the soft decoder, for a carrier whose positions colluders cannot tell apart.

    Three colluders who can act on single positions defeat it.
    """
    return Scheme(length, colluders=8, law="uniform", decoders=(("soft", 1),))


def bias_law(scheme: Scheme) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The numerators that a bias may have, ascending, and the integer weight of each."""
    if scheme.law == "arcsine":
        return _arcsine(scheme.colluders)
    return gauss_legendre(1 if scheme.law == "uniform" else (scheme.coalition + 1) // 2)


@lru_cache
def gauss_legendre(count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Nuida's law: p = (1 + x) / 2 at each node x, in proportion to weight / sqrt(1 - x^2)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    odds = weights / np.sqrt(1 - nodes**2)
    numerators = np.rint((1 + nodes) / 2 * BIAS_UNIT)
    return numerators.astype(np.int64), np.rint(odds / odds.sum() * 2**32).astype(np.int64)


@lru_cache(maxsize=4)
def _arcsine(colluders: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Tardos's density 1 / sqrt(p (1 - p)) on [d, 1 - d], with d = 1 / (300 c)."""
    least = -(-BIAS_UNIT // (300 * colluders))
    numerators = np.arange(least, BIAS_UNIT - least + 1, dtype=np.int64)
    # IEEE 754 fixes both the root and the quotient, so every machine gets these integers.
    return numerators, (2.0**32 / np.sqrt(numerators * (BIAS_UNIT - numerators))).astype(np.int64)


class Code:
    """The secret biases p and rows X of one carrier, with X[slot, j] ~ Bernoulli(p[j])."""

    def __init__(self, scheme: Scheme, key: bytes) -> None:
        self.scheme = scheme
        numerators, weights = bias_law(scheme)
        edges = np.cumsum(weights).astype(np.uint64)
        draws = keystream(derive(key, "code", "biases"), 8 * scheme.length).view("<u8") % edges[-1]
        self.numerators = numerators[np.searchsorted(edges, draws, "right")].astype(np.uint16)
        self._row_key = derive(key, "code", "rows")
        self.biases: Biases = self.numerators / BIAS_UNIT
        self.biases.flags.writeable = False

    def row(self, slot: int) -> NDArray[np.uint8]:
        """The bits that the recipient in `slot` gets."""
        row: NDArray[np.uint8] = self.rows([slot])[0]
        return row

    def rows(self, slots: Slots) -> NDArray[np.uint8]:
        """The rows of `slots`, as one matrix."""
        length = self.scheme.length
        blocks = [draws[:, :length] < self.numerators for draws in self.draws(slots)]
        return np.concatenate([np.empty((0, length), np.bool_), *blocks]).view(np.uint8)

    def draws(self, slots: Slots) -> Iterator[NDArray[np.uint16]]:
        """The rows' keystream, a few rows at a time. Each array is overwritten by the next.

        It is AES-CTR from the counter slot * 2^64. Slots are scattered, so the counter blocks are
        laid out here and one cipher encrypts them all.
        """
        slots = as_slots(slots)
        width = -(-2 * self.scheme.length // AES.block_size)
        height = max(1, min(len(slots), _BLOCK_BYTES // (width * AES.block_size)))
        counters = np.empty((height, width, 2), ">u8")
        counters[:, :, 1] = np.arange(width)
        stream = np.empty((height, width * AES.block_size // 2), "<u2")
        cipher = AES.new(self._row_key, AES.MODE_ECB)
        for start in range(0, len(slots), height):
            some = slots[start : start + height].astype(">u8")
            counters[: len(some), :, 0] = some[:, None]
            draws = stream[: len(some)]
            cipher.encrypt(counters[: len(some)].data.cast("B"), output=draws.data.cast("B"))
            yield draws


def as_slots(slots: Slots) -> NDArray[np.int64]:
    """A slot is any whole number from 0 to 2^63 - 1."""
    array = np.asarray(slots)
    whole = array.dtype.kind in "iu" or not array.size
    if array.ndim != 1 or not whole or (array.astype(np.int64) < 0).any():
        raise MalformedInput("slots must be a list of whole numbers from 0 to 2^63 - 1")
    return array.astype(np.int64, copy=False)
