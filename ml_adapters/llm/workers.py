"""Run requests side by side, on threads that cannot keep the process from ending.

Those of a `ThreadPoolExecutor` are joined at exit, so a server that stalls would outlast Ctrl-C.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")

_GRACE_SECONDS = 10

_log = logging.getLogger("zkcred")


@contextmanager
def in_parallel(
    jobs: Sequence[Callable[[], Result]], threads: int
) -> Iterator[Iterator[Future[Result]]]:
    """Yield the jobs' futures as they end. Once the block is left, no other job starts."""
    futures: list[Future[Result]] = [Future() for _ in jobs]
    waiting: SimpleQueue[int] = SimpleQueue()
    for number in range(len(jobs)):
        waiting.put(number)

    def work() -> None:
        with suppress(Empty):
            while True:
                number = waiting.get_nowait()
                _run(jobs[number], futures[number])

    try:
        for _ in range(min(threads, len(jobs))):
            Thread(target=work, daemon=True).start()
        yield as_completed(futures)
    finally:
        for future in futures:
            future.cancel()
        if running := [future for future in futures if future.running()]:
            _log.info("Waiting up to %d seconds for the answers under way.", _GRACE_SECONDS)
            wait(running, _GRACE_SECONDS)


def _run(job: Callable[[], Result], future: Future[Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
