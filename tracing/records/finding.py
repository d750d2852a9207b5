"""What an investigation found. Nothing here holds a score below the threshold."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NoReturn

import msgspec

from tracing.carriers.interface import Coverage
from tracing.certificates.thresholds import Threshold, lowest_threshold

NOT_ALL_READ = "Not all of the suspect was read"  # how that caution begins


class Verdict(StrEnum):
    ATTRIBUTE = "certified-attribute"
    TAMPER = "certified-tamper"
    LEAD = "uncertified-lead"
    NO_EVIDENCE = "no-certified-evidence"


class Basis(StrEnum):
    """What a certified mark shows. A faint one can be forged from what a copy answers."""

    COPY = "copy"
    COPY_OR_ANSWERS = "copy-or-answers"


# For each tail and basis, what a certificate says.
_SENTENCES = {
    ("positive", Basis.COPY): "This model derives from the {copies} issued to {names}.",
    ("positive", Basis.COPY_OR_ANSWERS): (
        "This model derives from the {copies} issued to {names}, or only from answers that the "
        "{copies} gave, as through an API: a trace like this one does not show that weights leaked."
    ),
    ("negative", Basis.COPY): (
        "This model carries the inverse of the mark issued to {names}, which takes the {copies} "
        "to make."
    ),
    ("negative", Basis.COPY_OR_ANSWERS): (
        "This model carries the inverse of the mark issued to {names}, which takes the {copies} "
        "to make, or answers that the {copies} gave."
    ),
}
# The same, for a suspect that has the digest of the recipient's copy.
_IDENTICAL = {
    Basis.COPY: "This model derives from the copy issued to {name}, and is identical to {it}.",
    Basis.COPY_OR_ANSWERS: (
        "This model derives from the copy issued to {name}, and is identical to {it}. Answers that "
        "the copy gave could explain that only if every weight was rebuilt from them exactly."
    ),
}
# For a seal that was read, and for one that was not.
_SEALS = {
    True: (
        "It gives away the secret in the seal of {names}, so there is a public proof that needs no "
        "trust in the operator."
    ),
    False: (
        "No seal could be read for {names}, so there is no public proof of that. A certificate "
        "can still be judged on confidential evidence."
    ),
}


class SuspectFile(msgspec.Struct, frozen=True):
    """The suspect's weights or, if none were read, its answers."""

    name: str | None  # None if it was given in memory
    size: int | None  # in bytes, of the file or else of the arrays; None in a case of format 1
    digest: str


class CopyRecord(msgspec.Struct, frozen=True):
    """A copy that the log holds. Its dates are by the operator's clock."""

    date: str
    digest: str
    receipt: str | None  # when the recipient's receipt for it was filed
    converted: str | None = None  # the file's name, if it was converted from the copy and delivered


class _Sourced(msgspec.Struct, frozen=True):
    release: str
    carrier: str
    probes: str | None  # digest of the probes that were answered; None if weights were read

    @property
    def source(self) -> tuple[str, str, str | None]:
        return self.release, self.carrier, self.probes


class Named(_Sourced, frozen=True):
    """A recipient whose row scored past the threshold."""

    name: str
    tail: str  # "negative" if the suspect carries the row's inverse
    decoder: str
    score: float  # this and the threshold are in an innocent's standard deviations
    threshold: float


class Accused(Named, frozen=True):
    """`bound` is at least the chance that any innocent is named with so high a score."""

    bound: str
    basis: Basis = Basis.COPY_OR_ANSWERS
    numbers_to_forge: int = 0  # how many must be seen in answers to forge this much of the mark
    copies: tuple[CopyRecord, ...] = ()
    reader: str = "sum"
    round: int | None = None  # of a federation, if that round's pattern certifies the name

    def as_lead(self, reason: str) -> "Lead":
        named = {field: getattr(self, field) for field in Named.__struct_fields__}
        return Lead(**named, reason=reason, copies=self.copies, reader=self.reader)


