"""How far the scores of innocent clients, who trained in every round, stray from the normal law."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import fmean

import numpy as np
from scipy.stats import kstest

import tracing
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, interval, main
from benchmarks.support.data import Dataset
from benchmarks.support.federated import Schedule, federate, shards, state_of
from benchmarks.support.marked_runs import (
    CLIENTS,
    SKEW,
    MarkedServer,
    dataset,
    name_of,
    scratch_registry,
)
from benchmarks.support.networks import build
from tracing.certificates.accusation import standard_scores

# More rounds than bases are kept, and a high rate, so that training echoes the marks loudly.
SCHEDULE = Schedule(rounds=16, epochs=0.5, rate=0.05)
METHODS = {"fold": False, "plain average": True}
_RUNS_PER_CELL = 10


def innocent_scores(
    registry: tracing.Registry,
    data: Dataset,
    *,
    clients: int,
    trios: int,
    plain_average: bool,
    seed: int,
    schedule: Schedule = SCHEDULE,
) -> dict[str, list[float]]:
    """Train one federation, let random trios leak in every way, and score everyone else."""
    model = build("mlp", data.shape, data.classes, seed)
    server = MarkedServer(registry, state_of(model), clients, clients, plain_average)
    for _ in federate(model, shards(data.train, clients, SKEW, seed), server, schedule, seed=seed):
        pass
    release, random = registry.get_release("run-rounds"), np.random.default_rng(seed)
    slots = np.array([registry.recipient(name_of(client)).slot for client in range(clients)])
    scores: dict[str, list[float]] = defaultdict(list)
    for _ in range(trios):
        trio, round_ = random.permutation(clients)[:3].tolist(), random.integers(schedule.rounds)
        for leak, (members, suspect) in server.leaks(trio, int(round_)).items():
            readout = release.carrier("rounds").read(suspect)
            assert readout
            innocents = np.delete(slots, members)
            scores[leak] += standard_scores(
                readout.values, release.code("rounds"), innocents
            ).tolist()
    return scores


def measure(method: str, first: int, settings: Settings) -> Iterator[Row]:
    data = dataset("jammertest", settings)
    for seed in range(first, first + _RUNS_PER_CELL):
        with scratch_registry() as registry:
            found = innocent_scores(
                registry, data, clients=CLIENTS, trios=1, plain_average=METHODS[method], seed=seed
            )
        for leak, scores in found.items():
            yield {"method": method, "leak": leak, "seed": seed, "scores": scores}


def summaries(rows: list[Row]) -> Iterator[Row]:
    groups: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for leak in ("all", row["leak"]):
            groups[row["method"], leak][row["seed"]] += row["scores"]
    for (method, leak), runs in groups.items():
        scores = np.concatenate(list(runs.values()))
        yield {
            "method": method,
            "leak": leak,
            "scores": len(scores),
            "mean": str(interval(fmean(run) for run in runs.values())),
            "deviation": float(scores.std()),
            "distance": float(kstest(scores, "norm").statistic),
            "beyond 3, %": 100 * float(np.mean(np.abs(scores) > 3)),
            "largest": float(np.abs(scores).max()),
        }


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {
        f"{method} seeds={first}+": partial(measure, method, first, settings)
        for first in range(0, settings.pick(10, 170), _RUNS_PER_CELL)
        for method in METHODS
    }


EXPERIMENT = Experiment(
    "Federations: innocents' scores",
    cells,
    [
        Table(
            rows=summaries,
            note="A row that owes nothing to the suspect has mean 0 and deviation 1, and 0.27% of "
            "its scores lie beyond 3. The distance is Kolmogorov's, to the normal law. Scores of "
            "one federation are correlated, so the mean's 95% interval is over federations.",
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
