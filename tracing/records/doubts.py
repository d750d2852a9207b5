"""What a log holds against certifying someone. An investigation and its judge both ask this."""

from collections.abc import Iterable

from tracing import records
from tracing.records import Demoted, Record, Released

# The kinds of record that `Doubts` reads.
KINDS = Released, records.KeyDisclosed, Demoted, records.RolledBack, records.Reconciled

_UNRECONCILED = (
    "the registry was rolled back to an older state, and has not been reconciled; "
    "see `zkcred reconcile --help`"
)


class Doubts:
    """Each `against_` method gives a reason for a lead in place of a certificate, or None."""

    def __init__(self, log: Iterable[Record]) -> None:
        self.demotions: list[Demoted] = []  # in the order of the log
        self.rollbacks: list[records.RolledBack] = []  # those that are not reconciled yet
        self.reconciliations: list[records.Reconciled] = []
        self._bases: dict[str, str] = {}  # the release of each base's digest
        for record in log:
            match record:
                case Released(name=name, base=base, trained_on=sources):
                    self._bases[base] = name
                    self.demotions += [
                        Demoted(old, None, "declaration", name, base) for old in sources
                    ]
                case records.KeyDisclosed(release, case):
                    self.demotions.append(Demoted(release, None, "evidence", case, closed=True))
                case Demoted():
                    self.demotions.append(record)
                case records.RolledBack():
                    self.rollbacks.append(record)
                    self.demotions += record.demotions
                case records.Reconciled():
                    self.rollbacks = []
                    self.reconciliations.append(record)

    @property
    def ever_rolled_back(self) -> bool:
        return bool(self.rollbacks or self.reconciliations)

    @property
    def may_lack_revocation(self) -> bool:
        """Whether an open rollback may have lost a revocation or a change of key."""
        return any(each.lost_revocation or not each.all_known for each in self.rollbacks)

    def covering(self, release: str, row: str | None = None) -> list[Demoted]:
        """The demotions of the whole release and, if its id is given, of one row."""
        return [each for each in self.demotions if _covers(each, release, row)]

    def is_closed(self, release: str, row: str | None = None) -> bool:
        return any(each.closed for each in self.covering(release, row))

    def carrier_disclosed(self, release: str) -> bool:
        """Whether evidence has disclosed the carrier's key, which turns a row into a copy."""
        return any(each.release == release and each.cause == "evidence" for each in self.demotions)

    def against_release(self, release: Released, row: str | None = None) -> str | None:
        """Why innocents' rows, or the one with this id, may have reached a suspect."""
        if release.leads_only:
            return (
                f"{release.name} is a training run, in which clients' updates depend on their rows"
            )
        return self.against_row(release.name, row)

    def against_row(self, release: str, row: str | None) -> str | None:
        """The same, but for demotions alone. They end a round's certificates too."""
        return next(map(_reason, self.covering(release, row)), None)

    def may_certify(self, release: Released) -> bool:
        """Whether anyone could still be certified on it, by a row or by a round's pattern."""
        return (release.certifies_rounds or not release.leads_only) and not self.covering(
            release.name
        )

    def against_suspect(self, digest: str | None) -> str | None:
        """Why nobody is certified for this suspect, even in a case from before the reason arose."""
        if digest in self._bases:
            return f"the suspect is the operator's own model: the base of {self._bases[digest]}"
        if any(each.model == digest for each in self.demotions):
            return "the suspect is the operator's own model, which it has tried to release"
        return _UNRECONCILED if self.rollbacks else None

    def against_earlier_case(self, release: str, suspect: str | None) -> str | None:
        """Why a certificate is withdrawn. Other doubts that arose after its case are `cautions`."""
        forgotten = [each for each in self.covering(release) if each.cause == "rollback"]
        return self.against_suspect(suspect) or next(map(_reason, forgotten), None)

    def cautions(self, at_case: "Doubts", release: str, row: str) -> list[str]:
        """What the reader of a certificate should know, given the doubts when it was made."""
        later = self.demotions[len(at_case.demotions) :]
        sentences = [
            f"Logged after this case: {_reason(each)}. Check that the suspect is older than that."
            for each in later
            if _covers(each, release, row) and each.cause != "evidence"
        ]
        if at_case.carrier_disclosed(release):
            sentences.append(
                f"Evidence of an earlier case had disclosed how the marks of {release} are read. "
                "Whoever holds it could rebuild a copy from that copy's answers."
            )
        if self.reconciliations:
            sentences.append(
                "The registry was once rolled back to an older state. The operator has stated that "
                f"nothing which was lost put {release} in doubt."
            )
        return sentences


def _covers(demotion: Demoted, release: str, row: str | None) -> bool:
    return demotion.release == release and (demotion.rows is None or row in demotion.rows)


def _reason(demotion: Demoted) -> str:
    release, source = demotion.release, demotion.source
    whose = "the marks of" if demotion.rows is None else "this recipient's mark in"
    marks = f"{whose} {release}"
    reasons = {
        "refusal": f"a model of the operator's was refused for carrying {marks}",
        "declaration": f"{source} was trained on copies of {release}, and may carry their marks",
        "evidence": f"the evidence of case {source} disclosed {marks}",
        "operator": f"the operator has ended certificates for {marks}",
        "rollback": f"part of the history of {release} was lost in a rollback of the registry",
    }
    return reasons[demotion.cause]
