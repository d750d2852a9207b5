"""Blocks of BLAKE3's extendable output for a key and the empty message, one in each lane."""

import numpy as np
from numpy.typing import NDArray

from zkcred._kernels.simd import VECTOR_BITS, Emitter, Memory, Value, vector_code
from zkcred.jit import kernel

BLOCK_BYTES = 64
BLOCKS_AT_ONCE = VECTOR_BITS // 32

_WORDS = 16  # in a block
_ROUNDS = 7
_IV = (0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A)
_FLAGS = 1 | 2 | 8 | 16  # CHUNK_START, CHUNK_END, ROOT and KEYED_HASH
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))


def _rotate_right(word: Value, by: int) -> Value:
    return word >> by | word << (32 - by)


def _round(v: list[Value]) -> None:
    """The message is empty, so there are no words of it to add."""
    for quarters in (_COLUMNS, _DIAGONALS):
        for first, second in ((16, 12), (8, 7)):
            for a, b, c, d in quarters:
                v[a] += v[b]
                v[d] = _rotate_right(v[d] ^ v[a], first)
                v[c] += v[d]
                v[b] = _rotate_right(v[b] ^ v[c], second)


def _interleaved(vectors: list[Value]) -> Value:
    """One long vector: lane 0 of each vector, then lane 1 of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    even, odd = _interleaved(vectors[::2]), _interleaved(vectors[1::2])
    lanes = BLOCKS_AT_ONCE * len(vectors) // 2
    return even.pick([lane + side for lane in range(lanes) for side in (0, lanes)], odd)


@vector_code
def _compress(code: Emitter, key: Memory, counters: Memory, out: Memory, at: Value) -> None:
    keys = [key.broadcast(index, BLOCKS_AT_ONCE) for index in range(8)]
    fixed = [code.constant(32, [word] * BLOCKS_AT_ONCE) for word in (*_IV, 0, _FLAGS)]
    counter = counters.load(0, BLOCKS_AT_ONCE)
    v = [*keys, *fixed[:4], counter.resize(32), (counter >> 32).resize(32), *fixed[4:]]
    for _ in range(_ROUNDS):
        _round(v)
    words = [v[i] ^ v[i + 8] for i in range(8)] + [v[i + 8] ^ keys[i] for i in range(8)]
    out.store(at, _interleaved(words))


@kernel
def fill_blocks(key: NDArray[np.uint32], first: int, out: NDArray[np.uint32]) -> None:
    """Write the blocks from number `first`. `out` holds a multiple of BLOCKS_AT_ONCE of them."""
    counters = np.arange(first, first + BLOCKS_AT_ONCE)
    for at in range(0, len(out), _WORDS * BLOCKS_AT_ONCE):
        _compress(key, counters, out, at)
        counters += BLOCKS_AT_ONCE
