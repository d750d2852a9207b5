"""One investigation: read the suspect, score the issued rows, and charge the budget."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import msgspec

from tracing import records
from tracing.budget import default_budget, format_budget
from tracing.certificates.screening import shows_mark
from tracing.formats import ModelFile
from tracing.formats.packed import unread_packing
from tracing.models import describe
from tracing.records.finding import NOT_ALL_READ, Finding, SuspectFile
from tracing.records.readouts import CarrierReadout
from tracing.records.suspects import Answers, Transcript, answers_model, identify
from tracing.registry.cases import shown_finding
from tracing.registry.decision import NewCase
from tracing.registry.log import Log
from tracing.registry.new_parents import accept_parent
from tracing.registry.reading import read_suspect, read_transcript
from tracing.registry.release import Release
from tracing.registry.store import Store
from tracing.updates import is_adapter
from zkcred.arrays import Model
from zkcred.errors import BudgetSpent, MalformedInput, UnsupportedModel


def investigate(
    store: Store,
    releases: Sequence[Release],
    suspect: Model | None,
    path: Path | None,
    answers: Sequence[Answers],
    budget: Fraction | None,
    parent: Model | None = None,
) -> Finding:
    if not releases:
        raise MalformedInput("this registry has no release to trace; see `zkcred release`")
    public = "" if parent is None else accept_parent(store, releases, parent)
    readouts = _related(read_suspect(store, releases, suspect, answers, public), suspect)
    if suspect is None:
        identity = identify(answers_model(answers[0].answers), answers[0].path)
    else:
        identity = identify(suspect, path)
    shown = _open_case(store, releases, readouts, identity, budget, weighed=suspect is not None)
    if suspect is not None and (unread := _unread_weights(suspect)):
        cautions = (*shown.cautions, f"{NOT_ALL_READ}: {unread}.")
        return msgspec.structs.replace(shown, cautions=cautions)
    return shown


def investigate_transcript(
    store: Store,
    releases: Sequence[Release],
    release: Release,
    transcript: Transcript,
    budget: Fraction | None,
) -> Finding:
    read = read_transcript(release, transcript)
    if not _is_related(read):
        fit = read.readout.coverage.fit
        raise UnsupportedModel(
            f"the answers do not fit the base of {release.name} (fit {fit:.0%}) and show no mark, "
            f"so nothing was traced or charged; {transcript.likely_cause}"
        )
    identity = identify(transcript.stored, transcript.path)
    return _open_case(store, releases, [read], identity, budget, weighed=False)


def _open_case(
    store: Store,
    releases: Sequence[Release],
    readouts: Sequence[CarrierReadout],
    identity: SuspectFile,
    budget: Fraction | None,
    *,
    weighed: bool,
) -> Finding:
    """Charge for the readouts, unless that case is stored. `weighed`: the suspect is weights."""
    weights = identity.digest if weighed else None
    answered = {each.observation: each.answers for each in readouts if each.observation}
    with store.drafts() as drafts:
        for stored in filter(None, answered.values()):
            drafts.add_model(stored)
        # Scoring holds the lock, so that the case saw exactly the records that precede it.
        with store.writing() as log:
            store.check_chain(log)
            case = NewCase(log, store.doubts(log), readouts, weights, releases)
            name = case.name(store, list(answered), budget)
            if log.finding(name) is None:
                budget = affordable(log, budget)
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
            any_sealed = log.last(records.Sealed) is not None
    if any_sealed:
        from tracing.registry.seal_secrets import read_seals

        read_seals(store, releases, shown, readouts)
        with store.reading() as log:
            shown = shown_finding(store, log, releases, name)
    # A stored case may be of another file, of which the same was read.
    return msgspec.structs.replace(shown, suspect=identity)


def _is_related(read: CarrierReadout) -> bool:
    """Whether it resembles a base, or shows some mark although it does not. No row is used."""
    return read.readout.related or shows_mark(read.readout.values, read.code)


def _related(readouts: list[CarrierReadout], suspect: Model | None) -> list[CarrierReadout]:
    if related := list(filter(_is_related, readouts)):
        return related
    if suspect is not None and (unread := _unread_weights(suspect)):
        raise UnsupportedModel(f"nothing was traced or charged: {unread}")
    if not readouts and suspect is not None and is_adapter(describe(suspect)):
        raise UnsupportedModel(
            "this LoRA adapter matches no release, so nothing was traced or charged; if it was "
            "extracted from a copy, give the model that it applies to as --parent"
        )
    fault = (
        f"this model has the shapes of {readouts[0].release.name}, but its weights fit no base"
        if readouts
        else "no carrier of any release matches this model"
    )
    raise UnsupportedModel(
        f"{fault}, so nothing was traced or charged; "
        "check the registry and any --parent, or query a distilled model with `zkcred probes`"
    )


def _unread_weights(suspect: Model) -> str | None:
    """Why weights of the suspect went unread, if any may have. They could have been the copy."""
    if isinstance(suspect, ModelFile) and suspect.unread:
        return suspect.unread[0]
    return unread_packing(suspect)


def affordable(log: Log, asked: Fraction | None) -> Fraction:
    total, left = Fraction(log.created().total_budget), log.left()
    budget = asked or default_budget(left, total)
    if budget > left:
        remedy = "ask for a smaller --budget" if left else "stored cases can still be looked up"
        raise BudgetSpent(
            f"this investigation needs a false-accusation budget of {format_budget(budget)}, and "
            f"the registry has {format_budget(left)} of {format_budget(total)} left; {remedy}"
        )
    return budget
