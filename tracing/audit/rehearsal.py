"""Mark copies under a throwaway key, attack them, and trace what comes out.

No copy reaches a disk: one that no registry can trace is as precious as the base.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from tracing.attacks import Attack, data_free, severe
from tracing.audit.outcomes import Audit, Outcome
from tracing.budget import DEFAULT_BUDGET, parse_budget
from tracing.carriers.catalogue import spread_plan
from tracing.carriers.interface import Carrier, Embedder, Embedding, Readout, Row
from tracing.certificates.accusation import standard_scores
from tracing.certificates.thresholds import lowest_threshold
from tracing.derivation import KEY_BYTES
from tracing.models import describe, is_float
from tracing.planner import plan_scheme
from tracing.progress import track
from tracing.records.keyed_release import KeyedRelease
from tracing.records.readouts import CarrierReadout, score_readouts
from zkcred.arrays import Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel

Embedders: TypeAlias = Callable[[KeyedRelease], Mapping[str, Embedder]]
Reader: TypeAlias = Callable[[Carrier, Model], Readout | None]

_ROWS_SCORED = 1000
_HELD_BYTES = 1 << 30  # a smaller leak is computed once, and a larger one at each reading


def audit_model(
    state: ModelLike,
    *,
    colluders: int = 8,
    capacity: int = 1000,
    exclude: Sequence[str] = (),
    attacks: Iterable[Attack] | None = None,
) -> Audit:
    """Audit the release that `Registry.release` would make of `state` with the same options."""
    plan = spread_plan(plan_scheme(capacity, colluders), exclude)
    key = secrets.token_bytes(KEY_BYTES)
    release = KeyedRelease.in_memory(as_model(state), [plan], key, capacity)
    return audit_release(release, attacks=attacks)


def audit_release(
    release: KeyedRelease,
    *,
    attacks: Iterable[Attack] | None = None,
    embedders: Embedders = lambda release: {},
    read: Reader = lambda carrier, suspect: carrier.read(suspect),
) -> Audit:
    """Audit a release's base, carriers and codes. Its own key, rows and budget are not touched.

    `attacks` replace the data-free ones. For carriers that need the model run, `embedders` gives
    the throwaway release's stand-ins for `embed`, and `read` observes a leak.
    """
    if release.terms.leads_only:
        raise MalformedInput(f"{release.name} is a training run; audit its final release instead")
    throwaway = release.rekeyed(secrets.token_bytes(KEY_BYTES))
    untrained = set(throwaway.trained_kinds()) - set(embedders(throwaway))

    @cache
    def copy_of(slot: int) -> Model:
        skipped = dict.fromkeys(untrained, _leave_unmarked)
        return throwaway.mark(slot, {**skipped, **embedders(throwaway)})[0]

    def read_all(leak: Model, kinds: Iterable[str]) -> list[CarrierReadout]:
        found = {kind: read(throwaway.carrier(kind), leak) for kind in kinds}
        return [CarrierReadout(throwaway, kind, each) for kind, each in found.items() if each]

    marked = [kind for kind in release.kinds if kind not in untrained]
    kinds = [each.kind for each in read_all(copy_of(0), marked)]
    if not kinds:
        raise UnsupportedModel(
            f"the carriers of {release.name} need the model to run; see ml_adapters.pytorch.audit"
        )
    if attacks is None:
        colluders = release.carrier_terms(kinds[0]).scheme.colluders
        attacks = [*data_free(colluders), *severe(colluders)]
    rows = min(release.capacity, _ROWS_SCORED)
    held = sum(spec.nbytes for spec in describe(release.base).values()) <= _HELD_BYTES
    outcomes = []
    for attack in track([each for each in attacks if each.colluders <= rows], "Attacking"):
        leak = attack.leak([copy_of(slot) for slot in range(attack.colluders)])
        readouts = read_all(dict(leak) if held else leak, kinds)
        outcomes.append(_outcome(release.name, attack, readouts, rows))
    return Audit(
        capacity=release.capacity,
        budget=DEFAULT_BUDGET,
        rows_scored=rows,
        carriers=tuple(kinds),
        not_audited=tuple(kind for kind in release.kinds if kind not in kinds),
        change=round(_change(release.base, copy_of(0)), 6),
        outcomes=tuple(outcomes),
    )


def _leave_unmarked(model: Model, row: Row) -> Embedding:
    return Embedding(model, lambda _: np.full(len(row), np.nan))


def _outcome(release: str, attack: Attack, readouts: list[CarrierReadout], rows: int) -> Outcome:
    """Decide as an investigation does, where the colluders hold the first of `rows` slots."""
    colluders, scores = np.arange(attack.colluders), np.zeros(attack.colluders)
    scored = score_readouts(readouts, {release: np.arange(rows)}, parse_budget(DEFAULT_BUDGET))
    hits = [hit for _, result in scored for hit in result.hits]
    for each in readouts:
        for decoder, _ in each.code.scheme.decoders:
            found = standard_scores(each.readout.values, each.code, colluders, decoder=decoder)
            scores = np.maximum(scores, found)
    for hit in hits:
        if hit.slot < attack.colluders:
            scores[hit.slot] = max(scores[hit.slot], hit.score)
    named = {hit.slot for hit in hits}
    threshold = lowest_threshold(each for _, result in scored for each in result.thresholds)
    guilty = sum(slot < attack.colluders for slot in named)
    return Outcome(
        attack=attack.name,
        colluders=attack.colluders,
        named=guilty,
        innocents_named=len(named) - guilty,
        weakest=round(float(scores.min()), 1),
        strongest=round(float(scores.max()), 1),
        threshold=round(threshold, 1) if threshold else None,
        fit=round(max((each.readout.coverage.fit for each in readouts), default=0.0), 3),
    )


def _change(base: Model, copy: Model) -> float:
    distance = size = 0.0
    for name, before in base.items():
        if is_float(before.dtype) and not np.array_equal(before, after := copy[name]):
            before = before.astype(np.float32)
            distance += float(np.square(after - before).sum())
            size += float(np.square(before).sum())
    return math.sqrt(distance / size) if size else 0.0
