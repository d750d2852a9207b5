"""Trace real fine-tunes after a leaker has used their public parent to strip the mark."""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.fine_tunes import FINE_TUNES, fine_tune, q4_0
from benchmarks.support.handouts import RECIPIENTS, handout, summarised
from tracing import attacks
from tracing.carriers.catalogue import spread_plan
from tracing.planner import plan_scheme
from tracing.records.keyed_release import KeyedRelease
from zkcred.arrays import Model

RANKS = (2, 4, 8, 16, 32, 64)
OWNER = RECIPIENTS[0]
SCHEME = plan_scheme(1000)
_LEAK = "model", "parent given", "leak"


@cache
def rehearsal(model: str, with_parent: bool, strength: float = 1) -> KeyedRelease:
    """The leaker's own release, under its own key. It is given the base, which no leaker has."""
    tuned = fine_tune(model)
    plan = spread_plan(SCHEME, (), strength, tuned.parent if with_parent else None)
    return KeyedRelease.in_memory(tuned.base, [plan], bytes(32), 1000)


def mark_left(own: KeyedRelease, leak: Model) -> float:
    """The share of slot 0's mark that a plain sum finds."""
    values = own.carrier("spread").read(leak).values
    return float(np.nanmean(values * (2.0 * own.code("spread").row(0) - 1)))


def extraction(model: str, own: KeyedRelease, copy: Model, rank: int, cancel: float) -> Model:
    """The leaker spares the embeddings, which are unmarked, and so keeps more of the gain."""
    public = fine_tune(model).public
    marked = [name for site in own.carrier("spread").sites for name in site.names]
    inner = {name: public[name] for name in marked if name in public}
    return q4_0(attacks.extracted(copy, inner, rank, cancel))


@cache
def best_cancellation(model: str, with_parent: bool, rank: int) -> float:
    """The sum is linear in the cancellation, so two trials find where it is zero."""
    own = rehearsal(model, with_parent)
    copy = dict(own.mark(0)[0])
    at_0, at_2 = (mark_left(own, extraction(model, own, copy, rank, cancel)) for cancel in (0, 2))
    return 2 * at_0 / (at_0 - at_2)


@cache
def rounded_divergences(model: str) -> tuple[float, float]:
    tuned = fine_tune(model)
    return tuned.divergence(q4_0(tuned.base)), tuned.divergence(q4_0(tuned.untuned()))


def gain_kept(model: str, leak: Model) -> float:
    """0 if the leak is as far from the base as the parent at Q4_0, and 1 if as near as the base."""
    best, worst = rounded_divergences(model)
    return (worst - fine_tune(model).divergence(leak)) / (worst - best)


def extractions(model: str, with_parent: bool, key: int) -> list[Row]:
    tuned, own, rows = fine_tune(model), rehearsal(model, with_parent), []
    given = "at release" if with_parent else "at the trace"
    with handout(tuned.base, tuned.parent if with_parent else None) as out:
        copy = dict(out.copy(OWNER))
        for rank in RANKS:
            leak = extraction(model, own, copy, rank, best_cancellation(model, with_parent, rank))
            row = out.trace(leak, [OWNER], None if with_parent else tuned.parent)
            if key == 0:  # the key hardly changes it
                row["gain kept"] = gain_kept(model, leak)
            rows.append({"model": model, "parent given": given, "leak": f"rank {rank}"} | row)
    return rows


@cache
def frozen_name(model: str) -> str:
    """A large matrix in the middle of the network."""
    sites = rehearsal(model, False).carrier("spread").sites
    known = [site for site in sites if site.names[0] in fine_tune(model).public]
    return max(known[len(known) // 2 :], key=lambda site: site.size).names[0]


def partly_frozen(model: str) -> Model:
    """A full fine-tune has no frozen matrix, so give it one."""
    tuned, name = fine_tune(model), frozen_name(model)
    return {**tuned.base, name: tuned.public[name]}


def inverted(model: str, copy: Model, times: float) -> Model:
    name = frozen_name(model)
    matrix = {name: copy[name].astype(np.float32)}
    return attacks.frozen_inverted(matrix, fine_tune(model).public, [name], times)


@cache
def best_inversion(model: str) -> float:
    """Left unrounded, the one matrix outweighs all the others, so a little of it cancels them."""
    own = KeyedRelease.in_memory(partly_frozen(model), [spread_plan(SCHEME)], bytes(32), 1000)
    copy = dict(own.mark(0)[0])
    rounded = q4_0(copy)
    at_1, at_2 = (mark_left(own, rounded | dict(inverted(model, copy, t))) for t in (0.1, 0.2))
    return 0.1 + 0.1 * at_1 / (at_1 - at_2)


def inversions(model: str) -> list[Row]:
    with handout(partly_frozen(model)) as out:
        copy = dict(out.copy(OWNER))
        rounded = q4_0(copy)
        leaks = {
            "a frozen matrix inverted 20 times": rounded | q4_0(inverted(model, copy, 20)),
            "the same to cancel, and left unrounded": rounded
            | dict(inverted(model, copy, best_inversion(model))),
        }
        return [
            {"model": model, "parent given": "never", "leak": name} | out.trace(leak, [OWNER])
            for name, leak in leaks.items()
        ]


def cells(settings: Settings) -> Mapping[str, Cell]:
    found: dict[str, Cell] = {}
    for model in FINE_TUNES:
        for key in range(settings.pick(1, 10)):
            found[f"{model} {key}"] = partial(extractions, model, True, key)
            found[f"{model} inverted {key}"] = partial(inversions, model)
            # A full fine-tune gets the same mark either way.
            if model == "merged LoRA":
                found[f"{model} already out {key}"] = partial(extractions, model, False, key)
    return found


def gains(rows: list[Row]) -> list[Row]:
    return [
        {column: row[column] for column in (*_LEAK, "gain kept")}
        for row in rows
        if "gain kept" in row
    ]


EXPERIMENT = Experiment(
    "Fine-tunes of public models",
    cells,
    [
        Table("Who is named", lambda rows: summarised(rows, *_LEAK), note="Every leak is at Q4_0."),
        Table("What the leaker keeps of the fine-tune", gains),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