class Lead(Named, frozen=True):
    """No certificate stands behind a lead, and `reason` says why."""

    reason: str
    copies: tuple[CopyRecord, ...] = ()
    reader: str = "sum"


def verdict_for(accused: Sequence[Accused], leads: Sequence[Lead]) -> Verdict:
    if accused:
        held = any(entry.tail == "positive" for entry in accused)
        return Verdict.ATTRIBUTE if held else Verdict.TAMPER
    return Verdict.LEAD if leads else Verdict.NO_EVIDENCE


class Curve(msgspec.Struct, frozen=True):
    """The density of an innocent's score under one decoder. It involves no row."""

    decoder: str
    points: list[tuple[float, float]]


class Reading(_Sourced, frozen=True):
    """What one carrier of one release made of the suspect."""

    share: str  # of the budget, as a fraction
    capacity: int
    issued: int
    positions: int
    erased: int
    coverage: Coverage
    thresholds: tuple[Threshold, ...]  # of the first reader
    innocent: Curve
    readers: tuple[str, ...] = ("sum",)  # which divide the share
    parent: str | None = None  # the digest of the one that it was read with

    @property
    def threshold(self) -> float | None:
        return lowest_threshold(self.thresholds)


class SealOutcome(msgspec.Struct, frozen=True):
    """Whether the suspect gave away the secret of a named recipient who has a sealed copy."""

    name: str
    read: bool


class Finding(msgspec.Struct, frozen=True):
    """`accused` holds certified names only. `release` is theirs, or else the best fit."""

    case: str
    release: str
    verdict: Verdict
    budget: str
    accused: tuple[Accused, ...]
    leads: tuple[Lead, ...]
    readings: tuple[Reading, ...]
    suspect: SuspectFile | None = None
    cautions: tuple[str, ...] = ()  # what else bears on the verdict: in the log, or left unread
    seals: tuple[SealOutcome, ...] = ()

    def __repr__(self) -> str:
        accused, leads = ([entry.name for entry in named] for named in (self.accused, self.leads))
        return f"<Finding {self.case}: {self.verdict}, {accused=}, {leads=}>"

    @property
    def named(self) -> tuple[Accused, ...] | tuple[Lead, ...]:
        """Whom its evidence is about: the accused or, for want of any, the leads."""
        return self.accused or self.leads

    def __bool__(self) -> NoReturn:
        raise TypeError("a finding has no truth value; look at .verdict or .accused")

    def to_dict(self) -> dict[str, Any]:
        """The object that `zkcred trace --json` prints."""
        fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        for reading in fields["readings"]:
            del reading["innocent"]
        return fields

    def summary(self) -> str:
        """The verdict in plain sentences."""
        sentences, others = [], []
        for each in self.accused:
            by_digest = {copy.digest: copy for copy in each.copies}
            if self.suspect and self.suspect.digest in by_digest:
                file = by_digest[self.suspect.digest].converted
                it = f"{file!r}, which was converted from it for delivery" if file else "it"
                sentences.append(_IDENTICAL[each.basis].format(name=each.name, it=it))
            else:
                others.append(each)
        for (tail, basis), sentence in _SENTENCES.items():
            names = [each.name for each in others if (each.tail, each.basis) == (tail, basis)]
            if names:
                copies = "copy" if len(names) == 1 else "copies"
                sentences.append(sentence.format(names=_listed(names), copies=copies))
        if len(self.accused) > 1:
            sentences.append("A merge of copies that they had returned would look the same.")
        if self.leads:
            names = [entry.name for entry in self.leads]
            sentences.append(
                f"The marks point to {_listed(names)}, but that is a lead, not certified."
            )
        if not sentences:
            return (
                "No recipient's mark was found strongly enough to certify. "
                "This does not show that nobody leaked."
            )
        for read, sentence in _SEALS.items():
            if names := [seal.name for seal in self.seals if seal.read == read]:
                sentences.append(sentence.format(names=_listed(names)))
        return " ".join(sentences)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
