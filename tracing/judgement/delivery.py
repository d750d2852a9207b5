"""Which of an accused recipient's copies the receipts in the evidence prove that it got."""

from collections.abc import Sequence
from typing import NamedTuple

import zkcred
from tracing import records
from tracing.judgement.witnessed_log import WitnessedLog, require
from tracing.records.finding import CopyRecord
from tracing.records.receipts import Receipt, parse_head
from zkcred.errors import InvalidEvidence, InvalidProof


class Deliveries(NamedTuple):
    copies: tuple[CopyRecord, ...]  # those that the head covers, or the recipient signed for
    signer: str | None  # the key of the latest receipt that proves anything


def check_deliveries(
    log: WitnessedLog,
    proofs: Sequence[bytes],
    release: records.Released,
    name: str,
    key: str | None,
) -> Deliveries:
    """A receipt must be signed by `key`, or by another that the log gives the name."""
    signed: dict[str, str] = {}  # when each digest's receipt was filed
    latest = None
    by_hash = {records.proof_hash(proof): proof for proof in proofs}
    copies = [(each.release, each.name, each.digest) for each in log.all(records.Copied)]
    keys, witnessed = _keys(log, name, key, None), _keys(log, name, key, log.witnessed)
    for record in log.all(records.Receipted):
        if (record.release, record.name) != (release.name, name) or record.proof not in by_hash:
            continue
        head, signer = parse_head(record.head), record.public_key or key
        require(
            (release.name, name, record.digest) in copies
            and log.heads.get(head, 0) > log.index(release),
            f"the receipt of {name!r} is for another copy or another log",
        )
        require(
            signer in keys, f"the receipt of {name!r} is signed by a key that was never its own"
        )
        try:
            receipt = Receipt(parse_head(record.digest), head, by_hash[record.proof])
            receipt.verify(zkcred.PublicKey.parse(signer or ""))
        except InvalidProof as error:
            raise InvalidEvidence(f"the receipt of {name!r} does not verify: {error}") from error
        # After the judge's head, the operator could have logged a key of its own, and signed.
        if signer in witnessed:
            signed[record.digest], latest = record.time, signer
    shown = tuple(
        each.shown(signed.get(each.digest))
        for index, each in enumerate(log.records)
        if isinstance(each, records.Copied) and (each.release, each.name) == (release.name, name)
        if index < log.witnessed or each.digest in signed
    )
    return Deliveries(shown, latest)


def _keys(log: WitnessedLog, name: str, key: str | None, before: int | None) -> set[str | None]:
    changes = [each for each in log.all(records.Rekeyed, before) if each.name == name]
    return {key, *(each.old_key for each in changes), *(each.new_key for each in changes)}
