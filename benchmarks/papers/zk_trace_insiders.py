"""ZK-Trace's insiders, who rewrite their own rows, and its attempts to frame another client."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import cast

import numpy as np

from benchmarks.harness import Cell, Experiment, Plot, Row, Settings, Table, main
from benchmarks.harness.measures import grouped
from benchmarks.support.contenders import PAPER_NOTE, Contender, Ours, Paper
from benchmarks.support.federated import state_of
from benchmarks.support.study import SCALE_NOTE, Study, cells_of, counted, verdict
from ml_adapters.pytorch.insiders import rewrite_row
from tracing import Release, attacks, identity_marks
from tracing.derivation import KEY_BYTES
from zkcred.arrays import Model

INSIDER, PARTNER, VICTIM = range(3)
KEY_LEAKED = "ours, if its key leaks"
NEGATED, RANDOMISED, HYBRID = "row negated", "row randomised", "hybrid"
COPIED, STEERED = "a victim's identity mark copied in", "two copies mixed at random"

# Appendices D-C and D-E of the paper.
REPORTED = {
    NEGATED: "20 of 20 traced, as tampering",
    RANDOMISED: "20 of 20 traced",
    HYBRID: "15, 0 and 20 of 20 traced at 300, 600 and 1,200 steps",
    COPIED: "0 of 10 framed",
    STEERED: "steered words: all traced, 0 of 400 framed",
}


def retrained(method: Contender, copy: Model) -> Iterator[tuple[str, str, Model]]:
    """The paper's insider knows the directions and its own row. It trains 300 steps a carrier."""
    study, release, name = method.study, method.release.stored, method.names[INSIDER]
    rewrite = partial(rewrite_row, name=name, inputs=study.pool.x, steps=300, seed=study.seed)

    def only(kind: str) -> Release:
        parts = {part: getattr(release, part) for part in ("admit", "code", "carrier")}
        return cast(Release, SimpleNamespace(kinds=[kind], **parts))

    module = study.module(copy)
    yield method.label, NEGATED, state_of(rewrite(release, copy=module, strategy="negate"))
    yield method.label, RANDOMISED, state_of(rewrite(release, copy=module, strategy="randomise"))
    module = rewrite(only("scale"), copy=module, strategy="negate")
    yield (
        method.label,
        HYBRID,
        state_of(rewrite(only("feature"), copy=module, strategy="randomise")),
    )


def remarked(method: Contender, copy: Model) -> Iterator[tuple[str, str, Model]]:
    """Our directions are secret, so an insider must guess the key, unless that leaks."""
    release, random = method.release.stored, np.random.default_rng(method.study.seed)
    row = release.code("spread").row(release.admit(method.names[INSIDER]).slot)
    guessed = release.rekeyed(random.bytes(KEY_BYTES))
    for label, known in ((method.label, guessed), (KEY_LEAKED, release)):
        embed = known.carrier("spread").embed
        erased = dict(embed(copy, 1 - row).model)
        yield label, NEGATED, dict(embed(erased, 1 - row).model)
        yield label, RANDOMISED, dict(embed(erased, random.permutation(row)).model)


def measure(kind: type[Contender], study: Study) -> Iterator[Row]:
    method = kind(study)
    study.run(method)
    own, partner, _ = map(method.copy, (INSIDER, PARTNER, VICTIM))
    victim = method.keys[method.names[VICTIM]]
    leaks = [
        *(retrained if kind is Paper else remarked)(method, own),
        (kind.label, COPIED, identity_marks.imprint(own, [victim], method.marking)),
        (kind.label, STEERED, dict(attacks.random_mix([own, partner], study.seed))),
    ]
    for label, attack, suspect in leaks:
        accused = method.accused(suspect)
        named = {method.names.index(entry.name) for entry in accused}
        yield (
            {"method": label, "attack": attack, "accuracy": study.accuracy(suspect)}
            | {"tampering": any(entry.tail == "negative" for entry in accused)}
            | verdict(named, [INSIDER, PARTNER] if attack == STEERED else [INSIDER])
        )


def outcomes(rows: list[Row]) -> Iterator[Row]:
    for group, runs in grouped(rows, "method", "attack"):
        reported = REPORTED[group["attack"]] if group["method"] == Paper.label else None
        yield (
            group
            | {"runs": len(runs), "traced here": fmean(run["traced"] for run in runs)}
            | {column: counted(runs, column) for column in ("tampering", "framed")}
            | {"accuracy": fmean(run["accuracy"] for run in runs)}
            | {"the paper reports": reported}
        )


def cells(settings: Settings) -> dict[str, Cell]:
    return cells_of({kind.label: partial(measure, kind) for kind in (Paper, Ours)}, settings, 1)


EXPERIMENT = Experiment(
    "ZK-Trace: insiders and framing",
    cells,
    [
        Table(
            "Both data sets, with three copies issued",
            outcomes,
            Plot("attack", "traced here", by="method"),
            "ZK-Trace's copies hold both carriers. Its hybrid negates the row in the weights and "
            f"randomises that in the features. {SCALE_NOTE} {PAPER_NOTE}",
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
