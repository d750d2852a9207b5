"""A registry at a glance, and the check that nothing in it has changed."""

import msgspec

from tracing import records
from tracing.budget import format_budget
from tracing.records.finding import Finding, Verdict
from tracing.registry.log import Log, damaged
from tracing.registry.store import Store
from zkcred.errors import MalformedInput


class ReleaseStatus(msgspec.Struct, frozen=True):
    name: str
    carriers: list[str]
    capacity: int
    issued: int
    closed: bool
    leads_only_because: str | None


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


def stored_finding(log: Log, case: str) -> Finding:
    body = log.finding(case)
    if body is None:
        raise MalformedInput(f"there is no case {case!r}; `zkcred status` lists the cases")
    return msgspec.json.decode(body, type=Finding)


def summarise(log: Log) -> Status:
    releases = [
        ReleaseStatus(
            release.name,
            [carrier.kind for carrier in release.carriers],
            release.capacity,
            len(log.issued(release.name)),
            log.is_closed(release.name),
            log.why_uncertified(release),
        )
        for release in log.all(records.Released)
    ]
    cases = []
    for charge in log.all(records.Charged):
        finding = stored_finding(log, charge.case)
        accused = [entry.name for entry in finding.accused]
        cases.append(CaseStatus(charge.case, charge.time, charge.budget, finding.verdict, accused))
    created, revoked = log.created(), [record.name for record in log.all(records.Revoked)]
    budgets = created.total_budget, format_budget(log.spent())
    return Status(
        created.registry, log.head().hex(), *budgets, log.enrolled(), revoked, releases, cases
    )


def verify(store: Store) -> None:
    with store.reading() as log:
        if table := log.first_fault():
            raise damaged(store.folder, f"its {table} table disagrees with the hash chain")
        releases, charges = log.all(records.Released), log.all(records.Charged)
        for charge in charges:
            body = log.finding(charge.case) or b""
            if records.commit(store.derive("finding", charge.case), body) != charge.finding:
                raise damaged(store.folder, f"the finding of case {charge.case} has changed")
        for receipt in log.all(records.Receipted):
            if records.proof_hash(log.proof(receipt.proof) or b"") != receipt.proof:
                raise damaged(store.folder, f"a receipt of {receipt.name!r} has changed")
    models = [seen.answers for charge in charges for seen in charge.observations]
    for release in releases:
        models += release.models()
        if release.layout:
            store.layout(release.layout)
    for name in dict.fromkeys(models):
        store.intact_model(name)
