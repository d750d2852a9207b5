"""Cost and tracing of the scale, feature and trigger carriers, in our forms and in ZK-Trace's.

Every run trains its own base and draws a fresh key. All 45 pairs of its ten copies are averaged.
"""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

from torch import nn

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, mean_by
from benchmarks.support.parties import (
    BUDGET,
    DATASETS,
    Parties,
    costs,
    examine,
    fresh_registry,
    holding,
    tally,
)
from ml_adapters import pytorch
from ml_adapters.pytorch import attacks, insiders
from ml_adapters.pytorch.training import as_tensor
from tracing import Registry
from tracing.attacks import quantised
from zkcred.arrays import as_model

# The paper's forms have no aim for their cost, so nothing may withhold their copies.
MAX_COSTS = {
    "scale": 0.005,
    "feature": 0.01,
    "trigger": 0.01,
    "scale-hinge": 0.5,
    "feature-hinge": 0.5,
}


def run(carrier: str, dataset: str, seed: int, settings: Settings) -> Iterator[Row]:
    parties = Parties.of(dataset, settings)
    base, where = parties.trained("cnn-bn", seed), {"carrier": carrier, "data": dataset}
    with fresh_registry(settings.pick(3, 10)) as (registry, names):
        copies, cost = parties.hand_out(
            registry,
            base,
            names,
            carriers=carrier,
            labels=parties.operator.y,
            max_cost=MAX_COSTS[carrier],
        )
        yield where | cost
        models = {name: holding(base, copy) for name, copy in copies.items()}
        suspects = [("one copy", model, [name]) for name, model in models.items()]
        for pair in combinations(names, 2):
            suspects.append(
                ("averaged pair", holding(base, *(copies[name] for name in pair)), list(pair))
            )
        suspects.append(("unmarked base", base, []))
        suspects.append(("independent model", parties.trained("cnn-bn", seed + 500), []))
        suspects += attacked(registry, parties, carrier, models, seed)
        for attack, suspect, guilty in suspects:
            row = where | {
                "suspect": attack,
                **examine(registry, suspect, guilty),
            }
            if carrier.startswith("feature") and attack.startswith(("features matched", "rounded")):
                [name] = guilty
                bound = pytorch.margin_certificate(
                    registry,
                    release="v1",
                    name=name,
                    copy=models[name],
                    student=suspect,
                    budget=BUDGET,
                )
                row |= {
                    "floor": bound.floor,
                    "measured floor": bound.measured_floor,
                    "holds": bound.holds,
                }
            yield row


def attacked(
    registry: Registry, parties: Parties, carrier: str, models: dict[str, nn.Module], seed: int
) -> Iterator[tuple[str, nn.Module, list[str]]]:
    x, y = parties.attacker.x, parties.attacker.y
    name, model = next(iter(models.items()))
    yield "fine-tuned, 3 epochs", attacks.fine_tune(model, x, y, seed=seed), [name]
    yield "BatchNorm reset and retuned", attacks.retune_batch_norm(model, x.shape[1:]), [name]
    insider = partial(insiders.rewrite_row, registry.get_release("v1"), name, model, x, seed=seed)
    yield "an insider with the key negates its row", insider(strategy="negate"), [name]
    yield "an insider with the key randomises it", insider(strategy="randomise"), [name]
    if not carrier.startswith("feature"):
        return
    rounded = quantised(as_model(model.state_dict()), 8)
    yield "rounded to int8", holding(model, {k: as_tensor(v) for k, v in rounded.items()}), [name]
    match = partial(attacks.match_features, inputs=x, epochs=16, seed=seed)
    for other in list(models)[: 3 if carrier == "feature" else 1]:
        yield (
            "features matched",
            match(models[other], parties.untrained("cnn-bn", seed + 1)),
            [other],
        )
    tiny = parties.untrained("tiny", seed + 1)
    yield "features matched, other architecture", match(model, tiny), [name]
    yield "features permuted, then matched", match(model, tiny, isometry=True), [name]
    yield "logits distilled", attacks.distil(model, tiny, x, epochs=16, seed=seed), [name]


def cells(settings: Settings) -> dict[str, Cell]:
    return {
        f"{carrier}/{dataset}/{seed}": partial(run, carrier, dataset, seed, settings)
        for carrier in reversed(MAX_COSTS)
        for seed in range(200, 200 + settings.pick(1, 1 if "hinge" in carrier else 4))
        for dataset in DATASETS
    }


def certificates(rows: list[Row]) -> list[Row]:
    shown = ("carrier", "suspect", "floor", "measured floor", "holds")
    bounded = [{column: row[column] for column in shown} for row in rows if "floor" in row]
    return mean_by(bounded, "carrier", "suspect")


EXPERIMENT = Experiment(
    "The scale, feature and trigger carriers: capacity 10, budget 1e-3",
    cells,
    [
        Table("Cost, in points", rows=lambda rows: costs(rows, "carrier", "data")),
        Table("Suspects", rows=lambda rows: tally(rows, "carrier", "suspect")),
        Table("The margin certificate", rows=certificates),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
