"""Each copy of `issue --all`, against BLAKE3 on the same bytes, and copying and syncing the file.

A batch is as many copies as fill 4 GB, and at most 40. Its time includes all that it prepares,
and the command's includes its start-up.
"""

import os
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from blake3 import blake3

import tracing
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, time_calls
from benchmarks.support.processes import watched_python
from benchmarks.weights.spread_speed import MODELS
from zkcred.outputs import sync

_BATCH_BYTES, _MOST_COPIES = 4e9, 40


def _wall_and_user(call: Callable[[], object]) -> tuple[float, float]:
    began, before = time.perf_counter(), os.times()
    call()
    wall, after = time.perf_counter() - began, os.times()
    return wall, after.user + after.children_user - before.user - before.children_user


def _measure(name: str, repeats: int) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        base, folder, out = (Path(scratch, each) for each in ("base", "registry", "out"))
        tracing.write_model(MODELS[name](), None, base)
        size = base.stat().st_size
        count = min(_MOST_COPIES, round(_BATCH_BYTES / size))
        runs, peaks = defaultdict(list), []

        def copy_and_sync() -> None:
            for number in range(count):
                sync(shutil.copyfile(base, out / str(number)))

        def by_command() -> None:
            words = ("issue", folder, "v1", "--all", "-o", out)
            peaks.append(watched_python("-m", "zkcred_cli", *words)[0]["peak MB"])

        for _ in range(repeats):
            for way in ("copy and sync", "Python", "command"):
                registry = tracing.Registry.create(folder)  # new, so that every copy is logged
                registry.enroll_many([f"recipient-{number}" for number in range(count)])
                call: Callable[[], object] = copy_and_sync
                if way != "copy and sync":
                    release = registry.release(tracing.open_model(base), name="v1")
                    release.issue("recipient-0")  # loads the kernels
                    call = partial(release.save_all, out) if way == "Python" else by_command
                out.mkdir()
                os.sync()
                runs[way].append(_wall_and_user(call))
                shutil.rmtree(out)
                shutil.rmtree(folder)
        hashing = time_calls({"": partial(blake3, base.read_bytes())})[""].cpu_min
    copying = statistics.median(wall for wall, _ in runs.pop("copy and sync")) / count
    for way, times in runs.items():
        wall, user = (statistics.median(each) / count for each in zip(*times, strict=True))
        yield {
            "model": name,
            "MB": round(size / 1e6),
            "copies": count,
            "through": way,
            "BLAKE3, ms": 1e3 * hashing,
            "user CPU, ms": 1e3 * user,
            "over BLAKE3": user / hashing,
            "copy and sync, ms": 1e3 * copying,
            "wall, ms": 1e3 * wall,
            "over copy and sync": wall / copying,
            "peak MB": max(peaks) if way == "command" else None,
        }


def _cells(settings: Settings) -> dict[str, Cell]:
    return {name: partial(_measure, name, settings.pick(2, 7)) for name in MODELS}


EXPERIMENT = Experiment("Speed of a batch", _cells, [Table(note="Medians, for each copy.")])

if __name__ == "__main__":
    main(EXPERIMENT)
