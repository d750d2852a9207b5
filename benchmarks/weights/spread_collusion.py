"""How often eight colluders escape on a small network, over 300 trials of each attack."""

import random
from collections.abc import Mapping
from functools import cache, partial

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import data, networks
from benchmarks.support.handouts import RECIPIENTS, handout
from tracing import attacks
from zkcred.arrays import Model, as_model

ATTACKS: dict[str, attacks.Leak] = {
    "median": attacks.median,
    "mid-range": attacks.mid_range,
    "minority": attacks.minority,
    "random mix": attacks.random_mix,
}
TRIALS_PER_KEY = 20


@cache
def small_network(settings: Settings) -> Model:
    fashion = data.load("fashion", settings.data)
    network = networks.build("deep", fashion.shape, fashion.classes)
    return as_model(networks.train(network, fashion.train, epochs=0.5).state_dict())


def measure(settings: Settings, seed: int) -> list[Row]:
    rows, draw = [], random.Random(seed)
    with handout(small_network(settings)) as out:
        for _ in range(TRIALS_PER_KEY):
            members = draw.sample(RECIPIENTS, 8)
            copies = [dict(out.copy(name)) for name in members]
            for name, leak in ATTACKS.items():
                rows.append({"attack": name} | out.trace(leak(copies), members))
    return rows


def totals(rows: list[Row]) -> list[Row]:
    groups = {name: [row for row in rows if row["attack"] == name] for name in ATTACKS}
    return [
        {
            "attack": name,
            "trials": len(group),
            "misses": sum(not row["named"] for row in group),
            "mean named": sum(row["named"] for row in group) / len(group),
            "innocents named": sum(row["innocents named"] for row in group),
        }
        for name, group in groups.items()
    ]


def cells(settings: Settings) -> Mapping[str, Cell]:
    keys = settings.pick(300, 3000) // TRIALS_PER_KEY
    return {f"key {seed}": partial(measure, settings, seed) for seed in range(keys)}


EXPERIMENT = Experiment(
    "Eight colluders against the spread carrier",
    cells,
    [
        Table(
            rows=totals, note="A 56k-parameter CNN on Fashion-MNIST. Each trace scores 1,000 rows."
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
