"""A suspect ONNX graph in a process of its own, with a bound on its total time and its memory.

A graph is a program. It can loop for ever or fill the memory, even while it is being loaded.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, cast

from ml_adapters.blackbox import graph_runner
from tracing.formats.limits import Limits, remedy
from zkcred.arrays import Array
from zkcred.errors import UnsupportedModel

_PYTHON_ERROR = b"Traceback (most recent call last)"
_PATIENCE = 10  # a busy machine may take this many times as long as the graph's time
_SHORTEST_WAIT = 0.05  # seconds


class GraphProcess:
    """`seconds` is the time that the graph has left, and `memory` the bytes that it may hold."""

    def __init__(self, path: Path, features: bool, limits: Limits) -> None:
        self._path, self._limits = path, limits
        self.seconds, self.memory = float(limits.max_graph_seconds), limits.max_graph_bytes
        command = [sys.executable, "-P", graph_runner.__file__, str(path)]
        resources = contextlib.ExitStack()
        self.close = weakref.finalize(self, resources.close)
        self._log = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            [*command, "features" if features else "outputs"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        resources.callback(_end, self._process)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        try:
            graph_runner.receive(self._replies)  # starting Python is not the graph's time
        except EOFError:
            raise self._why_it_ended() from None

    def ask(
        self, request: dict[str, Any], arrays: Sequence[Array] = ()
    ) -> tuple[dict[str, Any], list[Array]]:
        used, answered = self._stopwatch(), threading.Event()
        watcher = threading.Thread(target=self._watch, args=(used, answered), daemon=True)
        watcher.start()
        try:
            bounds = {"seconds": _PATIENCE * self.seconds, "memory": self.memory}
            graph_runner.send(self._requests, request | bounds, arrays)
            reply, outputs = graph_runner.receive(self._replies)
        except (EOFError, OSError):
            reply, outputs = None, []
        finally:
            answered.set()
            watcher.join()
            self.seconds -= used()
        if self.seconds <= 0:
            raise self._over("time", "max_graph_seconds")
        if reply is None:
            raise self._why_it_ended()
        if reply.get("out_of_memory"):
            raise self._over("memory", "max_graph_bytes")
        if "failure" in reply:
            raise self._cannot_run(reply["failure"])
        return reply, outputs

    def _stopwatch(self) -> Callable[[], float]:
        """Gives the seconds used from now on. Waiting for a busy processor hardly counts."""
        started, worked_before = time.monotonic(), _processor_seconds(self._process.pid)

        def used() -> float:
            passed, worked = time.monotonic() - started, _processor_seconds(self._process.pid)
            if worked is None or worked_before is None:
                return passed
            return min(passed, max(worked - worked_before, passed / _PATIENCE))

        return used

    def _watch(self, used: Callable[[], float], answered: threading.Event) -> None:
        """End the process if its time is up before it has answered."""
        left = self.seconds
        while not answered.wait(min(max(left, _SHORTEST_WAIT), threading.TIMEOUT_MAX)):
            left = self.seconds - used()
            if left <= 0:
                self._process.kill()
                return

    def _cannot_run(self, reason: str) -> UnsupportedModel:
        return UnsupportedModel(f"{self._path} cannot be run ({reason})")

    def _over(self, what: str, field: str) -> UnsupportedModel:
        more = remedy(field, f"over {getattr(self._limits, field)}")
        return self._cannot_run(
            f"its graph needs more {what} than it may have; to allow it, {more}"
        )

    def _why_it_ended(self) -> Exception:
        self._process.wait()
        self._log.seek(0)
        log = self._log.read(1 << 16)
        if b"bad_alloc" in log or b"MemoryError" in log:
            return self._over("memory", "max_graph_bytes")
        if _PYTHON_ERROR in log:  # a bug of ours must not pass for the graph's fault
            return RuntimeError(f"the graph's process failed:\n{log.decode(errors='replace')}")
        return self._cannot_run(f"onnxruntime crashed, with status {self._process.returncode}")


def _processor_seconds(process: int) -> float | None:
    """What a process has used, in all its threads. Only Linux tells."""
    if sys.platform != "linux":
        return None
    try:
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(OSError), process:  # closes its pipes, and waits for it
        pass
