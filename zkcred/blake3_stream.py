"""BLAKE3's keyed output as a seekable stream. Importing this module imports Numba.

The `blake3` package gives the same bytes, but without AVX-512 it makes one block at a time.
"""

import numpy as np
from numpy.typing import NDArray

from zkcred._kernels.blake3_blocks import BLOCK_BYTES, BLOCKS_AT_ONCE, fill_blocks


def stream_bytes(key: bytes, start: int, count: int) -> NDArray[np.uint8]:
    """`blake3(key=key).digest(count, seek=start)`."""
    key_words = np.frombuffer(key, "<u4").reshape(8)
    first, skipped = divmod(start, BLOCK_BYTES)
    needed = skipped + count
    out = np.empty(needed + -needed % (BLOCK_BYTES * BLOCKS_AT_ONCE), np.uint8)
    fill_blocks(key_words, first, out.view(np.uint32))
    return out[skipped:needed]
