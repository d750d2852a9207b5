"""Judge public evidence. It needs no registry, suspect or head, and no trust in the operator."""

from pathlib import Path
from typing import NoReturn

import msgspec

from zkcred.errors import InvalidEvidence, InvalidProof
from zkcred.keys import PublicKey
from zkcred.outputs import PathLike
from zkcred.seals import MOST_EVIDENCE_BYTES, verify_public_evidence

_SUMMARY = (
    "The holder of this key asked for a sealed copy, and signed that it alone knew the copy's "
    "secret and answers for any disclosure. This evidence shows that secret. So the copy, "
    "something computed from it, or the key itself left that holder. Had it kept those to itself, "
    "the operator could not have made this evidence."
)
_NOT_CHECKED = (
    "That the key is this person's. Never take it from the operator alone.",
    "That the release above is the model in dispute. The evidence says nothing of any other.",
    "Which model gave the secret away, when, or who published it. A copy or a key can be stolen.",
    "That the operator had no access to the key, the copy, or anything computed from the copy. A "
    "dishonest one could read the secret from a few of its answers.",
    "That the cryptography holds. It is unaudited, and not post-quantum.",
)


class ShownSecret(msgspec.Struct, frozen=True):
    """The request whose secret was shown."""

    registry: str
    release: str
    request: str  # its id


class PublicJudgement(msgspec.Struct, frozen=True):
    """Returned only if every check passed."""

    recipient: str  # the fingerprint of its key
    shown: tuple[ShownSecret, ...]
    summary: str
    not_checked: tuple[str, ...]

    def __bool__(self) -> NoReturn:
        raise TypeError("a judgement has no truth value; bad evidence raises InvalidEvidence")


def judge_public(
    path: PathLike, recipient: PublicKey, *, registry: str | None = None, release: str | None = None
) -> PublicJudgement:
    """Confirm that the file shows a secret of `recipient`, or raise `zkcred.InvalidEvidence`.

    A secret speaks only of its own copy, so give the `registry` and `release` that are in dispute.
    """
    with Path(path).open("rb") as file:
        evidence = file.read(MOST_EVIDENCE_BYTES + 1)
    try:
        disclosed = verify_public_evidence(evidence, recipient, registry=registry, release=release)
    except InvalidProof as error:
        raise InvalidEvidence(str(error)) from error
    requests = [each.request for each in disclosed]
    shown = tuple(ShownSecret(each.registry, each.release, each.id.hex()) for each in requests)
    return PublicJudgement(recipient.fingerprint, shown, _SUMMARY, _NOT_CHECKED)
