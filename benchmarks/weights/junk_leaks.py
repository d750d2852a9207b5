"""Time and peak memory of `zkcred trace` on a true copy beside junk, with the default limits."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import junk
from benchmarks.support.processes import watched_python
from benchmarks.support.registries import seeded_registry, small_model
from ml_adapters import pytorch
from tracing import write_model

_LEAKS = {"no junk": lambda copy, path: write_model(copy, None, path), **junk.LEAKS}


def _release(folder: Path) -> dict[str, object]:
    """Bob's copy of a release that has probes too, so that a suspect's graph is run."""
    base = {name: torch.tensor(array) for name, array in small_model().items()}
    layers = [torch.nn.Linear(*weight.shape[::-1]) for weight in list(base.values())[::2]]
    module = torch.nn.Sequential(*layers)
    module.load_state_dict({name.removeprefix("layers."): base[name] for name in base})
    registry = seeded_registry(folder, 0)
    registry.enroll_many(["alice", "bob"])
    inputs = np.random.default_rng(0).normal(size=(3000, 20)).astype(np.float32)
    return pytorch.release(registry, module, name="v1", inputs=inputs, students=0).issue("bob")


def measure() -> list[Row]:
    rows = []
    with TemporaryDirectory() as scratch:
        registry = Path(scratch, "registry")
        copy = {name: np.asarray(tensor) for name, tensor in _release(registry).items()}
        for number, (name, write) in enumerate(_LEAKS.items()):
            leak = Path(scratch, str(number))
            write(copy, leak)
            try:
                used, output = watched_python("-m", "zkcred_cli", "trace", registry, leak, "--json")
            finally:
                junk.remove_deep_folder(leak)
            named = {entry["name"] for entry in json.loads(output)["accused"]}
            rows.append({"junk": name, "names its owner alone": named == {"bob"}, **used})
    return rows


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {"all": measure}


EXPERIMENT = Experiment("Junk beside a true copy", cells, [Table()])

if __name__ == "__main__":
    main(EXPERIMENT)
