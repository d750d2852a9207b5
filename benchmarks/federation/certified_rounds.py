"""What certified rounds cost in accuracy and time, and which leaks of a round they certify."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import fmean

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, paired_interval
from benchmarks.harness.measures import grouped
from benchmarks.support.data import Dataset
from benchmarks.support.federated import Schedule, Server, average, federate, load, shards, state_of
from benchmarks.support.marked_runs import SKEW, MarkedServer, dataset, name_of, scratch_registry
from benchmarks.support.networks import accuracy, build
from tracing import Registry, attacks
from tracing.federation import update_of
from zkcred.arrays import Model

NETWORK = "tiny"
SCHEDULE = Schedule(rounds=20, epochs=1, batch=32, rate=0.02)
SAMPLES = {"fashion": 10_000, "simulated": 6_000}


class NoiseMeter(MarkedServer):
    """Notes how far each round's step strays from the plain mean, in units of one update."""

    def __init__(self, registry: Registry, state: Model, clients: int) -> None:
        super().__init__(registry, state, clients, watched=3, certify_rounds=True)
        self._out: dict[int, Model] = {}
        self.strays: list[float] = []

    def send(self, round_: int, client: int) -> Model:
        self._out[client] = super().send(round_, client)
        return self._out[client]

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        before = self.federation.base
        super().fold(round_, replies, sizes)
        updates = {client: update_of(replies[client], self._out[client]) for client in replies}
        stray = update_of(update_of(self.federation.base, before), average(updates, sizes))
        self.strays.append(_norm(stray) / fmean(map(_norm, updates.values())))


def _norm(model: Model) -> float:
    return math.sqrt(sum(float((tensor**2).sum()) for tensor in model.values()))


def measure(name: str, clients: int, seed: int, settings: Settings) -> Iterator[Row]:
    whole = dataset(name, settings)
    data = Dataset(whole.train[: SAMPLES[name]], whole.test)
    model = build(NETWORK, data.shape, data.classes, seed)
    parts, run = shards(data.train, clients, SKEW, seed), {"data": name, "clients": clients}
    schedule = settings.pick(Schedule(rounds=3, epochs=0.2), SCHEDULE)
    with scratch_registry() as registry:
        plain = Server(state_of(model))
        marked = NoiseMeter(registry, state_of(model), clients)
        for _ in federate(model, parts, plain, schedule, seed=seed, device=settings.device):
            pass
        for _ in federate(model, parts, marked, schedule, seed=seed, device=settings.device):
            pass
        unmarked, base = (
            accuracy(load(model, state), data.test, settings.device)
            for state in (plain.state, marked.federation.base)
        )
        yield run | {"unmarked": unmarked, "base": base, "stray": fmean(marked.strays)}
        for round_ in range(schedule.rounds) if clients <= 10 else (0, schedule.rounds - 1):
            for row in _leaks(registry, marked, round_):
                yield run | row
        copies = list(marked.sent[0].values())
        for count in (3, 10, 20):
            leak = f"a client's mean over its last {count} rounds"
            yield run | _traced(registry, leak, [0], attacks.average(copies[-count:]))


def _leaks(registry: Registry, server: MarkedServer, round_: int) -> Iterator[Row]:
    client = round_ % 3
    copy = server.sent[client][round_]
    yield _traced(registry, "as sent", [client], copy)
    yield _traced(registry, "locally trained", [client], server.trained[client][round_])
    for bits in (8, 4):
        yield _traced(registry, f"int{bits}", [client], attacks.quantised(copy, bits))
    trio = attacks.average([sent[round_] for sent in server.sent])
    yield _traced(registry, "average of three", [0, 1, 2], trio)


def _traced(registry: Registry, leak: str, members: list[int], suspect: Model) -> Row:
    finding, guilty = registry.trace(suspect), set(map(name_of, members))
    certified = {entry.name for entry in finding.accused}
    return {
        "leak": leak,
        "certified": certified == guilty,
        "named": certified | {lead.name for lead in finding.leads} == guilty,
        "innocents": len(certified - guilty),
        "scores": [(entry.score, entry.threshold) for entry in finding.accused],
    }


def accuracies(rows: list[Row]) -> Iterator[Row]:
    for keys, runs in grouped((row for row in rows if "unmarked" in row), "data", "clients"):
        unmarked, base = ([run[column] for run in runs] for column in ("unmarked", "base"))
        yield keys | {
            "seeds": len(runs),
            "unmarked": fmean(unmarked),
            "certified rounds, less unmarked": str(paired_interval(base, unmarked)),
            "noise, in updates": fmean(run["stray"] for run in runs),
        }


def verdicts(rows: list[Row]) -> Iterator[Row]:
    for keys, leaks in grouped(rows, "clients", "leak"):
        scores = [pair for leak in leaks for pair in leak["scores"]]
        yield keys | {
            "all certified": f"{sum(leak['certified'] for leak in leaks)} of {len(leaks)}",
            "all named": sum(leak["named"] for leak in leaks),
            "innocents certified": sum(leak["innocents"] for leak in leaks),
            "lowest score": min((score for score, _ in scores), default=None),
            "highest threshold": max((threshold for _, threshold in scores), default=None),
        }


def cells(settings: Settings) -> Mapping[str, Cell]:
    runs = [(name, 10, seed) for seed in range(settings.pick(1, 5)) for name in SAMPLES]
    runs += [("fashion", 100, seed) for seed in range(settings.pick(0, 2))]
    return {
        f"{name} clients={clients} seed={seed}": partial(measure, name, clients, seed, settings)
        for name, clients, seed in runs
    }


EXPERIMENT = Experiment(
    "Certified rounds: accuracy and certificates",
    cells,
    [
        Table("Final accuracy, in points, with 95% intervals over paired seeds", accuracies),
        Table("Leaks of every round", verdicts),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
