"""What marking every round costs in accuracy, and whom each kind of leak points to."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, paired_interval
from benchmarks.support.federated import Server, federate, load, shards, state_of
from benchmarks.support.marked_runs import (
    CLIENTS,
    NETWORKS,
    SCHEDULE,
    SKEW,
    MarkedServer,
    dataset,
    name_of,
    scratch_registry,
)
from benchmarks.support.networks import accuracy, build
from tracing import Registry


def measure(name: str, seed: int, settings: Settings) -> Iterator[Row]:
    data = dataset(name, settings)
    model = build(NETWORKS[name], data.shape, data.classes, seed)
    parts = shards(data.train, CLIENTS, SKEW, seed)
    schedule = settings.pick(replace(SCHEDULE, rounds=4, epochs=0.2), SCHEDULE)
    with scratch_registry() as registry:
        plain = Server(state_of(model))
        marked = MarkedServer(registry, state_of(model), CLIENTS, watched=3)
        for server in (plain, marked):
            for _ in federate(model, parts, server, schedule, seed=seed, device=settings.device):
                pass
        marked.federation.finish()
        finals = [marked.federation.dispatch(name_of(client)) for client in range(CLIENTS)]
        unmarked, base, *copies = (
            accuracy(load(model, state), data.test, settings.device)
            for state in (plain.state, marked.federation.base, *finals)
        )
        yield {"data": name, "unmarked": unmarked, "base": base, "copies": fmean(copies)}
        for client, copy in enumerate(finals):
            finding = registry.trace(copy)
            right = [entry.name for entry in finding.accused] == [name_of(client)]
            yield {"data": name, "leak": "final copy", "right": right and not finding.leads}
        yield from _leads(name, registry, marked, schedule.rounds)


def _leads(name: str, registry: Registry, server: MarkedServer, rounds: int) -> Iterator[Row]:
    cases = set()
    for round_ in range(rounds):
        trio = [(round_ + offset) % 3 for offset in range(3)]
        for leak, (members, suspect) in server.leaks(trio, round_).items():
            finding = registry.trace(suspect)
            if finding.case not in cases:  # a mean over all rounds is the same in each of them
                cases.add(finding.case)
                leads = {lead.name for lead in finding.leads}
                right = leads == set(map(name_of, members)) and not finding.accused
                yield {"data": name, "leak": leak, "right": right}


def accuracies(rows: list[Row]) -> Iterator[Row]:
    for name in NETWORKS:
        if runs := [row for row in rows if row["data"] == name and "unmarked" in row]:
            unmarked, base, copies = (
                [run[column] for run in runs] for column in ("unmarked", "base", "copies")
            )
            yield {
                "data": name,
                "seeds": len(runs),
                "unmarked": fmean(unmarked),
                "marked run's base, less unmarked": str(paired_interval(base, unmarked)),
                "final copies, less unmarked": str(paired_interval(copies, unmarked)),
            }


def verdicts(rows: list[Row]) -> Iterator[Row]:
    traced = Counter((row["leak"], row["data"]) for row in rows if "leak" in row)
    right = Counter((row["leak"], row["data"]) for row in rows if row.get("right"))
    for leak in dict.fromkeys(leak for leak, _ in traced):
        yield {"leak": leak} | {
            name: f"{right[leak, name]} of {traced[leak, name]}"
            for name in NETWORKS
            if traced[leak, name]
        }


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {
        f"{name} seed={seed}": partial(measure, name, seed, settings)
        for name in NETWORKS
        for seed in range(settings.pick(1, 5))
    }


EXPERIMENT = Experiment(
    "Federations: accuracy and leads",
    cells,
    [
        Table("Final accuracy, in points, with 95% intervals over paired seeds", accuracies),
        Table(
            "Leaks that named all who were behind them, and nobody else",
            verdicts,
            note="A final copy must be certified; every other leak must give leads.",
        ),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
