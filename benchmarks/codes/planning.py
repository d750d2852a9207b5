"""Whether the planner's length names a colluder, over a range of settings."""

from fractions import Fraction
from functools import partial

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, main
from tracing.forecast.simulation import ATTACKS, colluders_named
from tracing.planner import plan_scheme

# Recipients, colluders, noise, budget.
PLANS = [
    (1000, 8, 0.04, 1e-6),
    (50, 2, 0.0, 1e-3),
    (200, 5, 0.0, 1e-4),
    (500, 3, 0.1, 1e-5),
    (2000, 4, 0.2, 1e-6),
    (100, 3, 0.35, 1e-4),
    (1_000_000, 6, 0.04, 1e-9),
    (300, 12, 0.02, 1e-6),
]


def measure(capacity: int, colluders: int, noise: float, budget: float, trials: int) -> list[Row]:
    scheme, rng = plan_scheme(capacity, colluders, budget, noise), np.random.default_rng(1)
    trial = partial(colluders_named, capacity=capacity, budget=Fraction(budget), noise=noise)
    worst = max(sum(not trial(scheme, attack, rng) for _ in range(trials)) for attack in ATTACKS)
    plan = {"recipients": capacity, "colluders": colluders, "noise": noise, "budget": budget}
    return [{**plan, "length": scheme.length, "worst misses": worst, "trials": trials}]


def cells(settings: Settings) -> dict[str, Cell]:
    return {str(plan): partial(measure, *plan, settings.pick(30, 300)) for plan in PLANS}


EXPERIMENT = Experiment("Planned lengths", cells)

if __name__ == "__main__":
    main(EXPERIMENT)
