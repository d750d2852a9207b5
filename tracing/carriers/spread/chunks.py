"""Work through a matrix in chunks of whole rows, on several cores if it is large."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba

Result = TypeVar("Result")

_CHUNK = 1 << 16  # weights handled at a time, so that the scratch arrays stay in the L2 cache
_CHUNKS_PER_THREAD = 12  # fewer would not pay for starting it
_MOST_THREADS = 4  # more would wait for the interpreter's lock between chunks


def chunks(shape: tuple[int, int]) -> list[slice]:
    height = max(1, _CHUNK // shape[1])
    return [slice(top, top + height) for top in range(0, shape[0], height)]


def map_chunks(work: Callable[[Sequence[slice]], Result], shape: tuple[int, int]) -> list[Result]:
    """Give each thread an unbroken share of the chunks. NUMBA_NUM_THREADS limits the threads."""
    every = chunks(shape)
    threads = min(len(every) // _CHUNKS_PER_THREAD, _MOST_THREADS, numba.config.NUMBA_NUM_THREADS)
    if threads < 2:
        return [work(every)]
    size = -(-len(every) // threads)
    shares = [every[first : first + size] for first in range(0, len(every), size)]
    with ThreadPoolExecutor(threads - 1) as pool:  # a pool that lived on would not survive a fork
        others = pool.map(work, shares[1:])
        return [work(shares[0]), *others]
