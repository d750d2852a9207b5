"""Disclose a case to a judge. Whatever is opened gives leads only from then on."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tracing import records
from tracing.records.doubts import Doubts
from tracing.records.evidence import Dossier, OpenedParts, write_evidence
from tracing.records.finding import Finding
from tracing.registry.cases import committed_text, find_charge
from tracing.registry.database import LogDamage
from tracing.registry.log import Log
from tracing.registry.release import Release
from tracing.registry.store import Store
from zkcred.errors import MalformedInput
from zkcred.outputs import staged


def releases_to_open(store: Store, releases: Sequence[Release], case: str) -> list[Release]:
    """Those under which the case names someone. Refuses a case that no judge would confirm."""
    with store.reading() as log:
        finding = _judgeable(store, log, case)[1]
    sources = {entry.release for entry in finding.named}
    return [release for release in releases if release.name in sources]


def disclose(
    store: Store, releases: Sequence[Release], case: str, path: Path, overwrite: bool
) -> list[str]:
    """Write the evidence, and return the releases whose whole key it holds."""
    opened = releases_to_open(store, releases, case)
    closed = [release.name for release in opened if not release.terms.discloses_single_rows]
    with store.reading() as log:
        charge, finding = _judgeable(store, log, case)
    needed = [seen.answers for seen in charge.observations]
    for release in opened:
        arrays = (release.carrier_terms(kind).arrays for kind in _kinds_used(finding, release))
        needed += [release.terms.base, *filter(None, arrays)]
    sources = {entry.source for entry in finding.named}
    needed += [each.parent for each in finding.readings if each.parent and each.source in sources]
    models = {name: store.model(name) for name in needed}
    runs = {}
    for release in opened:
        if "rounds" in release.kinds:
            from tracing.registry.round_certificates import open_run

            runs[release.name], bases = open_run(store, release, finding)
            models |= bases
    store.require_outside(path)

    dossier = None
    try:
        with staged(path, overwrite=overwrite, private=True) as draft:
            # The log records what is opened before any of it reaches a file.
            with store.writing() as log:
                prepared = replace(_open_case(store, log, opened, case), runs=runs)
            dossier = prepared
            write_evidence(dossier, models, draft)
    except OSError as error:
        if dossier is None:
            raise
        loss = (
            f"{', '.join(closed)} is closed" if closed else "the case's rows are logged as opened"
        )
        cause = f"{error.strerror or error}; {loss} all the same, so export the case again"
        raise OSError(error.errno, cause, str(path)) from error
    return closed


def _judgeable(store: Store, log: Log, case: str) -> tuple[records.Charged, Finding]:
    charge, doubts = find_charge(log, case)[1], store.doubts(log)
    finding = msgspec.json.decode(committed_text(store, log, charge), type=Finding)
    if not finding.accused:
        noted = (lead for notes in log.all(records.CaseNotes, case=case) for lead in notes.leads)
        # A judge can tie a row to a name only through the record of its issue.
        leads = [
            lead
            for lead in (*finding.leads, *noted)
            if log.was_issued(lead.release, log.recipient(lead.name).slot)
        ]
        finding = replace(finding, leads=tuple(leads))
    if not finding.named:
        raise MalformedInput(
            f"case {case} certifies nobody and has no lead to a copy, so there is nothing to "
            "judge, and nothing was opened; `zkcred trace --report` explains a case"
        )
    for entry in finding.accused:
        if reason := doubts.against_earlier_case(entry.release, charge.suspect):
            raise MalformedInput(f"a judge would reject case {case}, because {reason}")
    return charge, finding


def _kinds_used(finding: Finding, release: Release) -> list[str]:
    return sorted({entry.carrier for entry in finding.named if entry.release == release.name})


def _open_case(store: Store, log: Log, releases: Sequence[Release], case: str) -> Dossier:
    store.check_chain(log)
    (charge, finding), doubts = _judgeable(store, log, case), store.doubts(log)
    keys, parts = {}, {}
    for release in releases:
        terms = release.terms
        if terms.discloses_single_rows:
            parts[terms.name] = _open_parts(log, doubts, release, finding)
        else:
            keys[terms.name] = store.release_key(terms.name, terms.base, terms.key_label)
            if not log.all(records.KeyDisclosed, release=terms.name):
                log.append(records.KeyDisclosed(terms.name, case))
    start, texts = _log_for_judge(log, finding, whole=bool(keys))
    receipts = (_receipts(log, entry.release, entry.name) for entry in finding.accused)
    return Dossier(
        format=records.FORMAT,
        log=texts,
        finding=committed_text(store, log, charge).decode(),
        salt=store.derive("finding", case),
        keys=keys,
        proofs=[proof for proofs in receipts for proof in proofs],
        parts=parts,
        start=start,
    )


def _open_parts(log: Log, doubts: Doubts, release: Release, finding: Finding) -> OpenedParts:
    names = [entry.name for entry in finding.named if entry.release == release.name]
    slots = {log.recipient(name).slot for name in names}
    for notes in log.all(records.CaseNotes, case=finding.case):
        slots.update(notes.helping_slots.get(release.name, ()))
    rows = [release.disclose_row(slot) for slot in sorted(slots)]
    ids = [row.commitment() for row in rows]
    new = [
        row
        for row in ids
        if not any(each.cause == "evidence" for each in doubts.covering(release.name, row))
    ]
    if new:
        log.append(records.Demoted(release.name, new, "evidence", finding.case))
    carriers = {kind: release.disclose_carrier(kind) for kind in _kinds_used(finding, release)}
    return OpenedParts(carriers, rows)


def _log_for_judge(log: Log, finding: Finding, *, whole: bool) -> tuple[bytes, list[str]]:
    """The head at which the evidence's log starts, and the text of each record from there.

    Only the accused's private records are opened. A release of format 1 needs the `whole` log.
    """
    upgrade = log.last(records.Upgraded)
    before = upgrade[0] - 1 if upgrade and not whole else 0
    accused = {(entry.release, entry.name) for entry in finding.named}
    names, texts = {name for _, name in accused}, []
    for _, record, body in log.chained("this.number > ?", before):
        match record:
            case records.Issued() | records.Copied() | records.Receipted():
                shown = whole or (record.release, record.name) in accused
            case records.Patterned():
                shown = (record.release, record.name) in accused
            case records.CaseNotes():  # which holds the leads
                shown = record.case == finding.case and not finding.accused
            case records.Rekeyed():
                shown = record.name in names
            case _:
                shown = whole and isinstance(record, records.Enrolled)
        texts.append((body if shown else records.public_form(record, body)).decode())
    return log.head_at(before), texts


def _receipts(log: Log, release: str, name: str) -> list[bytes]:
    """The proofs of a recipient's receipts."""
    receipts = log.all(records.Receipted, name=name, release=release)
    proofs = [log.proof(receipt.proof) or b"" for receipt in receipts]
    if list(map(records.proof_hash, proofs)) != [receipt.proof for receipt in receipts]:
        raise LogDamage(f"a receipt of {name!r} has changed")
    return proofs
