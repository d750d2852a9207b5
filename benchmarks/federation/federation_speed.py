"""What marking and folding add to a round on Fashion-MNIST, and a long run's disk and trace."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, time_calls
from benchmarks.support.federated import Server, federate, shards, state_of
from benchmarks.support.marked_runs import (
    CLIENTS,
    NETWORKS,
    SCHEDULE,
    SKEW,
    MarkedServer,
    dataset,
    scratch_registry,
)
from benchmarks.support.networks import build
from zkcred.arrays import Array, Model


class Timed(Server):
    """Another server, and its seconds in each round: by the clock, with fsync, and of CPU time."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.seconds = np.zeros((SCHEDULE.rounds, 2))

    def send(self, round_: int, client: int) -> Model:
        start = _clocks()
        copy = self._server.send(round_, client)
        self.seconds[round_] += _clocks() - start
        return copy

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        start = _clocks()
        self._server.fold(round_, replies, sizes)
        self.seconds[round_] += _clocks() - start


def _clocks() -> Array:
    return np.array([time.perf_counter(), time.process_time()])


def overhead(settings: Settings, rounds: int = 4) -> Iterator[Row]:
    """Plain and marked rounds take turns. The first of each is a warm-up."""
    data = dataset("fashion", settings)
    model = build(NETWORKS["fashion"], data.shape, data.classes)
    parts, schedule = shards(data.train, CLIENTS, SKEW), replace(SCHEDULE, rounds=rounds)
    with scratch_registry() as registry, scratch_registry() as other:
        servers = {
            "plain": Timed(Server(state_of(model))),
            "marked": Timed(MarkedServer(registry, state_of(model), CLIENTS)),
            "certified": Timed(MarkedServer(other, state_of(model), CLIENTS, certify_rounds=True)),
        }
        runs = {
            name: partial(next, federate(model, parts, server, schedule, device=settings.device))
            for name, server in servers.items()
        }
        plain = time_calls(runs, repeats=rounds - 1)["plain"]
    taken = {name: np.median(server.seconds[1:rounds], axis=0) for name, server in servers.items()}
    for name in ("marked", "certified"):
        wall, cpu = (taken[name] - taken["plain"]).tolist()
        yield {
            "rounds are": name,
            "unmarked round, CPU s": plain.cpu_median,
            "added, CPU ms": 1e3 * cpu,
            "added, %": 100 * cpu / plain.cpu_median,
            "by the clock, %": 100 * wall / plain.wall_median,
        }


def long_run(network: str, rounds: int) -> Iterator[Row]:
    """Clients add a random step in place of training, which changes neither time nor disk."""
    state, random = state_of(build(network, (1, 28, 28), 10)), np.random.default_rng(0)
    size = sum(tensor.nbytes for tensor in state.values())
    sizes, seconds = dict.fromkeys(range(CLIENTS), 1), []
    with scratch_registry() as registry:
        server = MarkedServer(registry, state, CLIENTS)
        for round_ in range(rounds):
            step = {n: 2e-4 * random.standard_normal(t.shape, t.dtype) for n, t in state.items()}
            start = time.perf_counter()
            copies = [server.send(round_, client) for client in sizes]
            sending = time.perf_counter() - start
            replies = {c: {n: t + step[n] for n, t in copies[c].items()} for c in sizes}
            start = time.perf_counter()
            server.fold(round_, replies, sizes)
            seconds.append(sending + time.perf_counter() - start)
        server.federation.finish()
        disk = sum(path.stat().st_size for path in registry.path.rglob("*") if path.is_file())
        suspects = iter(copies)
        trace = time_calls({"trace": lambda: registry.trace(next(suspects))}, repeats=3)["trace"]
    yield {
        "weights": size // 4,
        "rounds": rounds,
        "ms a client and round": 1e3 * median(seconds) / CLIENTS,
        "registry, in models": disk / size,
        "trace, s": trace.wall_median,
    }


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {"overhead": partial(overhead, settings)} | {
        f"long run {network}": partial(long_run, network, 100)
        for network in settings.pick(["cnn"], ["cnn", "tramark"])
    }


EXPERIMENT = Experiment(
    "Federations: time and disk",
    cells,
    [
        Table("A round of ten clients", lambda rows: [row for row in rows if "added, %" in row]),
        Table("Long runs of ten clients", lambda rows: [row for row in rows if "rounds" in row]),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
