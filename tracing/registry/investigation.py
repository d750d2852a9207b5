"""One investigation: read the suspect, score the issued rows, and charge the budget."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import msgspec

from tracing import records
from tracing.budget import default_budget, format_budget
from tracing.certificates.screening import bias_chance
from tracing.records.finding import Finding
from tracing.records.readouts import CarrierReadout
from tracing.records.suspects import Answers, answers_model, identify
from tracing.registry.cases import shown_finding
from tracing.registry.decision import NewCase
from tracing.registry.log import Log
from tracing.registry.reading import read_suspect
from tracing.registry.release import Release
from tracing.registry.store import Store
from zkcred.arrays import Model
from zkcred.errors import BudgetSpent, MalformedInput, UnsupportedModel

_CHANCE_OF_A_MARK = 1e-7  # that an unrelated model follows the biases closely enough to be scored


def investigate(
    store: Store,
    releases: Sequence[Release],
    suspect: Model | None,
    path: Path | None,
    answers: Sequence[Answers],
    budget: Fraction | None,
) -> Finding:
    readouts = _related_readouts(store, releases, suspect, answers)
    if suspect is None:
        identity = identify(answers_model(answers[0].answers), answers[0].path)
    else:
        identity = identify(suspect, path)
    weights = None if suspect is None else identity.digest
    answered = {each.observation: each.answers for each in readouts if each.observation}
    with store.drafts() as drafts:
        for stored in filter(None, answered.values()):
            drafts.add_model(stored)
        # Scoring holds the lock, so that the case saw exactly the records that precede it.
        with store.writing() as log:
            store.check_chain(log)
            case = NewCase(log, store.doubts(log), readouts, weights)
            name = store.derive("case", case.question(list(answered), budget))[:8].hex()
            if log.finding(name) is None:
                budget = _affordable(log, budget)
                finding, notes = case.decide(name, budget, identity)
                body = msgspec.json.encode(finding)
                drafts.keep()
                log.keep_finding(name, body)
                spent = format_budget(log.spent() + budget)
                commitment = records.commit(store.derive("finding", name), body)
                log.append(
                    records.Charged(
                        name, finding.budget, weights, list(answered), commitment, spent
                    )
                )
                if notes.leads or notes.helping_slots:
                    log.append(notes)
            shown = shown_finding(store, log, releases, name)
    return msgspec.structs.replace(shown, suspect=identity)  # a stored case may name another file


def _related_readouts(
    store: Store, releases: Sequence[Release], suspect: Model | None, answers: Sequence[Answers]
) -> list[CarrierReadout]:
    """Those that resemble a base, or that show some mark although they do not. No row is used."""
    if not releases:
        raise MalformedInput("this registry has no release to trace; see `zkcred release`")
    readouts = read_suspect(store, releases, suspect, answers)
    related = [
        each
        for each in readouts
        if each.readout.related or bias_chance(each.readout.values, each.code) < _CHANCE_OF_A_MARK
    ]
    if related:
        return related
    fault = (
        f"this model has the shapes of {readouts[0].release.name}, but its weights fit no base"
        if readouts
        else "no carrier of any release matches this model"
    )
    raise UnsupportedModel(
        f"{fault}, so nothing was traced or charged; "
        "check the registry, or query a distilled model with `zkcred probes`"
    )


def _affordable(log: Log, asked: Fraction | None) -> Fraction:
    total, left = Fraction(log.created().total_budget), log.left()
    budget = asked or default_budget(left, total)
    if budget > left:
        remedy = "ask for a smaller --budget" if left else "stored cases can still be looked up"
        raise BudgetSpent(
            f"this investigation needs a false-accusation budget of {format_budget(budget)}, and "
            f"the registry has {format_budget(left)} of {format_budget(total)} left; {remedy}"
        )
    return budget
