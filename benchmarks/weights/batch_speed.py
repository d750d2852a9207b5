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
        base, out = Path(scratch, "base.safetensors"), Path(scratch, "out")
        tracing.write_model(MODELS[name](), None, base)
        size = base.stat().st_size
        count = min(_MOST_COPIES, round(_BATCH_BYTES / size))
        registry = tracing.Registry.create(Path(scratch, "registry"))
        registry.enroll_many([f"recipient-{number}" for number in range(count)])
        runs, peaks = defaultdict(list), []

        def copy_and_sync(_: str) -> None:
            for number in range(count):
                sync(shutil.copyfile(base, out / str(number)))

        def by_command(release: str) -> None:
            words = ("issue", registry.path, release, "--all", "-o", out)
            peaks.append(watched_python("-m", "zkcred_cli", *words)[0]["peak MB"])

        ways = {
            "copy and sync": copy_and_sync,
            "Python": lambda release: registry.get_release(release).save_all(out),
            "command": by_command,
        }
        for turn in range(repeats):
            for way, call in ways.items():
                release = f"{way} {turn}"  # a new one, so that every copy has to be logged
                if call is not copy_and_sync:
                    registry.release(tracing.open_model(base), name=release)
                out.mkdir()
                os.sync()
                runs[way].append(_wall_and_user(partial(call, release)))
                shutil.rmtree(out)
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
