"""Verification of many proofs on several threads."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from zkcred.errors import InvalidProof, InvalidProofs, MalformedInput
from zkcred.keys import PublicKey, Purpose


@dataclass(frozen=True, slots=True)
class Claim:
    """A public key with the arguments of its `verify`."""

    public_key: PublicKey
    proof: bytes = field(repr=False)
    digest: bytes
    context: bytes = b""
    purpose: Purpose = Purpose.MODEL


def verify_all(claims: Iterable[Claim], *, threads: int | None = None) -> None:
    """Return nothing if every claim holds, or raise InvalidProofs, which lists all that do not.

    By default there is a thread for each processor.
    """
    from zkcred.threads import sharing_pool

    if threads is not None and threads < 1:
        raise MalformedInput(f"verifying needs at least one thread, not {threads}")
    numbered = list(enumerate(claims))
    count = min(threads or os.cpu_count() or 1, len(numbered))
    # Threads draw from one iterator: a future for each proof would spend more time under the GIL.
    queue = iter(numbered)
    failures: dict[int, InvalidProof] = {}

    def work() -> None:
        for index, claim in queue:
            try:
                claim.public_key.verify(
                    claim.proof, claim.digest, context=claim.context, purpose=claim.purpose
                )
            except InvalidProof as error:
                failures[index] = error

    with sharing_pool(max(count - 1, 1)) as pool:
        others = [pool.submit(work) for _ in range(count - 1)]
        try:
            work()
        finally:
            numbered.clear()  # after an interrupt or an error, the others stop too
        for other in others:
            other.result()
    if failures:
        raise InvalidProofs(dict(sorted(failures.items())))
