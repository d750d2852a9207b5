"""Time and memory of an accusation, beside generating the same rows' keystream."""

import tracemalloc
from collections import deque
from fractions import Fraction
from functools import partial

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, main, time_calls
from tracing.certificates.accusation import accuse
from tracing.codes import Code, default_scheme
from tracing.forecast.simulation import forge


def measure(recipients: int, length: int) -> list[Row]:
    rng = np.random.default_rng(0)
    code = Code(default_scheme(length, 8), rng.bytes(32))
    slots = np.sort(rng.integers(0, 2**62, recipients))
    leakers = rng.choice(slots, min(recipients, 8), replace=False)
    values = forge(code.rows(leakers), "average", 0, rng) + rng.normal(0, 0.05, length)
    trace = partial(
        accuse, values, code, slots, capacity=max(recipients, 1000), budget=Fraction(1, 10**6)
    )
    timings = time_calls(
        {"accuse": trace, "keystream": lambda: deque(code.draws(slots), 0)},
        repeats=3 if recipients * length > 10**8 else 15,
    )
    tracemalloc.start()
    named = {hit.slot for hit in trace().hits}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [
        {
            "recipients": recipients,
            "length": length,
            "accuse ms": 1e3 * timings["accuse"].cpu_min,
            "keystream ms": 1e3 * timings["keystream"].cpu_min,
            "ratio": timings["accuse"].cpu_min / timings["keystream"].cpu_min,
            "peak MB": peak / 1e6,
            "named exactly the leakers": named == set(leakers.tolist()),
        }
    ]


def cells(settings: Settings) -> dict[str, Cell]:
    sizes = [(1, 4096), (1000, 4096), (1000, 65_536), (100_000, 4096), (1_000_000, 4096)]
    sizes += settings.pick([], [(1_000_000, 1001), (1_000_000, 5632)])
    return {f"N={count} n={length}": partial(measure, count, length) for count, length in sizes}


EXPERIMENT = Experiment("Scoring", cells)

if __name__ == "__main__":
    main(EXPERIMENT)
