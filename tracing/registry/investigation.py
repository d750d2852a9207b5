"""One investigation: read the suspect, score the issued rows, and charge the ledger."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

import msgspec
import numpy as np

from tracing import records
from tracing.budget import format_budget
from tracing.certificates.accusation import accuse, innocent_histogram
from tracing.codes import Slots
from tracing.records.finding import (
    Accused,
    Curve,
    Finding,
    Lead,
    Named,
    Reading,
    Threshold,
    verdict_for,
)
from tracing.records.standing import shares
from tracing.records.suspects import Answers
from tracing.registry.log import Log
from tracing.registry.looks import Look, look_at
from tracing.registry.release import Release
from tracing.registry.store import Store
from zkcred.arrays import Model
from zkcred.errors import BudgetSpent, MalformedInput, UnsupportedModel
from zkcred.model_digest import digest

Entry = TypeVar("Entry", bound=Named)


def investigate(
    store: Store,
    releases: Sequence[Release],
    suspect: Model | None,
    answers: Sequence[Answers],
    budget: Fraction,
) -> Finding:
    if not releases:
        raise MalformedInput("this registry has no release to trace; see `zkcred release`")
    looks = look_at(store, releases, suspect, answers)
    if not looks:
        raise UnsupportedModel(
            "no carrier of any release matches this model, so nothing was traced or charged; "
            "check the registry, or query a distilled model with `zkcred probes`"
        )
    weights = None if suspect is None else digest(suspect).hex()
    answered = {look.observation: look.answers for look in looks if look.observation}
    observations = list(answered)
    with store.drafts() as drafts:
        for stored in filter(None, answered.values()):
            drafts.add_model(stored)
        # Scoring holds the lock, so that the case saw exactly the records that precede it.
        with store.writing() as log:
            names = dict.fromkeys(look.release.name for look in looks)
            issued = {name: log.issued(name) for name in names}
            counts = [(name, len(slots)) for name, slots in issued.items()]
            question = msgspec.json.encode([weights, observations, counts, format_budget(budget)])
            case = store.derive("case", question.decode())[:8].hex()
            body = log.finding(case)
            if body is None:
                _require_funds(log, budget)
                body = msgspec.json.encode(_decide(log, case, looks, issued, budget))
                sealed = records.commit(store.derive("finding", case), body)
                drafts.keep()
                log.keep_finding(case, body)
                log.append(
                    records.Charged(case, format_budget(budget), weights, observations, sealed)
                )
    return msgspec.json.decode(body, type=Finding)


def _require_funds(log: Log, budget: Fraction) -> None:
    total = Fraction(log.created().total_budget)
    left = total - log.spent()
    if budget > left:
        remedy = "ask for a smaller --budget" if left else "stored cases can still be looked up"
        raise BudgetSpent(
            f"this investigation needs a false-accusation budget of {format_budget(budget)}, and "
            f"the registry has {format_budget(left)} of {format_budget(total)} left; {remedy}"
        )


def _decide(
    log: Log, case: str, looks: list[Look], issued: Mapping[str, Slots], budget: Fraction
) -> Finding:
    parts = shares([(look.release.terms, look.release.carrier_terms(look.kind)) for look in looks])
    named: list[Named] = []
    readings = []
    for look, share in zip(looks, parts, strict=True):
        found, reading = _score(log, look, issued[look.release.name], budget, share)
        named += found
        readings.append(reading)

    certified = [entry for entry in named if isinstance(entry, Accused)]
    certified.sort(key=lambda entry: (entry.tail != "positive", Decimal(entry.bound)))
    accused = _once_each(certified)
    # A copy of a release that was trained on V's copies inherits V's marks: they are no lead.
    sources = {entry.release for entry in named}
    inherited = {
        name
        for look in looks
        if look.release.name in sources
        for name in look.release.terms.trained_on
    }
    open_leads = [e for e in named if isinstance(e, Lead) and e.release not in inherited]
    open_leads.sort(key=lambda entry: (entry.tail != "positive", -entry.score))
    known = {entry.name for entry in accused}
    leads = tuple(entry for entry in _once_each(open_leads) if entry.name not in known)

    closest = max(readings, key=lambda reading: reading.coverage.fit)
    release = next((entry.release for entry in (*accused, *leads)), closest.release)
    verdict = verdict_for(accused, leads)
    return Finding(case, release, verdict, format_budget(budget), accused, leads, tuple(readings))


def _once_each(entries: list[Entry]) -> tuple[Entry, ...]:
    first: dict[str, Entry] = {}
    for entry in entries:
        first.setdefault(entry.name, entry)
    return tuple(first.values())


def _score(
    log: Log, look: Look, slots: Slots, budget: Fraction, share: Fraction
) -> tuple[list[Named], Reading]:
    release, values, code = look.release, look.readout.values, look.release.code(look.kind)
    result = accuse(values, code, slots, capacity=release.capacity, budget=budget, share=share)
    doubt = log.why_uncertified(release.terms)
    passed = [*result.hits, *result.leads]
    if release.terms.leads_only:
        # Training undoes a little of each client's mark, which leaves its inverse in the base.
        passed = [hit for hit in passed if hit.tail == "positive"]
    probes = look.observation.probes if look.observation else None
    source = release.name, look.kind, probes
    named: list[Named] = []
    for hit in passed:
        scores = round(hit.score, 2), round(hit.threshold, 2)
        fields = (*source, log.name_of(hit.slot), hit.tail, hit.decoder, *scores)
        reason = doubt or ("its certificate exceeds the budget" if hit in result.leads else None)
        named.append(Lead(*fields, reason) if reason else Accused(*fields, hit.bound))
    decoder = passed[0].decoder if passed else code.scheme.decoders[-1][0]
    curve = innocent_histogram(values, code, decoder=decoder)
    return named, Reading(
        *source,
        share=str(share),
        capacity=release.capacity,
        issued=len(slots),
        positions=len(values),
        erased=int(np.isnan(values).sum()),
        coverage=look.readout.coverage,
        thresholds=tuple(
            Threshold(each.decoder, each.tail, each.threshold and round(each.threshold, 2))
            for each in result.thresholds
        ),
        innocent=Curve(decoder, [(round(z, 2), round(density, 4)) for z, density in curve]),
    )
