"""TurboSHAKE (RFC 9861) on LANES messages at once. Messages and outputs are whole 64-bit words.

Every hash of a proof is XOF(salt || LE32(index) || LE32(tag) || data), with D = 0x1F.
"""

from functools import reduce
from operator import xor
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zkcred._kernels.simd import LANES, VECTOR_BITS, Emitter, Memory, Value, vector_code
from zkcred.jit import kernel

Words: TypeAlias = NDArray[np.uint64]
Indices: TypeAlias = NDArray[np.intp]

_ROUNDS = 12


class Sponge(NamedTuple):
    state: Words  # [25, LANES]
    salt: Words
    rate: int  # in words


def _keccak_tables() -> tuple[Words, list[int]]:
    """The last round constants, and the rotation offsets, derived as in FIPS 202."""
    constants, register = [0] * 24, 1
    for step in range(24):
        for j in range(7):
            constants[step] |= (register & 1) << (2**j - 1)
            register = (register << 1) ^ (0x171 if register & 0x80 else 0)
    offsets, x, y = [0] * 25, 1, 0
    for t in range(24):
        offsets[x + 5 * y] = (t + 1) * (t + 2) // 2 % 64
        x, y = y, (2 * x + 3 * y) % 5
    return np.array(constants[-_ROUNDS:], np.uint64), offsets


_CONSTANTS, _ROTATIONS = _keccak_tables()


def _rotate(word: Value, by: int) -> Value:
    return word << by | word >> (64 - by) if by else word


def _round(a: list[Value], constant: Value) -> list[Value]:
    parity = [reduce(xor, a[x::5]) for x in range(5)]
    theta = [parity[x - 1] ^ _rotate(parity[x - 4], 1) for x in range(5)]
    out = []
    for y in range(5):  # one output row at a time keeps register pressure low
        sources = [(x + 3 * y) % 5 + 5 * x for x in range(5)]
        row = [_rotate(a[i] ^ theta[i % 5], _ROTATIONS[i]) for i in sources]
        out += [row[x] ^ (~row[x - 4] & row[x - 3]) for x in range(5)]
    return [out[0] ^ constant, *out[1:]]


@vector_code
def _keccak(code: Emitter, state: Memory, count: Value, constants: Memory, rounds: Value) -> None:
    width = VECTOR_BITS // 64
    code.align_stack()  # AVX2 has 16 registers for the 25 words
    with code.loop(count, width) as lane:
        words = [state.load(lane + i * LANES, width) for i in range(25)]
        with code.loop(rounds, carried=words) as step:
            words[:] = _round(words, constants.broadcast(step, width))
        for i, word in enumerate(words):
            state.store(lane + i * LANES, word)


@kernel
def permute(state: Words, count: int) -> None:
    """Apply Keccak-p[1600, 12] to at least the first `count` lanes."""
    _keccak(state, count, _CONSTANTS, _ROUNDS)


@kernel
def absorb(sponge: Sponge, tag: np.int64, indices: Indices, left: Words, right: Words) -> None:
    """Start a hash of left[i] || right[i] in a lane for each i in `indices`; permute to squeeze."""
    state, salt, rate = sponge
    count, at = len(indices), len(salt) + 1
    for word in range(25):
        for lane in range(LANES):
            state[word, lane] = salt[word] if word < len(salt) else np.uint64(0)
    for lane in range(count):
        state[at - 1, lane] = indices[lane] | tag << 32
    for data in (left, right):
        for word in range(data.shape[1]):
            for lane in range(count):
                state[np.uintp(at), lane] ^= data[np.uintp(indices[lane]), word]
            at += 1
            if at == rate:
                permute(state, count)
                at = 0
    for lane in range(LANES):
        state[at, lane] ^= np.uint64(0x1F)
        state[rate - 1, lane] ^= np.uint64(1 << 63)


@kernel
def hash_rows(
    sponge: Sponge, tag: np.int64, indices: Indices, left: Words, right: Words, out: Words
) -> None:
    """For each i in `indices`, fill out[i] with the hash of left[i] || right[i] under index i."""
    state, _, rate = sponge
    for first in range(0, len(indices), LANES):
        batch = indices[first : first + LANES]
        absorb(sponge, tag, batch, left, right)
        for start in range(0, out.shape[1], rate):
            permute(state, len(batch))
            for word in range(min(rate, out.shape[1] - start)):
                for lane in range(len(batch)):
                    out[np.uintp(batch[lane]), np.uintp(start + word)] = state[word, lane]
