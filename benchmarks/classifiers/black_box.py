"""Trace a copy, or an averaged pair, from a few queries to its API.

Probabilities are rounded to four decimals, as an API would give them.
"""

from collections.abc import Iterator
from functools import partial

from torch import nn

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import networks
from benchmarks.support.parties import (
    BUDGET,
    DATASETS,
    Parties,
    costs,
    fresh_registry,
    holding,
    outcome,
    tally,
)
from ml_adapters import blackbox
from zkcred.arrays import Array

RECIPIENTS = 100
QUERIES = {
    False: 64,
    True: 500,
}  # by whether the API gives top labels alone; a pair gets twice these


def run(dataset: str, seed: int, settings: Settings) -> Iterator[Row]:
    parties = Parties.of(dataset, settings)
    base = parties.trained("cnn-bn", seed)

    def api(model: nn.Module, labels: bool, probes: Array) -> Array:
        logits = networks.logits(model, probes, settings.device)
        return (logits.argmax(1) if labels else logits.softmax(1).round(decimals=4)).numpy()

    with fresh_registry(RECIPIENTS) as (registry, names):
        copies, cost = parties.hand_out(registry, base, names, max_cost=0.0025)
        yield {"data": dataset, **cost}
        trials = range(settings.pick(10, RECIPIENTS // 2))
        leaks = [("one copy", names[2 * n : 2 * n + 1]) for n in trials]
        leaks += [("averaged pair", names[2 * n : 2 * n + 2]) for n in trials]
        suspects = [
            (leak, holding(base, *(copies[name] for name in who)), who) for leak, who in leaks
        ]
        suspects += [("unmarked base", base, [])]
        suspects += [("independent model", parties.trained("cnn-bn", seed + 500), [])]
        for leak, model, guilty in suspects:
            for labels, queries in QUERIES.items():
                count = queries * max(len(guilty), 1)
                finding = blackbox.trace(
                    registry,
                    partial(api, model, labels),
                    release="v1",
                    count=count,
                    labels=labels,
                    batch=500,
                    budget=BUDGET,
                )
                asked = f"{count} {'top labels' if labels else 'probabilities'}"
                yield {
                    "data": dataset,
                    "suspect": leak,
                    "queries": asked,
                    **outcome(finding, guilty),
                }


def cells(settings: Settings) -> dict[str, Cell]:
    return {
        f"{dataset}/{seed}": partial(run, dataset, seed, settings)
        for seed in range(100, 100 + settings.pick(1, 3))
        for dataset in DATASETS
    }


EXPERIMENT = Experiment(
    "The function carrier through an API: 100 recipients, budget 1e-3, max_cost 0.0025",
    cells,
    [
        Table("Cost, in points", rows=lambda rows: costs(rows, "data")),
        Table("Suspects", rows=lambda rows: tally(rows, "suspect", "queries", "data")),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
