"""Tell whether a tensor that was stored is the one that was made, at the speed of memory.

Each block of 4 KB is compressed by NH (RFC 4418), twice, and BLAKE3 hashes what is left. NH's key
is drawn at random and never leaves the process. So any change, however regular, goes unnoticed
with a chance of at most 2^-64. Checksums mean nothing in another process, and are never stored.
"""

import secrets
from typing import TypeAlias

import numpy as np
from blake3 import blake3

from tracing.formats.model_file import raw_bytes
from tracing.models import dtype_name
from zkcred.arrays import Array
from zkcred.jit import kernel

Checksum: TypeAlias = tuple[str, tuple[int, ...], bytes]

_BLOCK = 4096  # bytes
_KEY = np.frombuffer(secrets.token_bytes(2 * _BLOCK), np.uint64).reshape(2, -1)


def checksum(array: Array) -> Checksum:
    data, hasher = raw_bytes(array).toreadonly(), blake3()
    whole = len(data) - len(data) % _BLOCK
    if whole:
        blocks = np.frombuffer(data[:whole], np.uint64).reshape(-1, _KEY.shape[1])
        hasher.update(_compressed(blocks, _KEY).tobytes())
    return dtype_name(array.dtype), array.shape, hasher.update(data[whole:]).digest()


@kernel
def _product(word: np.uint64, key: np.uint64) -> np.uint64:
    """Of the word's two halves, each added to that half of the key modulo 2^32."""
    half, low = np.uint64(32), np.uint64(0xFFFFFFFF)
    return ((word + key) & low) * (((word >> half) + (key >> half)) & low)


@kernel
def _compressed(blocks: Array, key: Array) -> Array:
    sums = np.empty((len(blocks), 2), np.uint64)
    for index in range(len(blocks)):
        words, first, second = blocks[index], np.uint64(0), np.uint64(0)
        for i in range(len(words)):
            first += _product(words[i], key[0, i])
            second += _product(words[i], key[1, i])
        sums[index, 0], sums[index, 1] = first, second
    return sums
