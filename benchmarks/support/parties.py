"""An operator, an attacker and a registry, as the benchmarks of the PyTorch carriers share them."""

import copy
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from benchmarks.harness import Row, Settings
from benchmarks.harness.measures import grouped
from benchmarks.support import data, networks
from benchmarks.support.data import Split
from ml_adapters import pytorch
from tracing import Finding, Registry
from zkcred.errors import UnsupportedModel

DATASETS = ("fashion", "cifar10")
BUDGET = "1e-3"

_TIMES = ("release, s", "copy, s")


@dataclass(frozen=True)
class Parties:
    """Who holds which images. The attacker's are apart from all that the operator has seen."""

    training: Split
    operator: Split
    attacker: Split
    test: Split  # measures the copies
    unseen: Split  # measures the attacker's models
    epochs: int
    device: str

    @classmethod
    def of(cls, dataset: str, settings: Settings) -> "Parties":
        both = data.load(dataset, settings.data)
        train, test = both.train, both.test
        if dataset == "fashion":
            parts = train[:20_000], train[20_000:30_000], train[30_000:40_000]
            return cls(*parts, test, test, settings.pick(1, 4), settings.device)
        parts = _mirrored(train[:6000]), train[6000:10_000], _mirrored(test[:4000])
        return cls(*parts, test, test[4000:], settings.pick(2, 5), settings.device)

    def untrained(self, network: str, seed: int) -> nn.Module:
        return networks.place(networks.build(network, self.test.x.shape[1:], 10, seed), self.device)

    def trained(self, network: str, seed: int) -> nn.Module:
        model = self.untrained(network, seed)
        return networks.train(
            model, self.training, epochs=self.epochs, seed=seed, device=self.device
        )

    def accuracy(self, model: nn.Module, split: Split | None = None) -> float:
        return networks.accuracy(model, self.test if split is None else split, self.device)

    def hand_out(
        self, registry: Registry, base: nn.Module, names: Sequence[str], **options: Any
    ) -> tuple[dict[str, dict[str, Tensor]], Row]:
        """Release `base` as "v1" and issue every copy. The row says what that cost."""
        start = time.perf_counter()
        release = pytorch.release(
            registry, base, name="v1", inputs=self.operator.x, capacity=len(names), **options
        )
        released = time.perf_counter()
        copies = {name: release.issue(name) for name in names}
        times = released - start, (time.perf_counter() - released) / len(names)
        accuracy = self.accuracy(base)
        lost = [accuracy - self.accuracy(holding(base, each)) for each in copies.values()]
        return copies, {"base": accuracy, "costs": lost, **dict(zip(_TIMES, times, strict=True))}


@contextmanager
def fresh_registry(recipients: int) -> Iterator[tuple[Registry, list[str]]]:
    """A registry with a new key from the operating system, and the names on its roster."""
    with tempfile.TemporaryDirectory() as folder:
        registry = Registry.create(Path(folder, "registry"), total_budget="0.999")
        names = [f"recipient-{number}" for number in range(recipients)]
        registry.enroll_many(names)
        yield registry, names


def holding(model: nn.Module, *copies: Mapping[str, Tensor]) -> nn.Module:
    """A network like `model` with the weights of one copy, or with the average of several."""
    model = copy.deepcopy(model)
    model.load_state_dict(
        {name: sum(each[name] for each in copies) / len(copies) for name in copies[0]}
    )
    return model


def outcome(finding: Finding, guilty: Collection[str]) -> Row:
    """Whether a guilty recipient was certified, how strongly, and how many innocents were named."""
    scores = [entry.score for entry in finding.accused if entry.name in guilty]
    named = {entry.name for entry in (*finding.accused, *finding.leads)}
    return {
        "traced": bool(scores),
        "z": max(scores, default=None),
        "innocents": len(named - set(guilty)),
    }


def examine(registry: Registry, suspect: nn.Module, guilty: Collection[str]) -> Row:
    """The outcome of tracing a module. One that no carrier can read counts as a miss."""
    try:
        return outcome(pytorch.trace(registry, suspect, budget=BUDGET), guilty)
    except UnsupportedModel:
        return {"traced": False, "z": None, "innocents": 0}


def tally(rows: Sequence[Row], *keys: str) -> list[Row]:
    """Count the outcomes that agree on `keys`."""
    table = []
    for group, members in grouped([row for row in rows if "traced" in row], *keys):
        scores = [row["z"] for row in members if row["traced"]]
        line = group | {"certified": f"{len(scores)} of {len(members)}"}
        line["median z"] = float(np.median(scores)) if scores else None
        line["innocents named"] = sum(row["innocents"] for row in members)
        if accuracies := [row["accuracy"] for row in members if "accuracy" in row]:
            line["suspect's accuracy"] = float(np.mean(accuracies))
        table.append(line)
    return table


def costs(rows: Sequence[Row], *keys: str) -> list[Row]:
    """The points of test accuracy that copies lost, and the time that they took."""
    table = []
    for group, members in grouped([row for row in rows if "costs" in row], *keys):
        lost = np.concatenate([row["costs"] for row in members])
        line = group | {"releases": len(members), "copies": len(lost)}
        line["base accuracy"] = float(np.mean([row["base"] for row in members]))
        line["mean cost"] = float(lost.mean())
        line["worst release"] = max(float(np.mean(row["costs"])) for row in members)
        line["worst copy"] = float(lost.max())
        table.append(line | {k: float(np.median([row[k] for row in members])) for k in _TIMES})
    return table


def _mirrored(split: Split) -> Split:
    return Split(np.concatenate([split.x, split.x[..., ::-1]]), np.tile(split.y, 2))
