"""What each command takes on a model of 4 MB, which is mostly its start-up."""

import json
import os
from collections.abc import Mapping
from contextlib import chdir
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.processes import watched_python

LATER_RUNS = 5


def run_commands() -> dict[str, float]:
    """CPU seconds of each, from making a registry in this folder to opening a sealed copy."""
    np.savez("model.npz", *np.random.default_rng(0).standard_normal((4, 512, 512), np.float32))
    seconds: dict[str, float] = {}

    def zkcred(line: str, name: str = "") -> str:
        cost, output = watched_python("-m", "zkcred_cli", *line.split())
        seconds[name or line.split()[0]] = cost["CPU s"]
        return output

    zkcred("--help")
    zkcred("init reg")
    zkcred("keygen alice")
    zkcred("enroll reg alice.pub --name bob")
    registry = json.loads(zkcred("status reg --json"))["registry"]
    zkcred("prove --key alice.key --model model.npz -o proof")
    zkcred("verify --public alice.pub --model model.npz proof")
    zkcred("release reg model.npz --name v1")
    zkcred("issue reg v1 --to bob -o bob.npz")
    head = zkcred("head reg")
    case = json.loads(zkcred("trace reg bob.npz --json"))["case"]
    zkcred(f"evidence reg {case} -o evidence")
    zkcred(f"judge evidence --suspect bob.npz --head {head}")
    zkcred(f"request --key alice.key --registry {registry} --release v1 -o request")
    zkcred("issue reg v1 --request request -o package", "issue --request")
    zkcred("unseal package --key alice.key --request request -o alice.npz")
    return seconds


def measure() -> list[Row]:
    runs = []
    with (
        TemporaryDirectory() as scratch,
        patch.dict(os.environ, NUMBA_CACHE_DIR=scratch, ZKCRED_STATE_DIR=scratch),
    ):
        for _ in range(1 + LATER_RUNS):
            with TemporaryDirectory() as folder, chdir(folder):
                runs.append(run_commands())
    first, *later = runs
    return [
        {"command": name, "first run s": first[name], "later s": min(run[name] for run in later)}
        for name in first
    ]


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {"commands": measure}


EXPERIMENT = Experiment(
    "Start-up",
    cells,
    [Table(note="CPU time. A first run compiles the kernels that no command above it needed.")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
