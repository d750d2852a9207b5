"""Start a run: refuse what would fail later, and commit to its terms in the release of rounds."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec

from tracing.carriers.interface import Plan
from tracing.carriers.rounds.carrier import fit
from tracing.carriers.spread.survey import survey
from tracing.codes import default_scheme
from tracing.federation.aggregators import Aggregator, Median
from tracing.federation.lifecycle import find_release, rounds_name
from tracing.federation.noise import free_bits
from tracing.federation.terms import CertifiedRounds, RunTerms
from tracing.planner import plan_scheme
from tracing.records.certified_rounds import PatternTerms
from tracing.registry.registry import Registry
from tracing.registry.release import Release
from zkcred.arrays import ModelLike, as_model
from zkcred.errors import MalformedInput

# Short on purpose. Training echoes a little of every client's mark into the base, and the echo's
# pull on an innocent's score grows with the square root of the length.
_SCHEME = default_scheme(1024, 4)
_STRONGEST = 10


def release_rounds(
    registry: Registry,
    state: ModelLike,
    *,
    name: str,
    terms: RunTerms,
    strength: float,
    capacity: int | None,
    exclude: list[str],
    trained_on: str | Iterable[str],
) -> Release:
    _require_sound(terms, strength)
    if find_release(registry, rounds_name(name)) or find_release(registry, name):
        raise MalformedInput(
            f"the name {name!r} is taken; choose another, or resume with Federation.open"
        )
    model, capacity = as_model(state), registry.choose_capacity(capacity)
    # A model too small for the final code is refused now, and not after the training.
    sites = survey(model, plan_scheme(capacity, terms.colluders).length, exclude)
    settings: dict[str, Any] = {"exclude": exclude, "run": terms}
    if strength != 1:
        settings["strength"] = float(strength)
    if terms.certified:
        leakage = terms.certified.correlation * math.sqrt(sum(site.size for site in sites))
        settings["patterns"] = PatternTerms(leakage, free_bits(model))
    return registry.release(
        state,
        name=rounds_name(name),
        capacity=capacity,
        trained_on=trained_on,
        plans=[Plan("rounds", _SCHEME, partial(fit, settings=msgspec.to_builtins(settings)))],
        leads_only=True,
    )


def _require_sound(terms: RunTerms, strength: float) -> None:
    if not isinstance(terms.aggregator, Aggregator):
        raise MalformedInput("the aggregator must be FedAvg(), FedAdam() or Median()")
    if type(terms.stale_rounds) is not int or terms.stale_rounds < 0:
        raise MalformedInput(f"stale_rounds is a whole number from 0, not {terms.stale_rounds!r}")
    if not 0 < strength <= _STRONGEST:
        raise MalformedInput(f"strength is above 0 and at most {_STRONGEST}, not {strength}")
    if terms.certified is None:
        return
    if not isinstance(terms.certified, CertifiedRounds):
        raise MalformedInput("certify_rounds must be True, False or a CertifiedRounds")
    if isinstance(terms.aggregator, Median):
        raise MalformedInput(
            "one reply can decide a median, so no small noise hides its pattern; "
            "certify rounds with FedAvg() or FedAdam()"
        )
    if terms.stale_rounds:
        raise MalformedInput(
            "a stale reply would carry one pattern into two rounds; "
            "choose either certify_rounds or stale_rounds"
        )
