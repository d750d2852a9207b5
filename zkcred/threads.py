"""Share work that releases the interpreter's lock among the cores, keeping its results in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias, TypeVar

from zkcred.arrays import Array, Model

Result = TypeVar("Result")
# What to run, and the bytes that it works through.
Job: TypeAlias = tuple[Callable[[], Result], int]

_MOST_THREADS = 4  # more would wait for the interpreter's lock, or for memory
_SMALLEST_SHARED = 1 << 17  # bytes; below this, handing a job over costs more than it saves
_MOST_BYTES_AHEAD = 1 << 25
_MOST_JOBS_AHEAD = 32

_share = threading.local()  # `cores`, in a thread that `sharing_pool` started


def usable_cores() -> int:
    """This thread's share of the cores that the process may run on, or of NUMBA_NUM_THREADS."""
    if hasattr(_share, "cores"):
        return int(_share.cores)
    limit = os.environ.get("NUMBA_NUM_THREADS", "")
    if limit.isdecimal():
        return max(1, int(limit))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def sharing_pool(threads: int, cores_each: int = 1) -> ThreadPoolExecutor:
    """A pool whose jobs start no more threads than `cores_each` can run. Close it after use.

    A pool that lived on would not survive a fork.
    """
    return _LastingPool(threads, initializer=partial(setattr, _share, "cores", cores_each))


class _LastingPool(ThreadPoolExecutor):
    """Python's pools refuse work once the main thread has ended. Then the caller does the job."""

    def submit(self, job: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        try:
            return super().submit(job, *args, **kwargs)
        except RuntimeError as error:
            if "after interpreter shutdown" not in str(error):  # the job may be queued already
                raise
        done: Future[Result] = Future()
        try:
            done.set_result(job(*args, **kwargs))
        except Exception as error:
            done.set_exception(error)
        return done


def threads_per_model() -> int:
    return min(usable_cores(), _MOST_THREADS)


def in_threads(jobs: Iterable[Job[Result]]) -> Generator[Result, None, None]:
    """Each job's result. Only the calling thread iterates over `jobs`, so that may read any model.

    It keeps only a little ahead of the results, which bounds the memory that jobs hold.
    """
    threads = threads_per_model()
    ahead: deque[Job[Result]] = deque()
    bytes_ahead = 0
    with sharing_pool(threads) as pool:
        for run, nbytes in jobs:
            # A huge job stays here too, where it has every core for its own parts.
            shared = threads > 1 and _SMALLEST_SHARED <= nbytes <= _MOST_BYTES_AHEAD
            # Putting a job off helps only while other threads have work.
            most_jobs = _MOST_JOBS_AHEAD if shared or ahead else 0
            ahead.append((pool.submit(run).result if shared else run, nbytes))
            bytes_ahead += nbytes
            del run  # before the next job's tensors are read
            while bytes_ahead > _MOST_BYTES_AHEAD or len(ahead) > most_jobs:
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
