"""How often asking until there is enough names an innocent at a budget of 0.05, and a control.

The control stops as soon as anyone would be named, which is what the stopping rule must not do.
"""

import secrets
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import partial

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import networks
from benchmarks.support.federated import load
from ml_adapters.pytorch.outputs.arrays import ArrayBatches, stored_arrays
from ml_adapters.pytorch.outputs.network import network_like
from ml_adapters.pytorch.outputs.reader import OutputReader
from tracing.carriers.catalogue import spread_plan
from tracing.decoders.sufficiency import enough, expected_score
from tracing.planner import plan_scheme
from tracing.records.keyed_release import KeyedRelease
from tracing.records.readouts import CarrierReadout
from zkcred.arrays import as_model

BUDGET, RECIPIENTS, LOOKS, INPUTS_A_LOOK = Fraction(1, 20), 100, 8, 4
SHAPE, CLASSES = (1, 8, 8), 10
SUSPECTS = ("a copy", "the unmarked base, with noise in its outputs")


def trial(template: KeyedRelease, suspect: str, rng: np.random.Generator) -> Row:
    """Under one fresh key. The guilty row, if there is one, is slot 0."""
    release, module = template.rekeyed(rng.bytes(32)), networks.build("mlp", SHAPE, CLASSES)
    code, guilty = release.code("spread"), [0] if suspect == SUSPECTS[0] else []
    served = load(module, release.mark(0)[0] if guilty else release.base).eval()
    slots, goal, peeked = np.arange(RECIPIENTS), enough(BUDGET, RECIPIENTS), False
    with network_like(module, release.carrier("spread"), "cpu") as network:
        reader = None
        for look in range(1, LOOKS + 1):
            inputs = rng.standard_normal((INPUTS_A_LOOK, *SHAPE), np.float32)
            outputs = networks.logits(served, inputs).numpy()
            outputs += rng.normal(0, 0.05 * outputs.std(), outputs.shape)
            batches = ArrayBatches(stored_arrays(inputs, outputs), None, network, module)
            reader = reader or OutputReader(network, batches.first(), notes=())
            reader.add(batches.first()[0])
            read = CarrierReadout(release, "spread", reader.readout("outputs", 0))
            last = look == LOOKS or expected_score(read.readout.values, code, 1) >= goal
            if last or not guilty:
                named = {hit.slot for hit in read.accuse(slots, BUDGET, Fraction(1)).hits}
                peeked |= bool(named)
            if last:
                break
    row = {"innocent named": bool(named - {*guilty}), "owner named": bool(named & {*guilty})}
    return row | {"stopped early": look < LOOKS} | ({} if guilty else {"control": peeked})


def measure(suspect: str, keys: int) -> Iterator[Row]:
    base = as_model(networks.build("mlp", SHAPE, CLASSES).state_dict())
    plan = spread_plan(plan_scheme(RECIPIENTS, colluders=3), (), 1, None, None)
    template = KeyedRelease.in_memory(base, [plan], secrets.token_bytes(32), RECIPIENTS)
    rng = np.random.default_rng()
    trials = [trial(template, suspect, rng) for _ in range(keys)]
    yield {"suspect": suspect, "keys": keys} | {k: sum(t[k] for t in trials) for k in trials[0]}


def cells(settings: Settings) -> Mapping[str, Cell]:
    # The rate for a copy is not far under the budget, so it takes many keys to show that.
    runs = [SUSPECTS[0]] * settings.pick(1, 20) + [SUSPECTS[1]]
    keys = settings.pick(100, 1000)
    return {f"{each}, run {run}": partial(measure, each, keys) for run, each in enumerate(runs)}


def totals(rows: list[Row]) -> Iterator[Row]:
    for suspect in SUSPECTS:
        if own := [row for row in rows if row["suspect"] == suspect]:
            counts = {name: sum(row[name] for row in own) for name in own[0] if name != "suspect"}
            yield {"suspect": suspect} | counts


EXPERIMENT = Experiment(
    "Innocents under the stopping rule", cells, [Table("Keys under which", totals)]
)

if __name__ == "__main__":
    main(EXPERIMENT)
