"""The model digest: BLAKE3 over tensors, whatever file, order or memory layout held them."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from blake3 import blake3

from zkcred.arrays import Array, ModelLike, as_model
from zkcred.threads import map_tensors, threads_per_model

_PIECE_BYTES = 1 << 22
_SMALLEST_SPLIT = 1 << 25  # bytes of a tensor that is hashed on several cores


def tensor_digest(array: Array) -> bytes:
    """Hash a tensor's little-endian C-order bytes, then its shape and dtype name."""
    hasher = blake3(max_threads=threads_per_model() if array.nbytes > _SMALLEST_SPLIT else 1)
    for piece in _pieces(array):
        hasher.update(piece.reshape(-1).view(np.uint8).data)
    # After the data, so that the data stays aligned to BLAKE3's chunks, which is faster.
    return hasher.update(_trailer(array.dtype, array.shape)).digest()


def _pieces(array: Array) -> Iterator[Array]:
    """The array itself, or, where it must be reordered, copies of a few megabytes at a time."""
    swapped = array.dtype.byteorder == ">"
    if array.flags.c_contiguous and not swapped:
        yield array
    elif array.nbytes <= _PIECE_BYTES:
        yield np.ascontiguousarray(array, array.dtype.newbyteorder("<") if swapped else None)
    elif len(array) == 1:
        yield from _pieces(array[0])
    else:
        yield from _pieces(array[: len(array) // 2])
        yield from _pieces(array[len(array) // 2 :])


@lru_cache(maxsize=1024)
def _trailer(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    name = dtype.name.encode()
    return struct.pack(f"<{len(shape)}QQ{len(name)}sQ", *shape, len(shape), name, len(name))


class ModelHasher:
    """Builds a model's digest from its tensors, taken in any order."""

    def __init__(self) -> None:
        self._tensors: dict[bytes, bytes] = {}

    def add(self, name: str, array: Array) -> None:
        self._tensors[name.encode("utf-8", "surrogatepass")] = tensor_digest(array)

    def digest(self) -> bytes:
        hasher = blake3(derive_key_context="zkcred v1 model")
        for name in sorted(self._tensors):
            hasher.update(struct.pack("<Q", len(name)) + name + self._tensors[name])
        return hasher.digest()


def digest(state: ModelLike) -> bytes:
    """Return the 32-byte digest of any mapping of names to arrays or tensors."""
    hasher = ModelHasher()
    map_tensors(hasher.add, as_model(state))
    return hasher.digest()
