"""The demo's ending: a customer leaks a sealed copy, and anyone can check the proof."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tracing
import zkcred
from tracing import attacks, open_model, write_model
from tracing.formats import Limits
from zkcred.seals import SealRequest, records_beside

_CUSTOMER = "customer"


class PublicProof(NamedTuple):
    evidence: Path
    public_key: Path


def prove_in_public(
    registry: tracing.Registry,
    release: tracing.Release,
    leak: Path,
    say: Callable[[str], None],
    limits: Limits,
) -> PublicProof | None:
    """Everything is written beside `leak`, whose suffix is that of the release's copies."""
    proof = PublicProof(leak.with_name("case.public"), leak.with_name(f"{_CUSTOMER}.pub"))
    package, copy = leak.with_name(f"{_CUSTOMER}.package"), leak.with_stem(_CUSTOMER)
    key = zkcred.SecretKey.generate()
    key.public_key.save(proof.public_key)
    registry.enroll(_CUSTOMER, key.public_key)
    records = records_beside(proof.public_key)
    request = SealRequest.make(key, registry=registry.id, release=release.name, records=records)
    try:
        release.seal(request, package)
    except zkcred.UnsupportedModel as refusal:
        say(f"The public proof is skipped: {refusal}.")
        return None
    # Any code in the copy is from the user's own model.
    tracing.unseal(
        package, copy, key=key, request=request, records=records, allow_code=True, limits=limits
    )
    say(
        "The accused can still answer that the operator made the leak, since it can rebuild their "
        "copies. So a customer gets a sealed copy, with a secret that the operator never sees."
    )

    with open_model(copy, limits=limits) as own:
        write_model(attacks.quantised(own, 8), release.layout, leak)
    with open_model(leak, limits=limits, suspect=True) as suspect:
        finding = registry.trace(suspect)
    if not any(seal.read for seal in finding.seals):
        say(f"The customer leaks it in 8 bits. {finding.summary()}")
        return None
    registry.public_evidence(finding.case, proof.evidence)
    tracing.judge_public(proof.evidence, key.public_key)
    say(
        "The customer leaks it in 8 bits, and the operator reads the secret from the leak. Anyone "
        f"can check that proof of {proof.evidence.stat().st_size:,} bytes with the customer's "
        "public key alone, and need not trust the operator."
    )
    return proof
