"""ZK-Trace's tracing: what copies cost, all single copies and pairs, and coalitions up to eight."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import combinations
from statistics import fmean

from benchmarks.harness import Cell, Experiment, Plot, Row, Settings, Table, interval, main
from benchmarks.harness.measures import grouped
from benchmarks.support.baselines import DeepMarks
from benchmarks.support.contenders import PAPER_NOTE, Ours, PaperFeatures, PaperWeights
from benchmarks.support.study import (
    CIFAR,
    CLIENTS,
    GNSS,
    SCALE_NOTE,
    Method,
    Study,
    cells_of,
    counted,
    verdict,
)
from tracing import attacks

SIZES = (1, 2, 3, 5, 8)
MOST = 45  # coalitions of each size: among ten, that is all pairs and all groups of eight
QUICK_SEEDS = {PaperWeights: 1, PaperFeatures: 1, DeepMarks: 5, Ours: 20}  # training is slow

# Tables V to VII of the paper. Its threshold for three or more is lower, and gives no certificate.
REPORTED_COST = {
    (PaperWeights.label, GNSS): 4.5,
    (PaperWeights.label, CIFAR): 4.5,
    (PaperFeatures.label, GNSS): 4.8,
    (PaperFeatures.label, CIFAR): 6.1,
}
REPORTED = {
    (PaperWeights.label, GNSS): "60 of 60, 270 of 270, 0.95, 0.40, 0.15",
    (PaperWeights.label, CIFAR): "100 of 100, 442 of 450, 0.75, 0.35, 0.00",
    (PaperFeatures.label, GNSS): "1.00, 1.00, 1.00, 1.00, 0.76",
    (PaperFeatures.label, CIFAR): "1.00, 1.00, 1.00, 1.00, 1.00",
}


def measure(kind: type[Method], study: Study) -> Iterator[Row]:
    """Every method marks the same model: the end of the study's unmarked run."""
    plain, method, row = Method(study), kind(study), {"method": kind.label}
    study.run(plain)
    method.state, base = plain.state, study.accuracy(plain.state)
    copies = [method.copy(client) for client in range(CLIENTS)]
    yield row | {"base": base, "costs": [base - study.accuracy(copy) for copy in copies]}
    for size in SIZES:
        groups = list(combinations(range(CLIENTS), size))
        for guilty in random.Random(study.seed).sample(groups, min(MOST, len(groups))):
            named = method.named(attacks.average([copies[client] for client in guilty]))
            yield row | {"colluders": size} | verdict(named, guilty)


def costs(rows: list[Row]) -> Iterator[Row]:
    for group, runs in grouped([row for row in rows if "costs" in row], "method", "data"):
        yield group | {
            "seeds": len(runs),
            "base accuracy": fmean(run["base"] for run in runs),
            "cost here": interval(fmean(run["costs"]) for run in runs),
            "worst copy": max(max(run["costs"]) for run in runs),
            "the paper reports": REPORTED_COST.get((group["method"], group["data"])),
        }


def counts(rows: list[Row]) -> Iterator[Row]:
    for group, leaks in grouped([row for row in rows if "traced" in row], "method", "data"):
        sizes = grouped(leaks, "colluders")
        yield (
            group
            | {f"{size['colluders']} here": counted(each, "traced") for size, each in sizes}
            | {"framed here": counted(leaks, "framed")}
            | {"the paper reports": REPORTED.get((group["method"], group["data"]))}
        )


def rates(rows: list[Row]) -> Iterator[Row]:
    for group, leaks in grouped(rows, "method", "colluders"):
        yield group | {name: fmean(leak[name] for leak in leaks) for name in ("traced", "framed")}


def cells(settings: Settings) -> dict[str, Cell]:
    found: dict[str, Cell] = {}
    for kind, seeds in QUICK_SEEDS.items():
        found |= cells_of({kind.label: partial(measure, kind)}, settings, seeds)
    return found


EXPERIMENT = Experiment(
    "ZK-Trace: single copies and coalitions",
    cells,
    [
        Table(
            "Points of accuracy that a copy loses to its base, with 95% intervals over seeds",
            costs,
            note="Marks that are trained in also train the task, so their copies may gain. "
            f"{SCALE_NOTE} {PAPER_NOTE}",
        ),
        Table(
            "Averages of 1 to 8 copies that were traced",
            counts,
            note="Traced: someone guilty is named, and no innocent. Framed: an innocent is named. "
            "The paper frames nobody, and reports that DeepMarks does in half of its coalitions. "
            f"Our DeepMarks simplifies thus: {DeepMarks.simplifies}.",
        ),
        Table("Both data sets", rates, Plot("colluders", "traced", by="method")),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
