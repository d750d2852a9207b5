"""How often the two readers together name an innocent at a test budget of 0.05, and a control."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np

from benchmarks.codes import false_accusations as single
from benchmarks.codes.false_accusations import BUDGET, COLLUDERS, LENGTH, RECIPIENTS, VICTIM
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from tracing import records
from tracing.carriers.interface import Coverage, Readout
from tracing.codes import Code
from tracing.decoders import agreement
from tracing.records.keyed_release import KeyedRelease
from tracing.records.readouts import CarrierReadout
from zkcred.arrays import Array

BANDS, SITES = 3, 8
Generator = np.random.Generator
Parts = Callable[[Code, Generator], Array]  # bands x sites x positions


def noise(rng: Generator) -> Array:
    return rng.standard_normal((BANDS, SITES, LENGTH))


def partly_inverted(code: Code, rng: Generator) -> Array:
    gains = rng.choice([-1, 0, 1], (BANDS, SITES, 1))
    return gains * single.collude("interleaving", code, rng) + noise(rng)


def each_part(forger: single.Forger, code: Code, rng: Generator) -> Array:
    words = [forger(code, rng) for _ in range(BANDS * SITES)]
    return np.nan_to_num(words).reshape(BANDS, SITES, LENGTH)


SUSPECTS: dict[str, Parts] = {
    "noise": lambda code, rng: noise(rng),
    "colluders, with parts inverted or dropped": partly_inverted,
    "a different lookalike in each part": partial(each_part, single.lookalike),
    "different rare bits in each part": partial(each_part, single.rare_bits),
}


def peeking(code: Code) -> AbstractContextManager[object]:
    """Break the second reader: it weighs each part by its agreement with the victim's row."""

    def weigh_parts(bands: Sequence[Array], biases: Array, least_gain: float) -> Array:
        parts = np.concatenate(bands)
        return parts @ (code.row(VICTIM) - biases) @ parts

    return mock.patch.object(agreement, "weigh_parts", weigh_parts)


def trial(parts_of: Parts, peek: bool, rng: Generator) -> list[str]:
    """The readers that named an innocent under one fresh key."""
    carrier = records.CarrierTerms("spread", single.SCHEMES["default"], 1, {}, None)
    terms = records.Released("trial", "", "", RECIPIENTS, [carrier], None, [], leads_only=False)
    release = KeyedRelease(terms, rng.bytes(32), {}.__getitem__)
    code = release.code("spread")
    parts = parts_of(code, rng)
    readout = Readout(parts.sum(axis=(0, 1)), Coverage("weights", 1, 1, 1), parts=tuple(parts))
    with peeking(code) if peek else nullcontext():
        read = CarrierReadout(release, "spread", readout)
        hits = read.accuse(np.arange(RECIPIENTS), BUDGET, Fraction(1)).hits
    return [hit.reader for hit in hits if hit.slot >= COLLUDERS]


def measure(name: str, parts_of: Parts, keys: int, peek: bool = False) -> list[Row]:
    rng = np.random.default_rng(0)
    trials = [trial(parts_of, peek, rng) for _ in range(keys)]
    by_parts = sum("parts" in readers for readers in trials) / keys
    result = single.against_budget(sum(map(bool, trials)), keys)
    return [{"case": name, **result, "rate by parts": by_parts}]


def cells(settings: Settings) -> Mapping[str, Cell]:
    keys, control = settings.pick(1000, 20_000), "control: parts are weighed by the victim's row"
    tests = {name: partial(measure, name, parts_of, keys) for name, parts_of in SUSPECTS.items()}
    return tests | {control: partial(measure, control, SUSPECTS["noise"], keys // 10, peek=True)}


EXPERIMENT = Experiment(
    "False accusations with both readers",
    cells,
    [Table(note="Every case must pass, and the control must fail. `parts` has a budget of 0.005.")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
