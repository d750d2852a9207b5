"""The real process, stopped by a signal at a chosen moment."""

import signal
import subprocess
import sys

import pytest

from tests.registries import seeded_registry, small_model
from tracing.registry.batches import _copies_at_once

# Sends the signal when an audit event first holds some text.
STOPPED = """
import os, signal, sys
from zkcred_cli.__main__ import run

number, moment, in_finaliser = int(sys.argv.pop(1)), sys.argv.pop(1), sys.argv.pop(1) == "True"
moments = [moment]
signal.signal(number, signal.SIG_DFL)  # tests that run in the background inherit SIG_IGN

class Garbage:
    def __del__(self):
        os.kill(os.getpid(), number)

def watch(event, arguments):
    if event in ("import", "open") and moments and moments[0] in str(arguments[0]):
        moments.pop()
        if in_finaliser:
            Garbage()
            while True:
                pass
        os.kill(os.getpid(), number)

sys.addaudithook(watch)
run()
"""


def stopped(number, moment, *command, in_finaliser=False):
    arguments = map(str, (int(number), moment, in_finaliser, *command))
    call = [sys.executable, "-c", STOPPED, *arguments]
    return subprocess.run(call, capture_output=True, text=True, timeout=120, check=False)


@pytest.fixture
def registry(tmp_path):
    registry = seeded_registry(tmp_path / "reg")
    registry.release(small_model(), name="v1")
    return registry


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_draft_and_has_its_own_status(tmp_path, number):
    result = stopped(number, "secret.key", "init", tmp_path / "new")
    assert (result.returncode, result.stderr) == (128 + number, f"Interrupted by {number.name}.\n")
    assert not list((tmp_path / "new").iterdir())


@pytest.mark.parametrize("cores", [1, 3])
def test_sigterm_in_a_batch_leaves_only_whole_copies(registry, tmp_path, monkeypatch, cores):
    monkeypatch.setenv("NUMBA_NUM_THREADS", str(cores))
    assert _copies_at_once(registry.get_release("v1")) == cores
    registry.enroll_many(["alice", "bob", "carol", "dave"])
    out = tmp_path / "out"
    result = stopped(signal.SIGTERM, "carol.safe", "issue", registry.path, "v1", "--all", "-o", out)
    left = sorted(path.stem for path in out.iterdir())
    assert (result.returncode, "dave" in left) == (143, False)
    assert list(registry.get_release("v1").save_all(out).kept) == left


def test_sigterm_removes_a_draft_that_holds_the_key_and_the_base(registry, tmp_path):
    result = stopped(signal.SIGTERM, ".safetensors", "backup", registry.path, "-o", tmp_path / "b")
    assert result.returncode == 143
    assert list(tmp_path.iterdir()) == [registry.path]


@pytest.mark.parametrize("in_finaliser", [False, True])
@pytest.mark.parametrize("module", ["click", "numpy"])
def test_ctrl_c_during_start_up_gives_no_traceback(module, in_finaliser):
    result = stopped(signal.SIGINT, module, "head", "reg", in_finaliser=in_finaliser)
    assert (result.returncode, result.stderr) == (130, "Interrupted by SIGINT.\n")
