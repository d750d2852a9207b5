"""Start a run: refuse what would fail later, and commit to its terms in the release of rounds."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tracing.carriers.interface import Plan
from tracing.carriers.rounds.carrier import fit, survey_base
from tracing.carriers.spread.directions import frozen_tensors
from tracing.carriers.spread.fitting import STRONGEST
from tracing.carriers.spread.fitting import fit as fit_spread
from tracing.codes import default_scheme
from tracing.federation.aggregators import Aggregator, Median
from tracing.federation.lifecycle import find_release, rounds_name
from tracing.federation.noise import free_bits
from tracing.federation.terms import CertifiedRounds, RunTerms
from tracing.models import describe, is_float
from tracing.planner import plan_scheme
from tracing.records.certified_rounds import PatternTerms
from tracing.registry.registry import Registry
from tracing.registry.release import Release
from tracing.updates import is_adapter
from zkcred.arrays import Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel

# Short on purpose. Training echoes a little of every client's mark into the base, and the echo's
# pull on an innocent's score grows with the square root of the length.
_SCHEME = default_scheme(1024, 4)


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
    parent: ModelLike | None,
) -> Release:
    _require_sound(terms, strength)
    if find_release(registry, rounds_name(name)) or find_release(registry, name):
        raise MalformedInput(
            f"the name {name!r} is taken; choose another, or resume with Federation.open"
        )
    model, capacity = as_model(state), registry.choose_capacity(capacity)
    length = plan_scheme(capacity, terms.colluders).length
    weights = _rehearse_release(model, length, exclude, parent)
    settings: dict[str, Any] = {"exclude": exclude, "run": terms}
    if strength != 1:
        settings["strength"] = float(strength)
    if terms.certified:
        leakage = terms.certified.correlation * math.sqrt(weights)
        settings["patterns"] = PatternTerms(leakage, free_bits(model))
    return registry.release(
        state,
        name=rounds_name(name),
        capacity=capacity,
        trained_on=trained_on,
        plans=[Plan("rounds", _SCHEME, partial(fit, settings=msgspec.to_builtins(settings)))],
        leads_only=True,
        parent=parent,
    )


def _rehearse_release(
    model: Model, length: int, exclude: list[str], parent: ModelLike | None
) -> int:
    """Refuse now what the final release would refuse. Return how many weights carry a mark."""
    public = None if parent is None else as_model(parent)
    if not is_adapter(describe(model)):
        if public is not None and frozen_tensors(model, public) is None:
            raise UnsupportedModel(
                "no tensor of the parent resembles this model's; "
                "give the model that the training starts from, or no parent"
            )
        return sum(site.size for site in survey_base(model, length, exclude))
    # One factor of each pair starts at zero, so noise stands in for what it will learn.
    random, trained = np.random.default_rng(0), dict(model)
    for name, tensor in model.items():
        if is_float(tensor.dtype) and not tensor.any():
            trained[name] = random.normal(0, 0.01, tensor.shape).astype(tensor.dtype)
    fit_spread(trained, b"", length, exclude=exclude, parent=public)
    return sum(site.size for site in survey_base(trained, length, exclude))


def _require_sound(terms: RunTerms, strength: float) -> None:
    if not isinstance(terms.aggregator, Aggregator):
        raise MalformedInput("the aggregator must be FedAvg(), FedAdam() or Median()")
    if type(terms.stale_rounds) is not int or terms.stale_rounds < 0:
        raise MalformedInput(f"stale_rounds is a whole number from 0, not {terms.stale_rounds!r}")
    if not 0 < strength <= STRONGEST:
        raise MalformedInput(f"strength is above 0 and at most {STRONGEST}, not {strength}")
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
