import threading
from functools import partial

import numpy as np
import pytest

import zkcred
from zkcred.threads import in_threads


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")


def test_large_jobs_run_at_once_and_their_results_keep_their_order():
    together = threading.Barrier(3, timeout=60)

    def meet(number):
        together.wait()
        return number

    assert list(in_threads((partial(meet, n), 1 << 20) for n in range(9))) == list(range(9))


def test_small_jobs_stay_in_the_calling_thread():
    assert set(in_threads([(threading.get_ident, 100)] * 100)) == {threading.get_ident()}


def test_no_job_is_prepared_while_a_huge_one_runs():
    sizes = iter([1 << 30] * 3)
    next(in_threads((int, size) for size in sizes))
    assert len(list(sizes)) == 2


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(in_threads([(lambda: 1 / 0, 1 << 20)]))


def test_threads_change_no_digest(monkeypatch):
    model = {str(size): np.arange(size) for size in (5, 100_000, 5_000_000, 200_000)}
    shared = zkcred.digest(model)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert zkcred.digest(model) == shared
