"""Read the secrets of those whom a case names from their seals, and make them public."""

from collections.abc import Sequence
from pathlib import Path

from tracing import records
from tracing.records.doubts import Doubts
from tracing.records.finding import Accused, Finding, Lead
from tracing.records.readouts import CarrierReadout
from tracing.registry.cases import find_charge
from tracing.registry.refusals import bases_holding
from tracing.registry.release import Release
from tracing.registry.sealing import stored_request
from tracing.registry.store import Store
from zkcred.errors import MalformedInput
from zkcred.outputs import write_bytes
from zkcred.seals import Disclosure, SealRequest, public_evidence


def read_seals(
    store: Store, releases: Sequence[Release], finding: Finding, readouts: Sequence[CarrierReadout]
) -> None:
    """Log each secret that the suspect gives away. Leads count: a secret needs no certificate."""
    by_name = {release.name: release for release in releases}
    entries: list[Accused | Lead] = [*finding.accused, *finding.leads]
    with store.reading() as log:
        named = [
            (entry, log.recipient(entry.name).slot)
            for entry in entries
            if log.all(records.Sealed, name=entry.name)
        ]
    for read in readouts:
        if named and read.readout.residuals:
            release = by_name[read.release.name]
            later = releases[releases.index(release) + 1 :]
            _read_release(store, release, finding.case, read, _not_inherited(read, named, later))


def _not_inherited(
    read: CarrierReadout, named: Sequence[tuple[Accused | Lead, int]], later: Sequence[Release]
) -> list[str]:
    """The names whose marks cannot have come from a parent or a later base of the operator's."""
    held = bases_holding(later, read, list({slot for _, slot in named}))
    names = []
    for entry, slot in named:
        # A name that another readout found has no score here.
        score = entry.score if entry.source == read.source else 0
        reader = entry.reader if entry.source == read.source else "sum"
        if slot not in held and not read.parent_could_explain(slot, reader, score, entry.threshold):
            names.append(entry.name)
    return names


def _read_release(
    store: Store, release: Release, case: str, read: CarrierReadout, names: Sequence[str]
) -> None:
    with store.reading() as log:
        known = {each.request for each in log.all(records.SealRead, case=case)}
        doubts = store.doubts(log)
        packages = [
            sealed
            for name in names
            for sealed in log.all(records.Sealed, release=release.name, name=name)
            if sealed.request not in known
            and not _reached_operator(doubts, release, log.recipient(name).slot)
        ]
        stored = [stored_request(log, sealed) for sealed in packages]
        rows = [read.code.row(log.recipient(sealed.name).slot) for sealed in packages]
    if not packages:
        return
    requests = [SealRequest.from_bytes(each) for each in stored]
    sought = list(zip(requests, rows, strict=True))
    secrets = release.seal_carrier().read(read.readout, read.code.biases, sought)
    with store.writing() as log:
        for sealed, secret in zip(packages, secrets, strict=True):
            if secret and not log.all(records.SealRead, case=case, request=sealed.request):
                log.append(
                    records.SealRead(
                        case, sealed.release, sealed.name, sealed.request, secret.hex()
                    )
                )


def _reached_operator(doubts: Doubts, release: Release, slot: int) -> bool:
    """Whether the log says that this copy may be in a model of the operator's own.

    That model could have given the secret away, so a proof might blame an innocent.
    """
    demotions = doubts.covering(release.name, release.row_id(slot))
    return any(each.cause in ("refusal", "declaration") for each in demotions)


def write_public_evidence(store: Store, case: str, path: Path, overwrite: bool) -> list[str]:
    """Return the names whose secrets it holds. Nothing is logged, since nothing is opened."""
    store.require_outside(path)
    with store.reading() as log:
        charge, found = find_charge(log, case)[1], log.all(records.SealRead, case=case)
        if not found:
            raise MalformedInput(
                f"no seal was read in case {case}, so it has no public evidence; "
                "without --public, `zkcred evidence` writes what a judge can replay in confidence"
            )
        if reason := store.doubts(log).against_suspect(charge.suspect):
            raise MalformedInput(f"case {case} has no public evidence, because {reason}")
        packages = [log.all(records.Sealed, request=each.request)[0] for each in found]
        requests = [stored_request(log, sealed) for sealed in packages]
    disclosures = [
        Disclosure(SealRequest.from_bytes(request), bytes.fromhex(each.secret))
        for request, each in zip(requests, found, strict=True)
    ]
    write_bytes(path, public_evidence(disclosures), overwrite=overwrite)
    return list(dict.fromkeys(each.name for each in found))
