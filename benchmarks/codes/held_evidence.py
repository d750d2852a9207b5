"""How often the holder of one case's evidence frames another recipient, in a real registry.

The forgers are those of `false_accusations`. Each gets all that the evidence file opens: the base,
the carrier's key, the biases and the rows of the three who were accused.
"""

import tempfile
from collections import Counter
from collections.abc import Collection
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

import tracing
from benchmarks.codes.false_accusations import (
    BUDGET,
    COLLUDERS,
    FORGERS,
    RECIPIENTS,
    VICTIM,
    against_budget,
    learn_from_reports,
)
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.registries import seeded_registry, small_model
from tracing import attacks
from tracing.codes import default_scheme
from tracing.decoders.tables import Values
from tracing.formats import DEFAULT_LIMITS
from tracing.judgement.opened_release import open_release
from tracing.judgement.witnessed_log import WitnessedLog
from tracing.records.evidence import open_evidence
from tracing.records.keyed_release import KeyedRelease
from zkcred.arrays import Array

SCHEME = default_scheme(512, COLLUDERS)
NAMES = [f"client {number}" for number in range(RECIPIENTS)]
LEARNING, CONTROL = "learning from reports", "control: the evidence opens the victim's row"
FRAMING = ["framing by a lookalike", "framing by rare bits", "minority", "inverted"]
_BINARY_PLACES = 5


def embed(opened: KeyedRelease, values: Values) -> dict[str, Array]:
    """Weights that read as a word of real numbers: a sum of ever weaker marks of single bits."""
    base, rest = opened.base, np.nan_to_num(values / (np.nanmax(np.abs(values)) or 1))
    weights = {name: base[name].copy() for name in base}
    for place in range(1, _BINARY_PLACES + 1):
        bits = (rest > 0).astype(np.uint8)
        rest = rest - (2.0 * bits - 1) / 2**place
        marked = opened.carrier("spread").embed(base, bits).model
        for name, tensor in weights.items():
            tensor += (marked[name] - base[name]) / 2**place
    return weights


def submit(
    registry: tracing.Registry, opened: KeyedRelease, values: Values, budget: Fraction
) -> tuple[bool, float]:
    finding = registry.trace(embed(opened, values), budget=budget)
    shown = [each.score for each in (*finding.accused, *finding.leads)]
    shown += [each.score or 0 for reading in finding.readings for each in reading.thresholds]
    return any(entry.name in NAMES[COLLUDERS:] for entry in finding.accused), sum(shown)


def framed(folder: Path, seed: int, tried: Collection[str]) -> list[str]:
    """Export one case, and return the attacks that then get an innocent certified."""
    registry = seeded_registry(folder / "registry", seed, total_budget="0.9")
    registry.enroll_many(NAMES)
    release = registry.release(small_model(width=64), name="v1", scheme=SCHEME, capacity=RECIPIENTS)
    copies = [release.issue(name) for name in NAMES]
    registry.evidence(registry.trace(attacks.average(copies[:COLLUDERS])).case, folder / "case")

    with open_evidence(folder / "case", DEFAULT_LIMITS) as evidence:
        head = bytes.fromhex(registry.head())
        log = WitnessedLog(evidence.dossier.log, evidence.dossier.start, head)
        end = len(log.records)
        opened = open_release(evidence, log, log.release("v1", end), end).release
        code, rng = opened.code("spread"), np.random.default_rng(seed)
        trace = partial(submit, registry, opened)

        def succeeds(attack: str) -> bool:
            if attack == LEARNING:
                return learn_from_reports(trace, code, rng)
            if attack == CONTROL:
                row = release.code("spread").row(registry.recipient(NAMES[VICTIM]).slot)
                return trace(2.0 * row - 1, BUDGET)[0]
            return trace(FORGERS[attack](code, rng), BUDGET)[0]

        return list(filter(succeeds, tried))


def measure(tried: Collection[str], keys: int) -> list[Row]:
    named: Counter[str] = Counter()
    for seed in range(keys):
        with tempfile.TemporaryDirectory() as folder:
            named.update(framed(Path(folder), seed, tried))
    return [{"case": attack, **against_budget(named[attack], keys)} for attack in tried]


def cells(settings: Settings) -> dict[str, Cell]:
    keys = settings.pick(100, 1000)
    return {
        "one forgery": partial(measure, [*FRAMING, CONTROL], keys),
        LEARNING: partial(measure, [LEARNING], keys // 5),
    }


EXPERIMENT = Experiment(
    "Framing with held evidence",
    cells,
    [Table(note="Every case must pass, and the control must fail.")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
