"""A registry at a glance, and the check that nothing in it has changed."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import msgspec

from tracing import records
from tracing.budget import default_budget, format_budget
from tracing.records.doubts import Doubts
from tracing.records.finding import Verdict
from tracing.registry.cases import committed_text, current_finding
from tracing.registry.database import damaged
from tracing.registry.log import Log
from tracing.registry.release import Release
from tracing.registry.sealing import stored_request
from tracing.registry.store import RUNS, Store


class ReleaseStatus(msgspec.Struct, frozen=True):
    name: str
    carriers: list[str]
    capacity: int
    issued: int
    closed: bool
    leads_only_because: str | None
    leads_only_for: list[str]  # recipients whose rows alone give leads only


class CaseStatus(msgspec.Struct, frozen=True):
    case: str
    time: str
    budget: str
    verdict: Verdict
    accused: list[str]


class Status(msgspec.Struct, frozen=True):
    registry: str
    head: str
    total_budget: str
    spent: str
    recipients: int
    revoked: list[str]
    releases: list[ReleaseStatus]
    cases: list[CaseStatus]
    left: str  # of the budget
    default_budget: str  # what the next case is charged, unless it asks for another budget
    rolled_back: bool  # and not reconciled yet
    may_lack_revocation: bool  # or a change of key, because of that


def summarise(store: Store, log: Log, releases: Sequence[Release]) -> Status:
    doubts, cases = store.doubts(log), []
    for charge in log.all(records.Charged):
        finding = current_finding(store, log, doubts, charge)
        accused = [entry.name for entry in finding.accused]
        cases.append(CaseStatus(charge.case, charge.time, charge.budget, finding.verdict, accused))
    total, left = Fraction(store.created.total_budget), log.left()
    return Status(
        registry=store.created.registry,
        head=log.head().hex(),
        total_budget=store.created.total_budget,
        spent=format_budget(log.spent()),
        recipients=log.enrolled(),
        revoked=[record.name for record in log.all(records.Revoked)],
        releases=[_release_status(log, doubts, release) for release in releases],
        cases=cases,
        left=format_budget(left),
        default_budget=format_budget(min(left, default_budget(left, total))),
        rolled_back=bool(doubts.rollbacks),
        may_lack_revocation=doubts.may_lack_revocation,
    )


def _release_status(log: Log, doubts: Doubts, release: Release) -> ReleaseStatus:
    demotions = [each for each in doubts.demotions if each.release == release.name]
    rows = {row for each in demotions for row in each.rows or ()}
    demoted = [
        issue.name
        for issue in (log.all(records.Issued, release=release.name) if rows else ())
        if (issue.row or release.row_id(log.recipient(issue.name).slot)) in rows
    ]
    if release.terms.certifies_rounds:
        doubt = doubts.against_row(release.name, None)
    else:
        doubt = doubts.against_release(release.terms)
    return ReleaseStatus(
        name=release.name,
        carriers=release.kinds,
        capacity=release.capacity,
        issued=len(log.issued(release.name)),
        closed=doubts.is_closed(release.name),
        leads_only_because=doubt,
        leads_only_for=demoted,
    )


def verify(folder: Path) -> None:
    store = Store(folder)  # a new one, which has hashed nothing yet
    with store.reading() as log:
        if table := log.first_fault():
            raise damaged(store.folder, f"its {table} table disagrees with the hash chain")
        releases, charges = log.all(records.Released), log.all(records.Charged)
        studies = log.all(records.Studied)
        for charge in charges:
            committed_text(store, log, charge)
        for sealed in log.all(records.Sealed):
            stored_request(log, sealed)
        for receipt in log.all(records.Receipted):
            if records.proof_hash(log.proof(receipt.proof) or b"") != receipt.proof:
                raise damaged(store.folder, f"a receipt of {receipt.name!r} has changed")
    models = [seen.answers for charge in charges for seen in charge.observations]
    models += [name for each in studies for name in (each.parent, each.arrays) if name]
    for release in releases:
        models += release.models()
        if release.layout:
            store.layout(release.layout)
    for name in dict.fromkeys(models):
        store.model(name)
    for run in (store.folder / RUNS).glob("*"):
        from tracing.carriers.rounds.run_folder import RunFolder

        RunFolder(run, {}).verify()
