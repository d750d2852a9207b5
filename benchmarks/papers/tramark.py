"""TraMark on Fashion-MNIST: as published, with coded triggers, and beside our black-box default."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

import tracing
from benchmarks.harness import Cell, Experiment, Plot, Row, Settings, Table, interval, main, mean_by
from benchmarks.support import data, networks
from benchmarks.support.federated import Schedule, Server, federate, load, shards, state_of
from ml_adapters import blackbox
from ml_adapters.pytorch.releases import release
from ml_adapters.pytorch.tramark import ClassTriggers, CodedTriggers, TraMark
from tracing import attacks
from tracing.carriers.interface import Observed
from zkcred.arrays import Array, Model, as_model

CLIENTS = [str(client) for client in range(10)]
SKEWS = {"IID": math.inf, "Dirichlet 0.5": 0.5}
PUBLISHED, CODED = "TraMark, here", "TraMark with coded triggers"
OURS = {"ours, default max_cost": 0.01, "ours, max_cost=0.0025": 0.0025}
SWEEPS: Row = {"region": (0.005, 0.05), "triggers": (50, 200), "warm_up": (0.0, 0.7)}
QUERIES = 1000  # as many as TraMark's verification takes: 100 for each client
SERVERS = 10_000  # training images that no client gets: the server's unlabelled inputs

Copies = Mapping[str, Model]
Verifier = Callable[[Copies], Row]


@dataclass(frozen=True)
class Run:
    """One federation. The last three fields are TraMark's, at the paper's defaults."""

    settings: Settings
    split: str
    seed: int
    region: float = 0.01
    triggers: int = 100
    warm_up: float = 0.5

    @property
    def fashion(self) -> data.Dataset:
        return data.load("fashion", self.settings.data)

    @property
    def schedule(self) -> Schedule:
        return self.settings.pick(Schedule(24, epochs=0.25, rate=0.03), Schedule(50, epochs=5))

    def network(self) -> nn.Module:
        return networks.build(
            self.settings.pick("cnn", "tramark"), self.fashion.shape, 10, self.seed
        )

    def clients(self) -> list[data.Split]:
        return shards(self.fashion.train[SERVERS:], len(CLIENTS), SKEWS[self.split], self.seed)

    def rounds(self, server: Server, start: int = 0) -> Iterator[object]:
        options: Row = {"seed": self.seed, "device": self.settings.device, "start": start}
        return federate(self.network(), self.clients(), server, self.schedule, **options)

    def accuracy(self, states: Copies, images: int | None = None) -> float:
        test, network = self.fashion.test[:images], self.network()
        return fmean(
            networks.accuracy(load(network, state), test, self.settings.device)
            for state in states.values()
        )


class Serving(Server):
    def __init__(self, tramark: TraMark) -> None:
        self.tramark = tramark

    def send(self, round_: int, client: int) -> Model:
        return self.tramark.dispatch(str(client))

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        self.tramark.fold({str(c): replies[c] for c in replies}, {str(c): sizes[c] for c in sizes})


@lru_cache(maxsize=1)
def unmarked(settings: Settings, split: str, seed: int) -> list[Model]:
    """Plain FedAvg's state before each round and after the last. It is TraMark's warm-up too."""
    run = Run(settings, split, seed)
    server = Server(state_of(run.network()))
    return [server.state, *(server.state for _ in run.rounds(server))]


def with_tramark(run: Run, triggers: ClassTriggers | CodedTriggers, region: float | None) -> Copies:
    start = round(run.warm_up * run.schedule.rounds)
    module = load(run.network(), unmarked(run.settings, run.split, run.seed)[start])
    module = networks.place(module, run.settings.device)
    server = TraMark(module, triggers, warm_up=0, region=region)
    for _ in run.rounds(Serving(server), start):
        pass
    server.finish()
    return {client: server.dispatch(client) for client in CLIENTS}


@contextmanager
def marked(run: Run, method: str) -> Iterator[tuple[Copies, Verifier]]:
    """The ten final copies, and the method's own way to tell whose they are."""
    if method == PUBLISHED:
        digits = data.load("mnist", run.settings.data)
        taught, unseen = (
            ClassTriggers({client: part.x[part.y == int(client)][:count] for client in CLIENTS})
            for part, count in ((digits.train, run.triggers), (digits.test, QUERIES // 10))
        )
        rate = partial(unseen.verification_rate, run.network(), device=run.settings.device)
        yield (
            with_tramark(run, taught, run.region),
            lambda copies: {"found": rate(copies), "wrong": 1 - rate(copies)},
        )
        return
    with tempfile.TemporaryDirectory() as folder:
        registry = tracing.Registry.create(Path(folder, "registry"))
        registry.enroll_many(CLIENTS)
        terms: Row = {
            "name": "final",
            "inputs": run.fashion.train.x[:SERVERS],
            "capacity": len(CLIENTS),
        }
        if method == CODED:
            copies = with_tramark(run, CodedTriggers(registry, **terms), None)
        else:
            module = load(run.network(), unmarked(run.settings, run.split, run.seed)[-1])
            # Reference students serve distilled suspects only, and there are none here.
            final = release(
                registry,
                networks.place(module, run.settings.device),
                max_cost=OURS[method],
                students=0,
                **terms,
            )
            copies = {client: as_model(final.issue(client)) for client in CLIENTS}
        yield copies, partial(certify, run, registry)


def certify(run: Run, registry: tracing.Registry, copies: Copies) -> Row:
    """Trace each copy through its top labels alone."""
    final, network = registry.get_release("final"), run.network()
    count = min(
        QUERIES, *(each.most_probes(Observed.LABELS) for _, each in final.probed_carriers())
    )

    def api(probes: Array) -> torch.Tensor:
        return networks.logits(network, probes, run.settings.device).argmax(1)

    found = wrong = 0
    for client, copy in copies.items():
        load(network, copy)
        finding = blackbox.trace(registry, api, release="final", count=count, labels=True)
        names = {entry.name for entry in finding.accused}
        found, wrong = found + (client in names), wrong + bool(names - {client})
    return {"found": found / len(copies), "wrong": wrong / len(copies)}


def attacked(run: Run, copies: Copies) -> Iterator[tuple[str, Copies]]:
    for share in (0.3, 0.5, 0.7, 0.9):
        yield (
            f"pruned {share:.0%}",
            {client: dict(attacks.pruned(copy, share)) for client, copy in copies.items()},
        )
    tuned, epochs = {}, run.settings.pick(1, 30)
    for (client, copy), own in zip(copies.items(), run.clients(), strict=True):
        network = load(run.network(), copy).to(run.settings.device)
        descent = torch.optim.SGD(network.parameters(), 0.01, 0.9)
        tuned[client] = state_of(
            networks.train(
                network, own, epochs=epochs, optimizer=descent, device=run.settings.device
            )
        )
    yield "fine-tuned", tuned


def measure(run: Run, method: str, *, attack: bool = False, swept: str | None = None) -> list[Row]:
    plain = run.accuracy({"": unmarked(run.settings, run.split, run.seed)[-1]})
    labels = {"method": method, "split": run.split, "seed": run.seed, "swept": swept}
    with marked(run, method) as (copies, verify):
        accuracy = run.accuracy(copies)
        rows = [
            labels
            | {"FedAvg": plain, "copies": accuracy, "cost": plain - accuracy}
            | verify(copies)
        ]
        for name, leaks in attacked(run, copies) if attack else ():
            rows.append(
                labels
                | {"attack": name, "copies": run.accuracy(leaks, run.settings.pick(1000, None))}
                | verify(leaks)
            )
    return rows


def cells(settings: Settings) -> dict[str, Cell]:
    work: dict[str, Cell] = {}
    for seed in range(1, 1 + settings.pick(3, 5)):
        for split in SKEWS:
            run, everything = Run(settings, split, seed), settings.pick(seed == 1, True)
            thorough = everything and split == "IID"
            for method in [PUBLISHED, *OURS, *[CODED] * settings.pick(thorough, True)]:
                work[f"{split}, seed {seed}: {method}"] = partial(
                    measure, run, method, attack=thorough
                )
            for name, values in SWEEPS.items() if thorough else ():
                for value in values:
                    varied, swept = replace(run, **{name: value}), f"{name} {value}"
                    work[f"{split}, seed {seed}: {swept}"] = partial(
                        measure, varied, PUBLISHED, swept=swept
                    )
    return work


def headline(rows: list[Row]) -> list[Row]:
    rows = [row for row in rows if not row["swept"] and "attack" not in row]
    means = mean_by(rows, "split", "method")
    for mean in means:
        same = (row for row in rows if all(row[key] == mean[key] for key in ("split", "method")))
        mean["cost, 95% interval"] = interval(row["cost"] for row in same)
    reported = [("IID", 92.60, 91.20, 0.9667), ("Dirichlet 0.5", 91.52, 91.31, 1.0)]
    return [
        {
            "split": split,
            "method": "TraMark, as its paper reports",
            "FedAvg": plain,
            "copies": copies,
            "cost": plain - copies,
            "found": found,
        }
        for split, plain, copies, found in reported
    ] + means


def sweeps(rows: list[Row]) -> list[Row]:
    seeds = {row["seed"] for row in rows if row["swept"]}
    return mean_by(
        (
            row | {"swept": row["swept"] or "defaults"}
            for row in rows
            if (row["method"], row["split"]) == (PUBLISHED, "IID")
            and row["seed"] in seeds
            and "attack" not in row
        ),
        "swept",
    )


EXPERIMENT = Experiment(
    "TraMark on Fashion-MNIST, ten clients",
    cells,
    [
        Table(
            "Accuracy and verification",
            headline,
            Plot("method", "cost", by="split"),
            "Accuracy and cost are in points. `found` is the share of copies traced to their owner "
            "from at most 1,000 top labels, and `wrong` the share on which another is named. "
            "TraMark takes the best score, with no bound; the others certify at a budget of 1e-6.",
        ),
        Table(
            "Pruning and fine-tuning, IID",
            lambda rows: mean_by((row for row in rows if "attack" in row), "attack", "method"),
            Plot("attack", "found", by="method"),
            "The paper reports a stable verification rate under 30% to 70% pruning and after 30 "
            "rounds of fine-tuning. Here each client fine-tunes on its own data.",
        ),
        Table(
            "Region, trigger count and warm-up, IID",
            sweeps,
            Plot("swept", "cost"),
            "The paper, averaged over its data sets, verifies 84%, 99% and 100% with regions of "
            "0.5%, 1% and 5%, and 54%, 99% and 100% with 50, 100 and 200 triggers. Without a "
            "warm-up it loses 4.7 more points. It trains at a fixed rate, and we, to a margin.",
        ),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
