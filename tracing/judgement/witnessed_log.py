"""A log as a judge sees it: a list of records, trusted only as far as a known head."""

from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias, TypeVar

from tracing import records
from tracing.budget import parse_budget, parse_spent
from tracing.records import Record
from tracing.records.doubts import Doubts
from zkcred.errors import InvalidEvidence

Kind = TypeVar("Kind", bound=Record)
Issue: TypeAlias = records.Issued | records.Hidden  # only that kind shows a release when hidden


def require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidEvidence(fault)


class WitnessedLog:
    """`texts` follow the head `start`. `witnessed` counts the records that `head` covers."""

    def __init__(self, texts: Sequence[str], start: bytes, head: bytes) -> None:
        try:
            self.records = [records.decode_record(text) for text in texts]
        except (ValueError, RecursionError) as error:
            raise InvalidEvidence(f"the log holds a record that cannot be read: {error}") from error
        self.heads: dict[bytes, int] = {}  # how many records each one covers
        current = start
        for record, text in zip(self.records, texts, strict=True):
            current = records.next_head(current, records.public_form(record, text.encode()))
            self.heads[current] = len(self.heads) + 1
        require(
            head in self.heads,
            "the log in the evidence never had this head: the log was rewritten or rolled back, "
            "or the head is another registry's, or it is newer and the case must be exported again",
        )
        self.witnessed, first = self.heads[head], self.records[0]
        opening = records.Created if start == records.EMPTY_HEAD else records.Upgraded
        if not isinstance(first, opening) or records.Created in map(type, self.records[1:]):
            raise InvalidEvidence("the log does not start as a registry's does")
        require(1 <= first.format <= records.FORMAT, "the log has a format that is unknown here")
        self.registry, self.total_budget = first.registry, first.total_budget
        upgrade = first if isinstance(first, records.Upgraded) else None
        self._older_releases = upgrade.releases if upgrade else []
        self._spent_before = upgrade.spent if upgrade else "0"

    def doubts(self, before: int | None = None) -> Doubts:
        return Doubts([*self._older_releases, *self.records[:before]])

    def all(self, kind: type[Kind], before: int | None = None) -> list[Kind]:
        return [record for record in self.records[:before] if isinstance(record, kind)]

    def index(self, record: Record) -> int:
        """Where a record stands. A release from before the log's start counts as -1."""
        return next((index for index, each in enumerate(self.records) if each is record), -1)

    def charge(self, case: str) -> records.Charged:
        """The case's one record, by which the total budget must not have been overspent."""
        charges = [each for each in self.all(records.Charged) if each.case == case]
        require(len(charges) == 1, f"the log does not hold case {case!r} exactly once")
        require(
            self.spent(charges[0]) <= parse_budget(self.total_budget),
            "the budget was overspent by the time of this case",
        )
        return charges[0]

    def spent(self, charge: records.Charged) -> Fraction:
        """The budget that had gone with this case, counting what a rollback made the log forget."""
        total = parse_spent(self._spent_before)
        for record in self.records[: self.index(charge) + 1]:
            if isinstance(record, records.Charged):
                total += parse_budget(record.budget)
            elif isinstance(record, records.Reconciled):
                total = max(total, parse_spent(record.spent))
        return total

    def release(self, name: str, before: int) -> records.Released:
        known = [*self._older_releases, *self.all(records.Released, before)]
        releases = [each for each in known if each.name == name]
        require(len(releases) == 1, f"the log does not hold the release {name!r} exactly once")
        return releases[0]

    def issues(self, release: records.Released, before: int) -> dict[int, Issue]:
        """The records of a release's copies, by index, once checked against its terms."""
        issues = {
            index: record
            for index, record in enumerate(self.records[:before])
            if isinstance(record, Issue) and record.release == release.name
        }
        require(
            min(issues, default=before) > self.index(release),
            f"a copy of {release.name!r} left before the release was committed to",
        )
        require(
            len(issues) <= release.capacity or release.leads_only,
            f"{release.name!r} has more copies than its capacity",
        )
        return issues
