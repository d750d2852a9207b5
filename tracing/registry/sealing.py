"""Whose request this is, whether it may have a package, and the record that it got one."""

from typing import TYPE_CHECKING

from tracing import records
from tracing.records.doubts import Doubts
from tracing.registry.database import LogDamage
from tracing.registry.log import Log, Recipient
from zkcred.errors import MalformedInput, UnsupportedModel

if TYPE_CHECKING:  # most registries never load the curve
    from zkcred.seals import SealRequest


def requester(
    log: Log, doubts: Doubts, terms: records.Released, request: "SealRequest", again: bool
) -> Recipient:
    """Return who signed the request, or raise why it gets no package."""
    if request.registry != log.created().registry:
        raise MalformedInput(
            f"this request is for another registry; ask for one with --registry "
            f"{log.created().registry}"
        )
    if request.release != terms.name:  # to the letter, as a judge compares it
        raise MalformedInput(
            f"this request is for the release {request.release!r}; issue that, or ask for one "
            f"for exactly {terms.name!r}"
        )
    recipient = log.find("public_key", str(request.public_key))
    if recipient is None:
        raise MalformedInput(
            f"no recipient has the key that signed this request, {request.public_key.fingerprint}; "
            "see `zkcred enroll` and `zkcred rekey`"
        )
    twins = log.all(records.Sealed, commitment=request.commitment.hex())
    if any(each.request != request.id.hex() for each in twins):
        raise MalformedInput(
            "this request commits to the secret of an earlier one, so a leak could not tell them "
            "apart; ask for a new request"
        )
    if not twins and not again:
        if doubts.rollbacks:
            raise MalformedInput(
                "the registry was rolled back, and may have forgotten a copy or package of this "
                "recipient; run `zkcred reconcile`, or pass --again"
            )
        _require_first(log, terms, recipient.name)
    return recipient


def _require_first(log: Log, terms: records.Released, name: str) -> None:
    if earlier := _copy_of_base(log, records.Sealed, terms, name):
        raise MalformedInput(
            f"{name!r} has a package of {earlier} for another request, and with two it could "
            "erase both seals; to allow that, pass --again"
        )
    if earlier := _copy_of_base(log, records.Copied, terms, name):
        raise MalformedInput(
            f"{name!r} has an unsealed copy of {earlier}, and could leak that instead; "
            "to seal one all the same, pass --again"
        )


def require_unsealed(log: Log, terms: records.Released, name: str) -> None:
    if earlier := _copy_of_base(log, records.Sealed, terms, name):
        raise MalformedInput(
            f"{name!r} has a sealed copy of {earlier}, and could leak an unsealed one in its "
            "place; issue a package with --request"
        )


def _copy_of_base(
    log: Log, kind: type[records.Sealed | records.Copied], terms: records.Released, name: str
) -> str | None:
    return holders_of_base(log, kind, terms, name=name).get(name)


def holders_of_base(
    log: Log, kind: type[records.Sealed | records.Copied], terms: records.Released, **fields: str
) -> dict[str, str]:
    """Who has such a copy, and of which release: this one, or another of the same base."""
    copies = log.all(kind, **fields)
    twins = {twin.name for twin in log.all(records.Released, base=terms.base)} if copies else ()
    return {copy.name: copy.release for copy in copies if copy.release in twins}


def record_package(
    log: Log, release: str, name: str, request: "SealRequest", digest: bytes
) -> None:
    """A receipt signs the package, so that is also logged as the recipient's copy."""
    logged = log.all(records.Sealed, request=request.id.hex())
    if logged and logged[0].package != digest.hex():
        raise UnsupportedModel(
            f"this package is not the one that {name!r} got for this request, so it was withheld; "
            "send that one, or ask for a new request and pass --again"
        )
    if logged:
        return
    proof = records.proof_hash(bytes(request))
    log.keep_proof(proof, bytes(request))
    commitment = request.commitment.hex()
    log.append(records.Sealed(release, name, request.id.hex(), commitment, proof, digest.hex()))
    log.append(records.Copied(release, name, digest.hex()))


def stored_request(log: Log, sealed: records.Sealed) -> bytes:
    stored = log.proof(sealed.proof) or b""
    if records.proof_hash(stored) != sealed.proof:
        raise LogDamage(f"a request of {sealed.name!r} has changed")
    return stored
