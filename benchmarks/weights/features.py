"""Every step of the main job, through Python and the command line, on models of all shapes.

Python's times are those of a warm process. The commands' are whole, start-up included.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.torch import load_file, save_file

import tracing
import zkcred
from benchmarks.harness import Cell, Experiment, Plot, Row, Settings, Table, main
from benchmarks.support import pretrained
from benchmarks.weights.spread_speed import synthetic
from tracing import attacks
from zkcred.arrays import Model
from zkcred.outputs import staged

_NAMES = ["alice", "bob", "carol"]


class Clock:
    def __init__(self) -> None:
        self.least: dict[str, float] = defaultdict(lambda: np.inf)

    @contextmanager
    def __call__(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.least[step] = min(self.least[step], time.perf_counter() - start)


def _perceptron() -> Model:
    sizes = {"fc1": (64, 784), "fc2": (10, 64)}
    layers = {name: synthetic(1, shape, np.float32)["layer.0"] for name, shape in sizes.items()}
    return {f"{name}.weight": weight for name, weight in layers.items()}


def _disguise(copies: list[Path], path: Path) -> None:
    """An int8 average of the copies, with every name lost and the order reversed."""
    leak = attacks.quantised(attacks.average([tracing.open_model(copy) for copy in copies]), 8)
    tracing.write_model([leak[name] for name in reversed(list(leak))], None, path)


def _require(names: list[str], expected: list[str]) -> None:
    if sorted(names) != expected:
        raise RuntimeError(f"the leak of {expected} was traced to {names}")


def _in_python(base: Path, folder: Path, clock: Clock) -> None:
    key, registry = zkcred.SecretKey.generate(), tracing.Registry.create(folder / "reg")
    registry.enroll_many(_NAMES)
    copies, leak = [folder / f"{name}.safetensors" for name in _NAMES[:2]], folder / "leak"
    with clock("load and save"), staged(folder / "plain") as draft:
        save_file(load_file(base), draft)
    with clock("prove"):
        proof = key.prove(zkcred.digest(tracing.open_model(base)))
    with clock("verify"):
        key.public_key.verify(proof, zkcred.digest(tracing.open_model(base)))
    with clock("release"):
        release = registry.release(tracing.open_model(base), name="v1")
    for copy in copies:
        with clock("issue"):
            release.save(copy.stem, copy)
    with clock("trace"):
        finding = registry.trace(tracing.open_model(copies[0], suspect=True))
    _require([entry.name for entry in finding.accused], _NAMES[:1])
    _disguise(copies, leak)
    with clock("trace, disguised"):
        finding = registry.trace(tracing.open_model(leak, suspect=True))
    _require([entry.name for entry in finding.accused], _NAMES[:2])
    with clock("evidence"):
        registry.evidence(finding.case, folder / "evidence")
    with clock("judge"):
        suspect = tracing.open_model(leak, suspect=True)
        tracing.judge(folder / "evidence", suspect, head=registry.head())


def _by_commands(base: Path, folder: Path, clock: Clock) -> None:
    def run(step: str, line: str) -> str:
        words = [str(base) if word == "BASE" else word for word in line.split()]
        with clock(step):
            command = [sys.executable, "-m", "zkcred_cli", *words]
            return subprocess.check_output(command, cwd=folder, text=True)

    for line in ("keygen alice", "init reg", "enroll reg alice.pub --name bob --name carol"):
        run("set up", line)
    run("prove", "prove --key alice.key --model BASE -o proof")
    run("verify", "verify --public alice.pub --model BASE proof")
    run("release", "release reg BASE --name v1")
    for name in _NAMES[:2]:
        run("issue", f"issue reg v1 --to {name} -o {name}.safetensors")
    run("trace", "trace reg alice.safetensors")
    _disguise([folder / f"{name}.safetensors" for name in _NAMES[:2]], folder / "leak")
    finding = json.loads(run("trace, disguised", "trace reg leak --json"))
    _require([entry["name"] for entry in finding["accused"]], _NAMES[:2])
    run("evidence", f"evidence reg {finding['case']} -o evidence")
    run("judge", f"judge evidence --suspect leak --head {run('set up', 'head reg')}")
    del clock.least["set up"]


def _measure(name: str, build: Callable[[], Model], repeats: int) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        base = Path(scratch, "base.safetensors")
        tracing.write_model(build(), None, base)
        for way, job in {"Python": _in_python, "command": _by_commands}.items():
            clock = Clock()
            for _ in range(repeats):
                with TemporaryDirectory(dir=scratch) as folder:
                    job(base, Path(folder), clock)
            size = round(base.stat().st_size / 1e6, 1)
            yield {"model": name, "MB": size, "through": way, **clock.least}


def _cells(settings: Settings) -> dict[str, Cell]:
    hub = ("microsoft/resnet-50", "openai/whisper-tiny", "google-t5/t5-small")
    models: dict[str, Callable[[], Model]] = {
        "50k-parameter MLP": _perceptron,
        **{name: partial(pretrained.weights, name) for name in hub},
        "4,000 tiny tensors": partial(synthetic, 4000, (16, 32), np.float32),
        "one huge tensor": partial(synthetic, 1, (12_000, 10_000), np.float32),
    }
    return {
        name: partial(_measure, name, build, settings.pick(2, 5)) for name, build in models.items()
    }


EXPERIMENT = Experiment(
    "The main job, step by step",
    _cells,
    [
        Table(
            plot=Plot(x="MB", y="trace", by="through", log="xy"),
            note="Least wall time in seconds. The disguised leak is an int8 average of two "
            "copies, with its names lost and its tensors in reverse order.",
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
