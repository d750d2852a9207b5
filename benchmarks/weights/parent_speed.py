"""Time and peak memory of a trace with a parent, beside a plain trace of the same leak.

The command line runs on made-up checkpoints, and needs about 22 GB in the temporary folder. The
calls from Python run on the real SmolLM2, with no start-up to hide their difference.
"""

import json
import shutil
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.fine_tunes import fine_tune
from benchmarks.support.handouts import RECIPIENTS, handout
from benchmarks.support.processes import watched_python
from benchmarks.weights.streaming import LAYERS, make_checkpoint
from tracing import attacks, open_model
from tracing.formats import write_model
from zkcred.arrays import Array

zkcred = partial(watched_python, "-m", "zkcred_cli")


def write_parent(base: Path, path: Path) -> None:
    """The base, less an update of rank 48 to each matrix."""
    rng = np.random.default_rng(1)

    def untuned(_: str, weights: Array) -> Array:
        up, down = (rng.standard_normal((side, 48), np.float32) for side in weights.shape)
        return weights - (up * np.float32(2e-4)) @ down.T

    with open_model(base) as model:
        write_model(attacks.weights.changed(model, untuned), None, path)


def command_line(size: str, repeats: int) -> list[Row]:
    runs: dict[str, list[dict[str, float]]] = defaultdict(list)
    names = [f"recipient-{index}" for index in range(repeats)]
    with TemporaryDirectory() as scratch:
        base, registry, copy = (Path(scratch, name) for name in ("base", "registry", "copy"))
        parent = Path(scratch, "parent.safetensors")
        make_checkpoint(base, LAYERS[size])
        write_parent(base, parent)
        zkcred("init", registry)
        zkcred("enroll", registry, *(f"--name={name}" for name in names))
        zkcred("release", registry, base, "--name=v1")
        shutil.rmtree(base)
        for name in names:
            zkcred("issue", registry, "v1", "--to", name, "-o", copy)
            stored = "with a stored parent" if runs else "with a new parent"
            for step, options in (("plain", ()), (stored, ("--parent", parent))):
                cost, finding = zkcred("trace", registry, copy, "--json", *options)
                if [entry["name"] for entry in json.loads(finding)["accused"]] != [name]:
                    raise RuntimeError(f"the copy of {name} was not traced: {finding}")
                runs[step].append(cost)
            shutil.rmtree(copy)
    return _best(f"{size}, command line", runs)


def from_python(repeats: int) -> list[Row]:
    tuned, runs = fine_tune("SmolLM2"), defaultdict(list)
    with handout(tuned.base) as out:
        for name in RECIPIENTS[:repeats]:
            copy = dict(out.copy(name))
            stored = "with a stored parent" if runs else "with a new parent"
            for step, parent in (("plain", None), (stored, tuned.parent)):
                wall, cpu = time.perf_counter(), time.process_time()
                out.registry.trace(copy, parent=parent)
                spent = {"wall s": time.perf_counter() - wall, "CPU s": time.process_time() - cpu}
                runs[step].append(spent)
    return _best("SmolLM2, Python", runs)


def _best(model: str, runs: dict[str, list[dict[str, float]]]) -> list[Row]:
    rows = []
    for step, costs in runs.items():
        least = {clock: min(cost[clock] for cost in costs) for clock in ("wall s", "CPU s")}
        plain = min(cost["wall s"] for cost in runs["plain"])
        peak = max(cost.get("peak MB", 0) for cost in costs) or None
        rows.append(
            {"model": model, "trace": step, **least, "over plain": least["wall s"] / plain}
            | {"peak MB": peak}
        )
    return rows


def cells(settings: Settings) -> dict[str, Cell]:
    repeats = settings.pick(2, 5)
    found: dict[str, Cell] = {size: partial(command_line, size, repeats) for size in LAYERS}
    return found | {"SmolLM2": partial(from_python, 2 * repeats)}


EXPERIMENT = Experiment(
    "Tracing with a parent", cells, [Table(note="Least time and highest peak of the runs.")]
)

if __name__ == "__main__":
    main(EXPERIMENT)
