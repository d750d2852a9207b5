"""ZK-Trace's attack suite on the paper's method, six baselines and our default."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Cell, Experiment, Plot, Row, Settings, Table, main, mean_by
from benchmarks.harness.measures import grouped
from benchmarks.support.baselines import BASELINES
from benchmarks.support.contenders import (
    IDENTITY_NOTE,
    PAPER_NOTE,
    Contender,
    Ours,
    PaperFeatures,
    PaperWeights,
)
from benchmarks.support.federated import state_of
from benchmarks.support.study import SCALE_NOTE, Method, Study, cells_of, counted, verdict
from ml_adapters.pytorch.attacks import distil, fine_tune, match_features
from tracing import attacks, identity_marks
from zkcred.arrays import Array, Model

METHODS = (PaperFeatures, PaperWeights, Ours, *BASELINES)
LEAKER = 0
NONE, MATCHED = "none", "features matched"

# Each pair is for GNSS and CIFAR-10. Tables IX, X, XV and XVI of the paper.
REPORTED_CLEAN = {
    PaperFeatures.label: "93.4, 84.9; mark 0.98, 1.00; 20 of 20 survive",
    PaperWeights.label: "93.4, 84.9; mark 0.98, 1.00; 0 of 20 survive",
    "FedIPR": "92.5, 84.9; mark 1.00, 0.98; 0 of 20 survive",
    "FedZKP": "93.9, 84.7; mark 1.00, 0.99; 0 of 20 survive",
    "FedTracker": "92.6, 83.8; all traced; 2 of 20 survive",
    "WAFFLE": "93.3, 84.6; mark 0.22, 0.29; 3 of 20 survive",
    "DUW": "92.2, 82.5; all traced; 13 of 20 survive",
}
REPORTED = {
    NONE: "0.98, 1.00",
    "half the scales pruned": "0.98, 1.00",
    "scales: noise of 2 deviations": "0.98, 1.00",
    "scales: 2 bits": "0.98, 1.00",
    "scales: PGD within 0.1": "0.98, 1.00",
    "later scales reset": "0.63, 0.48",
    "fine-tuned": "0.98, 1.00",
    "logits distilled": "features: 0 of 20 traced",
    MATCHED: "0.15, 0.15; features: 20 of 20 traced",
}


def suspects(study: Study, method: Method, copy: Model) -> Iterator[tuple[str, Model]]:
    """The paper attacks BatchNorm's scales. Our default lies in the matrices, so those follow."""
    names = identity_marks.scale_names({name: value.shape for name, value in copy.items()}, 1)
    sizes = [len(copy[name]) for name in names]
    scales, random = np.concatenate([copy[n] for n in names]), np.random.default_rng(study.seed)

    def holding(values: Array) -> Model:
        layers = np.split(values.astype(np.float32), np.cumsum(sizes)[:-1])
        return dict(copy) | dict(zip(names, layers, strict=True))

    def as_matrix(attack: Callable[[Model], Model]) -> Model:
        return holding(attack({"scales": scales[None]})["scales"][0])

    yield NONE, copy
    yield "half the scales pruned", as_matrix(partial(attacks.pruned, share=0.5))
    yield "scales: noise of 2 deviations", holding(random.normal(scales, 2 * scales.std()))
    yield "scales: 2 bits", as_matrix(partial(attacks.quantised, bits=2))
    if isinstance(method, Contender):  # only identity marks have public directions
        yield "scales: PGD within 0.1", holding(_flipped(method, scales, sizes, 0.1))
    later = [name for name in copy if name in names][len(names) // 2 :]
    yield "later scales reset", dict(copy) | {name: np.ones_like(copy[name]) for name in later}
    yield "half the weights pruned", dict(attacks.pruned(copy, 0.5))
    yield "weights: 4 bits", dict(attacks.quantised(copy, 4))
    module, pool, student = study.module(copy), study.pool, study.untrained(study.seed + 500)
    epochs = study.settings.pick(3, 80)
    yield "fine-tuned", state_of(fine_tune(module, pool.x, pool.y, epochs=epochs / 3))
    yield "logits distilled", state_of(distil(module, student, pool.x, epochs=epochs))
    yield MATCHED, state_of(match_features(module, student, study.data.train.x, epochs=epochs))


def _flipped(method: Contender, scales: Array, sizes: list[int], radius: float) -> Array:
    """Projected descent on every client's identity bits, until each is wrong by its margin."""
    marking, moved = method.marking, scales
    rows = np.concatenate(
        [identity_marks.signed_directions(key, sizes, marking) for key in method.keys.values()]
    )
    for _ in range(40):
        slope = (rows @ moved > -marking.margin).astype(np.float32) @ rows
        moved = np.clip(moved - radius / 10 * np.sign(slope), scales - radius, scales + radius)
    return moved


def measure(kind: type[Method], study: Study) -> Iterator[Row]:
    method = kind(study)
    study.run(method)
    shared = study.accuracy(method.state)
    for attack, suspect in suspects(study, method, method.copy(LEAKER)):
        row = {"method": kind.label, "attack": attack, "shared": shared}
        row |= {"accuracy": study.accuracy(suspect), "mark": method.mark(suspect)}
        yield row | verdict(method.named(suspect), [LEAKER])


def clean(rows: list[Row]) -> Iterator[Row]:
    for group, runs in grouped(rows, "method"):
        before, after = ([run for run in runs if run["attack"] == a] for a in (NONE, MATCHED))
        means = mean_by(before, "data")
        yield group | {
            "shared model": ", ".join(f"{mean['shared']:.1f}" for mean in means),
            "copy": ", ".join(f"{mean['accuracy']:.1f}" for mean in means),
            "as issued": _outcome(before),
            MATCHED: _outcome(after),
            "the paper reports": REPORTED_CLEAN.get(group["method"]),
        }


def suite(labels: list[str], reported: bool, rows: list[Row]) -> Iterator[Row]:
    for group, runs in grouped([row for row in rows if row["method"] in labels], "attack"):
        line = group | ({"the paper reports": REPORTED.get(group["attack"])} if reported else {})
        for method, each in grouped(runs, "method"):
            [mean] = mean_by(each, "method")
            line[method["method"]] = f"{_outcome(each)} ({mean['accuracy']:.0f})"
        yield line


def _outcome(runs: list[Row]) -> str:
    [mean] = mean_by(runs, "method")
    parts = [
        f"mark {mean['mark']:.2f}" if "mark" in mean else "",
        f"{counted(runs, 'traced')} traced" if "traced" in mean else "",
        f"{counted(runs, 'framed')} framed" if mean.get("framed") else "",
    ]
    return ", ".join(filter(None, parts))


def cells(settings: Settings) -> dict[str, Cell]:
    return cells_of({kind.label: partial(measure, kind) for kind in METHODS}, settings, 1)


EXPERIMENT = Experiment(
    "ZK-Trace: attacks and baselines",
    cells,
    [
        Table(
            "Accuracy and marks, before and after distillation",
            clean,
            note=f"Pairs are for GNSS and CIFAR-10. {SCALE_NOTE}",
        ),
        Table(
            "ZK-Trace and our default (accuracy after the attack)",
            partial(suite, [kind.label for kind in METHODS[:3]], True),
            note="The mark is the share of clients whose identity marks are attributed, which is "
            "what the paper reports. The quick network's features come straight from its widest "
            "BatchNorm layer, so matching them copies some of its scales. "
            f"{PAPER_NOTE} {IDENTITY_NOTE}",
        ),
        Table(
            "Our reimplementations of the baselines (accuracy after the attack)",
            partial(suite, [kind.label for kind in BASELINES], False),
            note="\n".join(
                f"- {kind.label}: {kind.simplifies}."
                + (f" Its mark is the {kind.metric}." if kind.metric else "")
                for kind in BASELINES
            ),
        ),
        Table(
            "Leaks traced, over all attacks",
            lambda rows: [
                group | {"traced": float(np.mean([run["traced"] for run in runs]))}
                for group, runs in grouped([row for row in rows if "traced" in row], "method")
            ],
            Plot("method", "traced"),
        ),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
