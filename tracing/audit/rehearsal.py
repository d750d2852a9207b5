"""Mark copies under a throwaway key, attack them, and trace what comes out.

No copy reaches a disk: one that no registry can trace is as precious as the base.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tracing import records
from tracing.attacks import Attack, data_free, severe
from tracing.audit.outcomes import Audit, Outcome
from tracing.budget import DEFAULT_BUDGET, parse_budget
from tracing.carriers.catalogue import spread_plan
from tracing.carriers.interface import Carrier, Embedder, Readout
from tracing.certificates.accusation import accuse, standard_scores
from tracing.derivation import KEY_BYTES
from tracing.models import describe, is_float
from tracing.planner import plan_scheme
from tracing.progress import track
from tracing.records.keyed_release import KeyedRelease, carrier_key
from tracing.records.standing import shares
from zkcred.arrays import Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel

Embedders: TypeAlias = Callable[[KeyedRelease], Mapping[str, Embedder]]
Reader: TypeAlias = Callable[[Carrier, Model], Readout | None]

_ROWS_SCORED = 1000
_HELD_BYTES = 1 << 30  # a smaller leak is computed once; a larger one again at each look


def audit_model(
    state: ModelLike,
    *,
    colluders: int = 8,
    capacity: int = 1000,
    exclude: Sequence[str] = (),
    attacks: Iterable[Attack] | None = None,
) -> Audit:
    """Audit the release that `Registry.release` would make of `state` with the same options."""
    base, key = as_model(state), secrets.token_bytes(KEY_BYTES)
    plan = spread_plan(plan_scheme(capacity, colluders), exclude)
    fitted = plan.fit(base, carrier_key(key, plan.kind), plan.scheme.length)
    carrier = records.CarrierTerms(plan.kind, plan.scheme, 1, dict(fitted.settings), "arrays")
    terms = records.Released("audit", "base", "", capacity, [carrier], None, [], leads_only=False)
    load = {"base": base, "arrays": fitted.arrays}.__getitem__
    return audit_release(KeyedRelease(terms, key, load), attacks=attacks)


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
    copies = _Copies(throwaway, embedders)
    first = copies.of(0)
    kinds = [kind for kind in copies.kinds if read(throwaway.carrier(kind), first)]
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
        leak = attack.leak([copies.of(slot) for slot in range(attack.colluders)])
        leak = dict(leak) if held else leak
        readouts = {kind: found for kind in kinds if (found := read(throwaway.carrier(kind), leak))}
        outcomes.append(_score(throwaway, attack, readouts, rows))
    return Audit(
        capacity=release.capacity,
        budget=DEFAULT_BUDGET,
        rows_scored=rows,
        carriers=tuple(kinds),
        not_audited=tuple(kind for kind in release.kinds if kind not in kinds),
        change=round(_change(release.base, first), 6),
        outcomes=tuple(outcomes),
    )


class _Copies:
    """The throwaway copies, which are lazy unless a carrier trains them."""

    def __init__(self, release: KeyedRelease, embedders: Embedders) -> None:
        self._release, self._embedders = release, embedders
        self._made: dict[int, Model] = {}
        self.kinds = release.kinds

    def of(self, slot: int) -> Model:
        if slot not in self._made:
            model, embedders = self._release.base, self._embedders(self._release)
            for kind in list(self.kinds):
                embed = embedders.get(kind) or self._release.carrier(kind).embed
                try:
                    model = embed(model, self._release.code(kind).row(slot)).model
                except UnsupportedModel:
                    if kind in embedders or self._made:
                        raise
                    self.kinds.remove(kind)  # it trains each copy
            self._made[slot] = model
        return self._made[slot]


def _score(
    release: KeyedRelease, attack: Attack, readouts: Mapping[str, Readout], rows: int
) -> Outcome:
    """Decide as an investigation does, where the colluders hold the first of `rows` slots."""
    slots, budget = np.arange(rows), parse_budget(DEFAULT_BUDGET)
    parts = shares([(release.terms, release.carrier_terms(kind)) for kind in readouts])
    scores, named, thresholds = np.zeros(attack.colluders), set[int](), list[float]()
    for (kind, readout), share in zip(readouts.items(), parts, strict=True):
        code, values = release.code(kind), readout.values
        result = accuse(values, code, slots, capacity=release.capacity, budget=budget, share=share)
        for decoder, _ in code.scheme.decoders:
            plain = standard_scores(values, code, slots[: attack.colluders], decoder=decoder)
            scores = np.maximum(scores, plain)
        for hit in result.hits:
            named.add(hit.slot)
            if hit.slot < attack.colluders:
                scores[hit.slot] = max(scores[hit.slot], hit.score)
        thresholds += [
            t.threshold for t in result.thresholds if t.tail == "positive" and t.threshold
        ]
    guilty = sum(slot < attack.colluders for slot in named)
    return Outcome(
        attack=attack.name,
        colluders=attack.colluders,
        named=guilty,
        innocents_named=len(named) - guilty,
        weakest=round(float(scores.min()), 1),
        strongest=round(float(scores.max()), 1),
        threshold=round(min(thresholds), 1) if thresholds else None,
        fit=round(max((readout.coverage.fit for readout in readouts.values()), default=0.0), 3),
    )


def _change(base: Model, copy: Model) -> float:
    distance = size = 0.0
    for name, before in base.items():
        if is_float(before.dtype) and not np.array_equal(before, after := copy[name]):
            before = before.astype(np.float32)
            distance += float(np.square(after - before).sum())
            size += float(np.square(before).sum())
    return math.sqrt(distance / size) if size else 0.0
