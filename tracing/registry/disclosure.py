"""Disclosing a case to a judge, which opens the keys of its releases and so closes them."""

from pathlib import Path

from tracing import records
from tracing.records import evidence
from tracing.registry.status import stored_finding
from tracing.registry.store import Store
from zkcred.errors import MalformedInput
from zkcred.outputs import staged


def disclose(store: Store, case: str, path: Path, overwrite: bool) -> list[str]:
    with store.reading() as log:
        finding = stored_finding(log, case)
        if not finding.accused:
            raise MalformedInput(
                f"case {case} certifies nobody, so there is nothing to judge, and no release was "
                "closed; `zkcred trace --report` explains a case without opening a key"
            )
        sources = {entry.release for entry in finding.accused}
        releases = [each for each in log.all(records.Released) if each.name in sources]
        charge = next(each for each in log.all(records.Charged) if each.case == case)
    needed = [name for release in releases for name in release.models()]
    needed += [seen.answers for seen in charge.observations]
    models = {name: store.intact_model(name) for name in needed}
    store.require_outside(path)

    # The releases close before their keys reach any file.
    with staged(path, overwrite=overwrite, private=True) as draft:
        with store.writing() as log:
            for release in releases:
                if not log.is_closed(release.name):
                    log.append(records.Opened(release.name, case))
            accused = {(entry.release, entry.name) for entry in finding.accused}
            receipts = {
                (each.release, each.name): each.proof for each in log.all(records.Receipted)
            }
            dossier = evidence.Dossier(
                format=evidence.FORMAT,
                log=[body.decode() for body in log.bodies()],
                finding=(log.finding(case) or b"").decode(),
                salt=store.derive("finding", case),
                keys={each.name: store.release_key(each.name, each.base) for each in releases},
                proofs=[
                    log.proof(proof) or b"" for who, proof in receipts.items() if who in accused
                ],
            )
        evidence.write_evidence(dossier, models, draft)
    return [release.name for release in releases]
