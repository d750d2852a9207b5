"""What the judge returns."""

from typing import NoReturn

import msgspec

from tracing.records.finding import (
    Basis,
    CopyRecord,
    Lead,
    SuspectFile,
    Verdict,
)


class Confirmed(msgspec.Struct, frozen=True):
    name: str
    tail: str
    release: str
    bound: str  # the judge's own
    delivery_proved: bool
    public_key: str | None  # the receipt's, or else the recipient's when it got its copy
    basis: Basis  # this and the next are the judge's own too
    numbers_to_forge: int
    copies: tuple[CopyRecord, ...]  # with a `receipt` only where the judge verified one


class Judgement(msgspec.Struct, frozen=True):
    """Returned only if every check passed. `not_checked` lists what no judge could check."""

    case: str
    release: str
    verdict: Verdict
    budget: str
    accused: tuple[Confirmed, ...]
    summary: str
    spent: str
    total_budget: str
    not_checked: tuple[str, ...]
    suspect: SuspectFile | None  # as the operator described it; only the digest is checked
    cautions: tuple[str, ...]  # what else the log holds that bears on the finding
    leads: tuple[Lead, ...] = ()  # of a case that certifies nobody, with the judge's own scores

    def __bool__(self) -> NoReturn:
        raise TypeError("a judgement has no truth value; bad evidence raises InvalidEvidence")
