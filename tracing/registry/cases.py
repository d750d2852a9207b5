"""Stored cases, shown in the light of all that the log has learnt since."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from tracing import records
from tracing.records.certified_rounds import premises
from tracing.records.doubts import KINDS, Doubts
from tracing.records.finding import (
    CopyRecord,
    Finding,
    Named,
    SealOutcome,
    SuspectFile,
    verdict_for,
)
from tracing.registry.database import LogDamage
from tracing.registry.log import Log
from tracing.registry.release import Release
from tracing.registry.store import Store
from zkcred.errors import MalformedInput


def find_charge(log: Log, case: str) -> tuple[int, records.Charged]:
    """A case's record, and its number in the log."""
    charges = log.numbered(records.Charged, case=case) if case.isascii() else {}
    if not charges:
        raise MalformedInput(f"there is no case {case!r}; `zkcred status` lists the cases")
    return charges.popitem()


def committed_text(store: Store, log: Log, charge: records.Charged) -> bytes:
    body = log.finding(charge.case)
    salt = store.derive("finding", charge.case)
    if not isinstance(body, bytes) or records.commit(salt, body) != charge.finding:
        raise LogDamage(f"the finding of case {charge.case} has changed")
    return body


def current_finding(store: Store, log: Log, doubts: Doubts, charge: records.Charged) -> Finding:
    """The stored finding, in which each certificate that has been withdrawn is a lead."""
    finding = msgspec.json.decode(committed_text(store, log, charge), type=Finding)
    accused, withdrawn = [], []
    for entry in finding.accused:
        if reason := doubts.against_earlier_case(entry.release, charge.suspect):
            withdrawn.append(entry.as_lead(reason))
        else:
            accused.append(entry)
    if not withdrawn:
        return finding
    verdict = verdict_for(accused, withdrawn)
    return replace(
        finding, verdict=verdict, accused=tuple(accused), leads=(*withdrawn, *finding.leads)
    )


def shown_finding(store: Store, log: Log, releases: Sequence[Release], case: str) -> Finding:
    """`current_finding`, with its leads, each name's copies, and what a reader should know."""
    number, charge = find_charge(log, case)
    doubts = store.doubts(log)
    finding = current_finding(store, log, doubts, charge)
    notes = log.all(records.CaseNotes, case=case)
    leads = [*finding.leads, *(lead for each in notes for lead in each.leads)]

    at_case = Doubts(record for logged, record in log.of_kinds(*KINDS) if logged < number)
    by_name, cautions = {release.name: release for release in releases}, []
    for entry in finding.accused:
        row = by_name[entry.release].row_id(log.recipient(entry.name).slot)
        cautions += [*premises(entry), *doubts.cautions(at_case, entry.release, row)]
    suspect = charge.suspect or charge.observations[0].answers
    return replace(
        finding,
        accused=tuple(replace(e, copies=_copies(log, e.release, e.name)) for e in finding.accused),
        leads=tuple(replace(e, copies=_copies(log, e.release, e.name)) for e in leads),
        suspect=finding.suspect or SuspectFile(None, None, suspect),
        cautions=tuple(dict.fromkeys(cautions)),
        seals=_seals(log, case, [*finding.accused, *leads]),
    )


def _seals(log: Log, case: str, named: Sequence[Named]) -> tuple[SealOutcome, ...]:
    read = {each.name for each in log.all(records.SealRead, case=case)}
    return tuple(
        SealOutcome(entry.name, entry.name in read)
        for entry in named
        if entry.name in read or log.all(records.Sealed, release=entry.release, name=entry.name)
    )


def _copies(log: Log, release: str, name: str) -> tuple[CopyRecord, ...]:
    receipts = log.all(records.Receipted, name=name, release=release)
    filed = {receipt.digest: receipt.time for receipt in receipts}
    copies = log.all(records.Copied, name=name, release=release)
    return tuple(each.shown(filed.get(each.digest)) for each in copies)
