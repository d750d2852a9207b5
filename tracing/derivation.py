"""One-way key derivation, and the keystream behind every row, coefficient and position."""

import struct

import numpy as np
from blake3 import blake3
from Crypto.Cipher import AES
from numpy.typing import NDArray

KEY_BYTES = 32


def derive(key: bytes, *labels: str | int) -> bytes:
    """BLAKE3 keyed with `key`, over each label's length (u64 LE) and UTF-8 text.

    An integer label is its decimal digits. A derived key reveals nothing of `key` or its siblings.
    """
    hasher = blake3(key=key)
    for label in labels:
        text = str(label).encode("utf-8", "surrogatepass")
        hasher.update(struct.pack("<Q", len(text)) + text)
    return hasher.digest()


def keystream(key: bytes, size: int, offset: int = 0) -> NDArray[np.uint8]:
    """Bytes [offset, offset + size) of AES-256-CTR with a 128-bit big-endian counter from zero."""
    block, skip = divmod(offset, AES.block_size)
    stream = np.zeros(skip + size, np.uint8)
    cipher = AES.new(key, AES.MODE_CTR, nonce=b"", initial_value=block)
    cipher.encrypt(stream.data, output=stream.data)
    return stream[skip:]
