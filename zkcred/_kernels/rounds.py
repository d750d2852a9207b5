"""What prover and verifier share of spec/credential.md. Arrays have one row for each round."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zkcred._kernels.network import PITCH
from zkcred._kernels.shuffle import Lanes
from zkcred._kernels.simd import LANES
from zkcred._kernels.sparse import sparse_size
from zkcred._kernels.sponge import Indices, Sponge, Words, hash_rows
from zkcred.jit import kernel

Bytes: TypeAlias = NDArray[np.uint8]

# The hashes' tags. Given plain ints, Numba would compile a callee again for each value.
(
    MATRIX, WITNESS, MASTER, BLIND, SHUFFLE_SEED, MASK_SEED, SHUFFLE, MASK,
    COMMIT_0, COMMIT_1, COMMIT_2, COLUMN, CHALLENGE, TRITS,
) = map(np.int64, range(14))  # fmt: skip


class Shape(NamedTuple):
    samples: int
    dimension: int
    weight: int
    rounds: int
    rate: int  # in words


class Openings(NamedTuple):
    """All that a round commits to or may reveal, where t = sigma^-1(e) and z = v + t."""

    commitments: Words  # [3, rounds, words]
    masters: Words
    shuffle_seeds: Words
    mask_seeds: Words
    blinds: Words
    z: Words
    t: Words
    nothing: Words  # rows of no words


@kernel
def rows(count: int, words: int) -> Words:
    return np.zeros((count, words), np.uint64)


@kernel
def add(source: Words, target: Words) -> None:
    """Add over GF(2), as far as the shorter goes. Into zeros, this copies."""
    for i in range(min(len(source), len(target))):
        target[i] ^= source[i]


@kernel
def repeat(words: Words, count: int) -> Words:
    out = rows(count, len(words))
    for i in range(count):
        add(words, out[i])
    return out


@kernel
def workspace(shape: Shape, salt: Words) -> tuple[Sponge, Lanes, Lanes]:
    """A sponge, the sort's keys and a vector in lane form, aligned for the vector registers."""
    words, sponge = shape.samples // 32, 2 * 25  # in lines of LANES uint32
    height = sponge + words + PITCH * words
    raw = np.zeros(height * LANES + 16, np.uint32)
    skip = -np.intp(raw.ctypes.data) % 64 // 4
    state = raw[skip : skip + sponge * LANES].view(np.uint64).reshape(25, LANES)
    lines = raw[skip + sponge * LANES : skip + height * LANES].reshape(-1, LANES)
    return Sponge(state, salt, shape.rate), lines[words:], lines[:words]


@kernel
def openings(shape: Shape, hash_words: int) -> Openings:
    count, seed, vector = shape.rounds, hash_words // 2, shape.samples // 64
    return Openings(
        rows(3 * count, hash_words).reshape(3, count, hash_words),
        rows(count, seed),
        rows(count, seed),
        rows(count, seed),
        rows(count, seed),
        rows(count, vector),
        rows(count, vector),
        np.empty((count, 0), np.uint64),
    )


@kernel
def body_size(shape: Shape, hash_words: int, ends: Indices) -> tuple[int, int]:
    """How many words precede the sparse vectors, and how many bytes there are in all."""
    ones, zeros, twos = ends[0], ends[1] - ends[0], ends[2] - ends[1]
    words = 2 * hash_words * (1 + ones + twos) + 3 * hash_words // 2 * zeros
    words += ones * shape.samples // 64
    return words, 8 * words + twos * sparse_size(shape.samples, shape.weight)


@kernel
def transfer(opened: Openings, order: Indices, ends: Indices, words: Words, write: np.bool) -> None:
    """Copy every response but the sparse vectors into the proof's `words`, or out of them."""
    ones, zeros, twos = order[: ends[0]], order[ends[0] : ends[1]], order[ends[1] : ends[2]]
    at = 0
    for field, rounds in (
        (opened.commitments[2], zeros),
        (opened.masters, zeros),
        (opened.commitments[1], ones),
        (opened.shuffle_seeds, ones),
        (opened.blinds, ones),
        (opened.z, ones),
        (opened.commitments[0], twos),
        (opened.mask_seeds, twos),
        (opened.blinds, twos),
    ):
        for i in rounds:
            for word in range(field.shape[1]):
                if write:
                    words[np.uintp(at)] = field[np.uintp(i), word]
                else:
                    field[np.uintp(i), word] = words[np.uintp(at)]
                at += 1


@kernel
def expand_matrix(shape: Shape, sponge: Sponge, seed: Words) -> Words:
    """Row j of the result is column j of B."""
    columns = rows(shape.dimension, (shape.samples - shape.dimension) // 64)
    nothing = np.empty((shape.dimension, 0), np.uint64)
    seeded = Sponge(sponge.state, seed, sponge.rate)
    hash_rows(seeded, MATRIX, np.arange(shape.dimension), nothing, nothing, columns)
    return columns


@kernel
def expand_masters(sponge: Sponge, rounds: Indices, opened: Openings) -> None:
    hash_rows(sponge, SHUFFLE_SEED, rounds, opened.masters, opened.nothing, opened.shuffle_seeds)
    hash_rows(sponge, MASK_SEED, rounds, opened.masters, opened.nothing, opened.mask_seeds)


@kernel
def challenge_for(sponge: Sponge, statement: Words, opened: Openings) -> Words:
    """The three columns of commitments are hashed side by side, and then joined."""
    three, one = np.arange(3), np.arange(1)
    columns, challenge = rows(len(three), len(statement)), rows(len(one), len(statement))
    hash_rows(sponge, COLUMN, three, opened.commitments.reshape(3, -1), opened.nothing, columns)
    hash_rows(sponge, CHALLENGE, one, statement.reshape(1, -1), columns.reshape(1, -1), challenge)
    return challenge.reshape(-1)


@kernel
def rounds_by_trit(sponge: Sponge, challenge: Words, count: int) -> tuple[Indices, Indices]:
    """Draw each round's challenge, uniform by rejection: pairs of bits, skipping 3.

    Returns the rounds that drew 1, then 0, then 2, then 1 again, so that those of any two
    challenges are a slice; and where each of the four parts ends.
    """
    trits, found, first = np.empty(count, np.intp), 0, np.arange(1)
    counter, block = np.zeros((1, 1), np.uint64), np.empty((1, 16), np.uint64)
    while found < count:
        hash_rows(sponge, TRITS, first, challenge.reshape(1, -1), counter, block)
        counter[0, 0] += np.uint64(1)
        for pair in range(32 * block.size):
            if found < count:
                trits[found] = np.intp(block[0, pair >> 5]) >> (2 * pair & 63) & 3
                found += trits[found] != 3
    order, ends, found = np.empty(2 * count + 1, np.intp), np.empty(4, np.intp), 0
    for part, wanted in enumerate((1, 0, 2, 1)):
        for i in range(count):
            order[found] = i
            found += trits[i] == wanted
        ends[part] = found
    return order[:found], ends
