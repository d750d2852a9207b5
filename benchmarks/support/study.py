"""ZK-Trace's setting: a pretrained classifier that ten stations go on training, and its methods.

Every method trains on cross-entropy through `federated`, and accuracy is top-1 on a
class-balanced test set. The paper trains and tests on five-way episodes, which are easier.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Cell, Row, Settings
from benchmarks.support import data, networks
from benchmarks.support.data import Dataset, Split
from benchmarks.support.federated import Schedule, Server, federate, load, shards, state_of
from ml_adapters.gnss.stations import simulated_images
from tracing import attacks
from zkcred.arrays import Model

CLIENTS = 10
SKEW = 2.0
GNSS, CIFAR = DATASETS = ("GNSS", "CIFAR-10")
SCALE_NOTE = (
    "GNSS signals are simulated; the paper's are recorded. The quick preset trains a CNN with "
    "4,184 BatchNorm scales on 10,000 samples, for 20 rounds of 5 steps. The full preset has the "
    "paper's ResNet-18, with 4,800 scales, and its 100 rounds of 25 steps."
)


@dataclass(frozen=True)
class Scale:
    pretraining: float  # epochs
    schedule: Schedule
    steps: int  # for each client in each round, however much data it has
    snapshots: int  # of simulated GNSS training data


QUICK = Scale(3, Schedule(20, batch=32), steps=5, snapshots=10_000)
FULL = Scale(200, Schedule(100, batch=100, rate=0.001), steps=25, snapshots=80_000)


class Study(ExitStack):
    """One data set and seed. Methods that run in the same study see the same batches."""

    def __init__(self, dataset: Dataset, seed: int, settings: Settings, scale: Scale) -> None:
        super().__init__()
        self.data, self.seed, self.settings, self.scale = dataset, seed, settings, scale
        self.device = settings.device

    def untrained(self, seed: int) -> nn.Module:
        shape, classes = self.data.shape, self.data.classes
        if self.settings.preset == "quick":
            return networks.build("many-scales", shape, classes, seed).to(self.device)
        from benchmarks.support.pretrained import ResNet18

        torch.manual_seed(seed)
        model = ResNet18(classes)
        model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)  # for 32 by 32 inputs
        return model.to(self.device)

    def module(self, state: Model) -> nn.Module:
        return networks.place(load(self.untrained(0), state), self.device).eval()

    def accuracy(self, state: Model) -> float:
        return networks.accuracy(self.module(state), self.data.test, self.device)

    @cached_property
    def pool(self) -> Split:
        """What the server and the attackers train on: all training data, with classes balanced."""
        return balanced(self.data.train, len(self.data.train), np.random.default_rng(self.seed))

    @cached_property
    def pretrained(self) -> Model:
        model, epochs = self.untrained(self.seed), self.scale.pretraining
        networks.train(model, self.pool, epochs=epochs, seed=self.seed, device=self.device)
        return state_of(model)

    def stations(self, clients: int = CLIENTS, skew: float = SKEW) -> list[Split]:
        return shards(self.data.train, clients, skew, self.seed)

    def run(
        self,
        server: Server,
        stations: Sequence[Split] | None = None,
        participation: float = 1,
        median: bool = False,
    ) -> None:
        """Federate. As with episodes, each round draws as much, class-balanced, at each station."""
        stations = stations or self.stations()
        schedule = replace(self.scale.schedule, participation=participation)
        model, random = self.module(self.pretrained), np.random.default_rng(self.seed)
        rounds = partial(
            federate,
            server=_Weighing(server, dict(enumerate(map(len, stations))), median),
            schedule=schedule,
            seed=self.seed,
            device=self.device,
            penalty=server.penalty if isinstance(server, Method) else None,
        )
        for round_ in range(schedule.rounds):
            drawn = [balanced(each, self.scale.steps * schedule.batch, random) for each in stations]
            next(rounds(model, drawn, start=round_))


class _Weighing(Server):
    """Weighs replies by all that their stations hold, or hands on only their median."""

    def __init__(self, server: Server, sizes: Mapping[int, int], median: bool) -> None:
        self._server, self._sizes, self._median = server, sizes, median

    def send(self, round_: int, client: int) -> Model:
        return self._server.send(round_, client)

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        if self._median:
            replies = {0: dict(attacks.median(list(replies.values())))}
        self._server.fold(round_, replies, self._sizes)


class Method(Server):
    """A way to mark a federation's models. This one leaves them unmarked."""

    label = "unmarked"

    def __init__(self, study: Study, clients: int = CLIENTS) -> None:
        super().__init__(study.pretrained)
        self.study, self.clients = study, clients

    def penalty(self, client: int, module: nn.Module) -> Tensor:
        """What a client adds to its loss."""
        return torch.zeros(())

    def copy(self, client: int) -> Model:
        """What a client is given at the end."""
        return self.state

    def mark(self, suspect: Model) -> float | None:
        """The method's own measure of the mark that all copies share, from 0 to 1."""
        return None

    def named(self, suspect: Model) -> set[int] | None:
        """Whom the method blames for `suspect`, or None if it cannot tell copies apart."""
        return None


Measure = Callable[[Study], Iterator[Row]]


def balanced(split: Split, count: int, random: np.random.Generator) -> Split:
    """Draw with replacement, so that every class that is present is as likely."""
    weights = 1 / np.bincount(split.y)[split.y]
    return split[random.choice(len(split), count, p=weights / weights.sum())]


def verdict(named: set[int] | None, guilty: Sequence[int]) -> Row:
    """As in the paper, a leak is traced if someone guilty is named, and nobody else is."""
    if named is None:
        return {}
    framed = bool(named - set(guilty))
    return {"traced": bool(named) and not framed, "framed": framed}


def counted(rows: Sequence[Row], column: str) -> str | None:
    values = [row[column] for row in rows if column in row]
    return f"{sum(values)} of {len(values)}" if values else None


def cells_of(
    measures: Mapping[str, Measure], settings: Settings, seeds: int, names: Sequence[str] = DATASETS
) -> dict[str, Cell]:
    """A cell for each measure, data set and seed. The full preset has at least ten seeds."""

    def rows(measure: Measure, name: str, seed: int) -> Iterator[Row]:
        scale = settings.pick(QUICK, FULL)
        dataset = _gnss(scale.snapshots) if name == GNSS else data.load("cifar10", settings.data)
        with Study(dataset, seed, settings, scale) as study:
            for row in measure(study):
                yield {"data": name, "seed": seed} | row

    return {
        f"{label}/{name}/{seed}": partial(rows, measure, name, seed)
        for label, measure in measures.items()
        for name in names
        for seed in range(1, 1 + settings.pick(seeds, max(seeds, 10)))
    }


@cache
def _gnss(snapshots: int) -> Dataset:
    parts = simulated_images(snapshots, 0), simulated_images(snapshots // 2, 1, balanced=True)
    return Dataset(*(Split(part.inputs, part.labels) for part in parts))
