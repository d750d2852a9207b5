"""Share work that releases the interpreter's lock among the cores, keeping its results in order."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeAlias, TypeVar

from zkcred.arrays import Array, Model

Result = TypeVar("Result")
# What to run, and the bytes that it works through.
Job: TypeAlias = tuple[Callable[[], Result], int]

_MOST_THREADS = 4  # more would wait for the interpreter's lock, or for memory
_SMALLEST_SHARED = 1 << 18  # bytes; below this, handing a job over costs more than it saves
_MOST_BYTES_AHEAD = 1 << 25
_MOST_JOBS_AHEAD = 32


def usable_cores() -> int:
    """The cores that this process may run on, or NUMBA_NUM_THREADS if that is set."""
    limit = os.environ.get("NUMBA_NUM_THREADS", "")
    if limit.isdecimal():
        return max(1, int(limit))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_per_model() -> int:
    return min(usable_cores(), _MOST_THREADS)


def in_threads(jobs: Iterable[Job[Result]]) -> Generator[Result, None, None]:
    """Each job's result. Only the calling thread iterates over `jobs`, so that may read any model.

    It keeps only a little ahead of the results, which bounds the memory that jobs hold.
    """
    threads = threads_per_model()
    ahead: deque[Job[Result]] = deque()
    bytes_ahead = 0
    with ThreadPoolExecutor(threads) as pool:  # a pool that lived on would not survive a fork
        for run, nbytes in jobs:
            shared = threads > 1 and nbytes >= _SMALLEST_SHARED
            ahead.append((pool.submit(run).result if shared else run, nbytes))
            bytes_ahead += nbytes
            del run  # before the next job's tensors are read
            while bytes_ahead > _MOST_BYTES_AHEAD or len(ahead) > _MOST_JOBS_AHEAD:
                bytes_ahead -= ahead[0][1]
                yield ahead.popleft()[0]()
        for result, _ in ahead:
            yield result()


def map_tensors(work: Callable[[str, Array], Result], model: Model) -> list[Result]:
    """`work(name, tensor)` for each of the model's tensors, which is fetched once."""

    def job(name: str) -> Job[Result]:
        tensor = model[name]
        return partial(work, name, tensor), tensor.nbytes

    return list(in_threads(map(job, model)))
