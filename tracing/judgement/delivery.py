"""Whether a receipt in the evidence proves that an accused recipient got its copy."""

from collections.abc import Sequence

import zkcred
from tracing import records
from tracing.judgement.witnessed_log import WitnessedLog, require
from tracing.records.receipts import Receipt, parse_head
from zkcred.errors import InvalidEvidence, InvalidProof


def receipt_key(
    log: WitnessedLog,
    proofs: Sequence[bytes],
    release: records.Released,
    name: str,
    key: str | None,
) -> str | None:
    """The key that signed for the copy, if any: `key`, or another that the log gives the name."""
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
        return signer if signer in witnessed else None
    return None


def _keys(log: WitnessedLog, name: str, key: str | None, before: int | None) -> set[str | None]:
    changes = [each for each in log.all(records.Rekeyed, before) if each.name == name]
    return {key, *(each.old_key for each in changes), *(each.new_key for each in changes)}
