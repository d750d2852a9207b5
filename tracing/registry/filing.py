"""File a recipient's receipt for its copy."""

import zkcred
from tracing import records
from tracing.records.receipts import Receipt
from tracing.registry.store import Store
from zkcred.errors import InvalidProof, MalformedInput


def file_receipt(store: Store, receipt: Receipt) -> str:
    """Verify and log a receipt, and return who signed it."""
    digest, proof = receipt.digest.hex(), records.proof_hash(receipt.proof)
    with store.reading() as log:
        holders = log.holders(digest)
        if not holders:
            raise MalformedInput("this receipt is for a model that this registry did not issue")
        [(slot, release)] = holders.items()
        signer, covered = log.recipient(log.name_of(slot)), log.number_of(receipt.head) or 0
        if covered < min(log.numbered(records.Released, name=release)):
            raise MalformedInput(
                f"this receipt's head is not one that the log has had since {release} was "
                "released; sign again with the output of `zkcred head`"
            )
        # A key signs for the heads from before it was replaced.
        changes = log.numbered(records.Rekeyed, name=signer.name)
        former = [change.old_key for number, change in changes.items() if number > covered]
    key = _signing_key(receipt, signer.name, [signer.public_key, *former])
    with store.writing() as log:
        if log.proof(proof) is None:
            log.keep_proof(proof, receipt.proof)
            head = receipt.head.hex()
            log.append(records.Receipted(release, signer.name, digest, head, proof, key))
    return signer.name


def _signing_key(receipt: Receipt, name: str, keys: list[str | None]) -> str:
    failure: Exception = MalformedInput(f"{name!r} has no key, so cannot sign; see `zkcred rekey`")
    for key in filter(None, keys):
        try:
            receipt.verify(zkcred.PublicKey.parse(key))
        except InvalidProof as error:
            failure = error
        else:
            return key
    raise failure
