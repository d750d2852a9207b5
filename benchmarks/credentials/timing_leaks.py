"""Whether the kernels take longer for some secrets: Welch's t, fixed against random.

The method is dudect's (Reparaz, Balasch and Verbauwhede, 2017). Runs of the two classes are mixed
at random, their inputs are made beforehand, and t is taken again with the slowest runs cropped.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from zkcred import _proof
from zkcred._kernels import prover
from zkcred._kernels.sponge import Words
from zkcred.arrays import Array
from zkcred.jit import kernel
from zkcred.parameters import PARAMETER_SETS

RUNS, LIMIT, CROPS = 100_000, 4.5, (1.0, 0.99, 0.9, 0.5)
PARAMETERS = PARAMETER_SETS[1]
Subject = Callable[[Words, Words], bool]  # (witness, seed); False if a tie made it draw again


@kernel
def planted_leak(witness: Words, table: Words) -> None:
    """A plausible slip: visit the ones of the witness by branching on each bit."""
    for position in range(64 * len(witness)):
        if witness[position >> 6] >> np.uint64(position & 63) & np.uint64(1):
            table[position] += np.uint64(1)


def committing(rounds: int, leaky: bool = False) -> Subject:
    shape, network = _proof.kernel_arguments(dataclasses.replace(PARAMETERS, rounds=rounds))
    public, table = _proof.words(bytes(32)), np.zeros(PARAMETERS.samples, np.uint64)

    def commit(witness: Words, root: Words) -> bool:
        if leaky:
            planted_leak(witness, table)
        return prover.commit(shape, network, public, witness, public, root)[1] == 0

    return commit


def expanding() -> Subject:
    """Key expansion does not report its ties. They are 4 runs in 10,000, which crops drop."""
    arguments = *_proof.kernel_arguments(PARAMETERS), _proof.words(bytes(32))
    return lambda _, seed: prover.generate(*arguments, seed) is not None


def welch(first: Array, second: Array) -> float:
    error = np.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
    return float((first.mean() - second.mean()) / error)


def measure(name: str, build: Callable[[], Subject], fix_seed: bool) -> list[Row]:
    subject, generator = build(), np.random.default_rng(0)
    fixed = generator.random(RUNS) < 0.5
    bits = np.tile(np.arange(PARAMETERS.samples) < PARAMETERS.weight, (RUNS, 1))
    bits[~fixed] = generator.permuted(bits[~fixed], axis=1)
    witnesses = np.packbits(bits, axis=1, bitorder="little").view(np.uint64)
    seeds = generator.integers(2**64, size=(RUNS, 4), dtype=np.uint64)
    untied = next(seed for seed in seeds if subject(witnesses[0], seed))  # and this compiles
    if fix_seed:
        seeds[fixed] = untied
    times, kept = np.empty(RUNS), np.empty(RUNS, bool)
    for run, (witness, seed) in enumerate(zip(witnesses, seeds, strict=True)):
        start = time.perf_counter_ns()
        kept[run] = subject(witness, seed)
        times[run] = time.perf_counter_ns() - start
    if fix_seed:  # a discarded seed takes time by design, and the fixed class never has one
        times, fixed = times[kept], fixed[kept]
    cropped = (times <= np.quantile(times, crop) for crop in CROPS)
    worst = max(abs(welch(times[fixed & fast], times[~fixed & fast])) for fast in cropped)
    row = {"kernel": name, "fixed": "every secret" if fix_seed else "the witness"}
    figures = {"runs": len(times), "median us": float(np.median(times)) / 1e3, "largest t": worst}
    return [row | figures | {"leak": "found" if worst >= LIMIT else "none found"}]


def cells(settings: Settings) -> Mapping[str, Cell]:
    # 16 rounds run all the same code, and show a smaller difference.
    whole, batch = partial(committing, PARAMETERS.rounds), partial(committing, 16)
    return {
        "commit": partial(measure, "commit, 331 rounds", whole, False),
        "batch": partial(measure, "commit, 16 rounds", batch, False),
        "batch-seeds": partial(measure, "commit, 16 rounds", batch, True),
        "keys": partial(measure, "key expansion", expanding, True),
        "planted": partial(measure, "commit, 16 rounds, planted leak", partial(batch, True), False),
    }


EXPERIMENT = Experiment(
    "Timing leaks", cells, [Table(note=f"A leak is |t| of {LIMIT} or more, at any crop.")]
)

if __name__ == "__main__":
    main(EXPERIMENT)
