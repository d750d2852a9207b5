"""One investigation: read the suspect, score the issued rows, and charge the ledger."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

import msgspec
import numpy as np

from tracing import records
from tracing.budget import format_budget
from tracing.certificates.accusation import Accusation, innocent_histogram
from tracing.codes import Slots
from tracing.records.finding import (
    Accused,
    Curve,
    Finding,
    Lead,
    Named,
    Reading,
    verdict_for,
)
from tracing.records.readouts import CarrierReadout, score_readouts
from tracing.records.suspects import Answers
from tracing.registry.log import Log
from tracing.registry.reading import read_suspect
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
    readouts = read_suspect(store, releases, suspect, answers)
    if not readouts:
        raise UnsupportedModel(
            "no carrier of any release matches this model, so nothing was traced or charged; "
            "check the registry, or query a distilled model with `zkcred probes`"
        )
    weights = None if suspect is None else digest(suspect).hex()
    answered = {each.observation: each.answers for each in readouts if each.observation}
    observations = list(answered)
    with store.drafts() as drafts:
        for stored in filter(None, answered.values()):
            drafts.add_model(stored)
        # Scoring holds the lock, so that the case saw exactly the records that precede it.
        with store.writing() as log:
            names = dict.fromkeys(each.release.name for each in readouts)
            issued = {name: log.issued(name) for name in names}
            counts = [(name, len(slots)) for name, slots in issued.items()]
            question = msgspec.json.encode([weights, observations, counts, format_budget(budget)])
            case = store.derive("case", question.decode())[:8].hex()
            body = log.finding(case)
            if body is None:
                _require_funds(log, budget)
                body = msgspec.json.encode(_decide(log, case, readouts, issued, budget))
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
    log: Log,
    case: str,
    readouts: list[CarrierReadout],
    issued: Mapping[str, Slots],
    budget: Fraction,
) -> Finding:
    named: list[Named] = []
    readings = []
    for each, (share, result) in zip(
        readouts, score_readouts(readouts, issued, budget), strict=True
    ):
        found, reading = _describe(log, each, len(issued[each.release.name]), share, result)
        named += found
        readings.append(reading)

    certified = [entry for entry in named if isinstance(entry, Accused)]
    certified.sort(key=lambda entry: (entry.tail != "positive", Decimal(entry.bound)))
    accused = _once_each(certified)
    # A copy of a release that was trained on V's copies inherits V's marks: they are no lead.
    sources = {entry.release for entry in named}
    inherited = {
        name
        for each in readouts
        if each.release.name in sources
        for name in each.release.terms.trained_on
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


def _describe(
    log: Log, read: CarrierReadout, issued: int, share: Fraction, result: Accusation
) -> tuple[list[Named], Reading]:
    """The names that one readout gave, and what the finding shows of it."""
    release, values, code = read.release, read.readout.values, read.code
    doubt = log.why_uncertified(release.terms)
    passed = [*result.hits, *result.leads]
    if release.terms.leads_only:
        # Training undoes a little of each client's mark, which leaves its inverse in the base.
        passed = [hit for hit in passed if hit.tail == "positive"]
    probes = read.observation.probes if read.observation else None
    source = release.name, read.kind, probes
    named: list[Named] = []
    for hit in passed:
        fields = (*source, log.name_of(hit.slot), hit.tail, hit.decoder, hit.score, hit.threshold)
        reason = doubt or ("its certificate exceeds the budget" if hit in result.leads else None)
        named.append(Lead(*fields, reason) if reason else Accused(*fields, hit.bound))
    decoder = passed[0].decoder if passed else code.scheme.decoders[-1][0]
    curve = innocent_histogram(values, code, decoder=decoder)
    return named, Reading(
        *source,
        share=str(share),
        capacity=release.capacity,
        issued=issued,
        positions=len(values),
        erased=int(np.isnan(values).sum()),
        coverage=read.readout.coverage,
        thresholds=result.thresholds,
        innocent=Curve(decoder, [(round(z, 2), round(density, 4)) for z, density in curve]),
    )
