"""Mark copies under a throwaway key, attack them, and trace what comes out.

No copy reaches a disk: one that no registry can trace is as precious as the base.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np

from tracing.attacks import Attack, average, data_free, quantised, severe
from tracing.audit.outcomes import Audit, Outcome, StrengthTrial
from tracing.audit.parents import with_parent
from tracing.budget import DEFAULT_BUDGET, parse_budget
from tracing.carriers.catalogue import spread_plan
from tracing.carriers.interface import Carrier, Embedder, Embedding, Parent, Readout, Row
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.certificates.accusation import standard_scores
from tracing.certificates.thresholds import lowest_threshold
from tracing.derivation import KEY_BYTES
from tracing.formats import ModelFile
from tracing.models import describe, is_float
from tracing.planner import plan_scheme
from tracing.progress import track
from tracing.records.keyed_release import KeyedRelease
from tracing.records.readouts import CarrierReadout, read_weights, score_readouts
from zkcred.arrays import Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel

Embedders: TypeAlias = Callable[[KeyedRelease], Mapping[str, Embedder]]
Reader: TypeAlias = Callable[[Carrier, Model], Readout | None]

_ROWS_SCORED = 1000
_STRENGTHS = (0.5, 1.0, 2.0)
_HELD_BYTES = 1 << 30  # a smaller leak is computed once, and a larger one at each reading


def audit_model(
    state: ModelLike,
    *,
    colluders: int = 8,
    capacity: int = 1000,
    exclude: Sequence[str] = (),
    parent: ModelLike | None = None,
    strength: float = 1.0,
    attacks: Iterable[Attack] | None = None,
) -> Audit:
    """Audit the release that `Registry.release` would make of `state` with the same options."""
    public = None if parent is None else as_model(parent)
    release = trial_release(state, colluders, capacity, exclude, public, strength)
    return audit_release(release, parent=public, attacks=attacks)


def trial_release(
    state: ModelLike,
    colluders: int,
    capacity: int,
    exclude: Sequence[str],
    public: Model | None,
    strength: float,
) -> KeyedRelease:
    source = state.path if isinstance(state, ModelFile) else None
    plan = spread_plan(plan_scheme(capacity, colluders), exclude, strength, public, source)
    key = secrets.token_bytes(KEY_BYTES)
    return KeyedRelease.in_memory(as_model(state), [plan], key, capacity)


def audit_release(
    release: KeyedRelease,
    *,
    parent: ModelLike | None = None,
    attacks: Iterable[Attack] | None = None,
    embedders: Embedders = lambda release: {},
    read: Reader | None = None,
) -> Audit:
    """Audit a release's base, carriers and codes. Its own key, rows and budget are not touched.

    The leaker and the reader both get `parent`, or else the release's own. `attacks` replace the
    data-free ones. For carriers that need the model run, `embedders` gives the throwaway release's
    stand-ins for `embed`, and `read` observes a leak.
    """
    if release.terms.leads_only:
        raise MalformedInput(f"{release.name} is a training run; audit its final release instead")
    throwaway = release.rekeyed(secrets.token_bytes(KEY_BYTES))
    public = release.parent if parent is None else as_model(parent)
    rehearsal = _Rehearsal(throwaway, _study(throwaway, public), embedders, read)
    kinds = [each.kind for each in rehearsal.read_all(rehearsal.copy(0))]
    if not kinds:
        raise UnsupportedModel(
            f"the carriers of {release.name} need the model to run; see ml_adapters.pytorch.audit"
        )
    rehearsal.kinds = kinds
    strengths: list[StrengthTrial] = []
    if attacks is None:
        colluders = release.carrier_terms(kinds[0]).scheme.colluders
        carrier = throwaway.carrier(kinds[0])
        special = with_parent(carrier, public) if isinstance(carrier, SpreadCarrier) else []
        attacks = [*data_free(colluders), *special, *severe(colluders)]
        if kinds == ["spread"]:
            telling = special[0] if special and public else _rounded_average(colluders)
            strengths = [rehearsal.at_strength(factor, telling) for factor in _STRENGTHS]
    possible = [attack for attack in attacks if attack.colluders <= rehearsal.rows]
    return Audit(
        capacity=release.capacity,
        budget=DEFAULT_BUDGET,
        rows_scored=rehearsal.rows,
        carriers=tuple(kinds),
        not_audited=tuple(kind for kind in release.kinds if kind not in kinds),
        change=rehearsal.change(),
        outcomes=tuple(map(rehearsal.outcome, track(possible, "Attacking"))),
        strengths=tuple(strengths),
    )


def _study(release: KeyedRelease, parent: Model | None) -> dict[str, Parent]:
    """The parent as each carrier that has a use for it reads with it."""
    if parent is None:
        return {}
    studies = {kind: release.carrier(kind).study_parent(parent) for kind in release.kinds}
    found = {
        kind: Parent("", lambda: parent, dict(studied))
        for kind, studied in studies.items()
        if studied is not None
    }
    if not found:
        raise UnsupportedModel(
            f"the parent does not fit {release.name}; give the model that it was fine-tuned from"
        )
    return found


def _rounded_average(colluders: int) -> Attack:
    return Attack(f"int4 average of {colluders}", colluders, lambda c: quantised(average(c), 4))


class _Rehearsal:
    """Copies of a throwaway release, and what its carriers read from their leaks."""

    def __init__(
        self,
        release: KeyedRelease,
        parents: Mapping[str, Parent],
        embedders: Embedders,
        read: Reader | None,
    ) -> None:
        self._release, self._parents, self._embedders, self._read = (
            release,
            parents,
            embedders,
            read,
        )
        self._untrained = set(release.trained_kinds()) - set(embedders(release))
        self.kinds = [kind for kind in release.kinds if kind not in self._untrained]
        self.rows = min(release.capacity, _ROWS_SCORED)
        self.copy = cache(self._mark)

    def _mark(self, slot: int) -> Model:
        skipped = dict.fromkeys(self._untrained, _leave_unmarked)
        return self._release.mark(slot, {**skipped, **self._embedders(self._release)})[0]

    def read_all(self, leak: Model) -> list[CarrierReadout]:
        return [found for kind in self.kinds if (found := self._read_one(kind, leak))]

    def _read_one(self, kind: str, leak: Model) -> CarrierReadout | None:
        if self._read is None or kind in self._parents:
            return read_weights(self._release, kind, leak, self._parents.get(kind))
        readout = self._read(self._release.carrier(kind), leak)
        return None if readout is None else CarrierReadout(self._release, kind, readout)

    def outcome(self, attack: Attack) -> Outcome:
        leak = attack.leak([self.copy(slot) for slot in range(attack.colluders)])
        if sum(spec.nbytes for spec in describe(leak).values()) <= _HELD_BYTES:
            leak = dict(leak)
        return _outcome(self._release.name, attack, self.read_all(leak), self.rows)

    def change(self) -> float:
        return round(_change(self._release.base, self.copy(0)), 6)

    def at_strength(self, factor: float, attack: Attack) -> StrengthTrial:
        release = self._release.strengthened(factor)
        other = _Rehearsal(release, self._parents, self._embedders, self._read)
        other.kinds = self.kinds
        fewer = replace(attack, colluders=min(attack.colluders, self.rows))
        return StrengthTrial(factor, other.change(), other.outcome(fewer))


def _leave_unmarked(model: Model, row: Row) -> Embedding:
    return Embedding(model, lambda _: np.full(len(row), np.nan))


def _outcome(release: str, attack: Attack, readouts: list[CarrierReadout], rows: int) -> Outcome:
    """Decide as an investigation does, where the colluders hold the first of `rows` slots."""
    colluders, scores = np.arange(attack.colluders), np.zeros(attack.colluders)
    scored = score_readouts(readouts, {release: np.arange(rows)}, parse_budget(DEFAULT_BUDGET))
    hits = [hit for _, result in scored for hit in result.hits]
    for each in readouts:
        for decoder, _ in each.code.scheme.decoders:
            for values in each.by_reader.values():
                found = standard_scores(values, each.code, colluders, decoder=decoder)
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
