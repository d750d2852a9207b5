"""The shortest code that names a colluder in 99% of trials: the default beside ZK-Trace's."""

import math
from fractions import Fraction
from functools import partial

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from tracing.codes import Scheme, default_scheme, paper_scheme
from tracing.forecast.simulation import STRATEGIES, colluders_named
from tracing.planner import paper_estimate

BUDGET = Fraction(1, 1000)
NOISE = 0.04
GROWTH = 1.04


def misses(scheme: Scheme, attack: str, capacity: int, trials: int, seed: int, most: int) -> int:
    """Trials that name no colluder. Counting stops once there are more than `most`."""
    rng = np.random.default_rng([seed, scheme.length, capacity, *attack.encode()])
    count = 0
    for _ in range(trials):
        count += not colluders_named(
            scheme, attack, rng, capacity=capacity, budget=BUDGET, noise=NOISE
        )
        if count > most:
            break
    return count


def shortest(name: str, colluders: int, capacity: int, trials: int) -> int:
    """Lengthen the code until no attack escapes in more than 1% of its trials."""
    build = default_scheme if name == "default" else paper_scheme
    length = paper_estimate(capacity, colluders, BUDGET, NOISE) // 4
    attacks, allowed = list(STRATEGIES), trials // 100
    while True:
        scheme = build(length, colluders)
        for attack in attacks:
            if misses(scheme, attack, capacity, trials, 0, allowed) > allowed:
                attacks.sort(key=attack.__ne__)  # it will probably win again, so try it first
                break
        else:
            return length
        length = math.ceil(length * GROWTH)


def compare(colluders: int, capacity: int, trials: int) -> list[Row]:
    paper, ours = (shortest(name, colluders, capacity, trials) for name in ("paper", "default"))
    half = default_scheme(paper // 2, colluders)
    worst = max(misses(half, attack, capacity, trials, 1, trials) for attack in STRATEGIES)
    return [
        {
            "colluders": colluders,
            "recipients": capacity,
            "ZK-Trace": paper,
            "default": ours,
            "ratio": ours / paper,
            "worst misses at half": worst,
            "trials": trials,
        }
    ]


def cells(settings: Settings) -> dict[str, Cell]:
    return {
        f"c={colluders} N={capacity}": partial(
            compare, colluders, capacity, settings.pick(100, 1000)
        )
        for capacity in (10, 1000)
        for colluders in (2, 3, 5, 8)
    }


EXPERIMENT = Experiment(
    "Code lengths",
    cells,
    [
        Table(
            note="Worst of five attacks, 4% of bits flipped, budget 1e-3. The last count is from "
            "fresh trials of the default at half of ZK-Trace's length."
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
