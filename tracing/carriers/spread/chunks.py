"""Work through a matrix in chunks of whole rows, on several cores if it is large."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from zkcred.threads import Job, Result, in_threads

# Weights handled at a time. With more, the scratch arrays would leave the caches. With fewer,
# threads would wait for the interpreter's lock between kernels.
_CHUNK = 1 << 18
_CHUNKS_PER_JOB = 4

# glibc hands freed memory back to the system until it has seen a block this large freed (see
# mallopt). Getting each tensor's scratch arrays anew would double the time to read a packed model.
np.empty(30 << 20, np.uint8)


def chunks(shape: tuple[int, int]) -> list[slice]:
    height = max(1, _CHUNK // shape[1])
    return [slice(top, top + height) for top in range(0, shape[0], height)]


def chunk_jobs(
    work: Callable[[Sequence[slice]], Result], shape: tuple[int, int]
) -> list[Job[Result]]:
    """`work` on each run of chunks. The runs are the same on any machine, so sums over them are."""
    every = chunks(shape)
    count = -(-len(every) // _CHUNKS_PER_JOB)
    runs = [every[len(every) * i // count : len(every) * (i + 1) // count] for i in range(count)]
    return [(partial(work, run), 4 * shape[0] * shape[1] // count) for run in runs]


def map_chunks(work: Callable[[Sequence[slice]], Result], shape: tuple[int, int]) -> list[Result]:
    jobs = chunk_jobs(work, shape)
    return list(in_threads(jobs)) if len(jobs) > 1 else [run() for run, _ in jobs]
