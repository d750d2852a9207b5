"""Trace students that were distilled from a copy, by the function carrier.

Every run trains its own base and draws a fresh key. The attacker's student has three convolutions
and no BatchNorm, unlike the base and all three reference students.
"""

from collections.abc import Iterator
from functools import partial

from torch import nn

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.parties import (
    DATASETS,
    Parties,
    costs,
    examine,
    fresh_registry,
    holding,
    tally,
)
from ml_adapters.pytorch import attacks


def run(dataset: str, seed: int, settings: Settings) -> Iterator[Row]:
    parties = Parties.of(dataset, settings)
    base, x, y = parties.trained("cnn-bn", seed), parties.attacker.x, parties.attacker.y

    def student(teacher: nn.Module, temperature: float) -> nn.Module:
        pupil, epochs = parties.untrained("deep", seed + 1), settings.pick(8, 16)
        return attacks.distil(teacher, pupil, x, temperature=temperature, epochs=epochs, seed=seed)

    with fresh_registry(10) as (registry, names):
        copies, cost = parties.hand_out(registry, base, names, max_cost=0.01)
        yield {"data": dataset, **cost}
        owner, pair = names[:1], names[:2]
        copy, average = (holding(base, *(copies[name] for name in who)) for who in (owner, pair))
        tuned = attacks.fine_tune(copy, x, y, epochs=3, seed=seed)
        suspects = [
            ("the copy", copy, owner),
            ("fine-tuned, 3 epochs", tuned, owner),
            ("distilled, T = 4", student(copy, 4), owner),
            ("distilled, T = 1", student(copy, 1), owner),
            ("distilled, hard labels", student(copy, 0), owner),
            ("pair averaged, then T = 4", student(average, 4), pair),
            ("fine-tuned, then T = 4", student(tuned, 4), owner),
            ("unmarked base, T = 4", student(base, 4), []),
            ("independent model", parties.trained("cnn-bn", seed + 500), []),
        ]
        for attack, suspect, guilty in suspects:
            found = examine(registry, suspect, guilty)
            accuracy = parties.accuracy(suspect, parties.unseen)
            yield {"data": dataset, "suspect": attack, "accuracy": accuracy, **found}


def cells(settings: Settings) -> dict[str, Cell]:
    return {
        f"{dataset}/{seed}": partial(run, dataset, seed, settings)
        for seed in range(settings.pick(1, 10))
        for dataset in DATASETS
    }


EXPERIMENT = Experiment(
    "The function carrier under distillation: capacity 10, budget 1e-3, max_cost 0.01",
    cells,
    [
        Table("Cost, in points", rows=lambda rows: costs(rows, "data")),
        Table("Suspects", rows=lambda rows: tally(rows, "suspect", "data")),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
