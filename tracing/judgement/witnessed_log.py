"""A log as a judge sees it: a list of records, trusted only as far as a known head."""

from collections.abc import Sequence
from fractions import Fraction
from typing import TypeVar

from tracing import records
from tracing.budget import parse_budget
from tracing.records import Record
from zkcred.errors import InvalidEvidence

Kind = TypeVar("Kind", bound=Record)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidEvidence(fault)


class WitnessedLog:
    def __init__(self, bodies: Sequence[str], head: bytes) -> None:
        self.heads: dict[bytes, int] = {}  # how many records each one covers
        current = records.EMPTY_HEAD
        for body in bodies:
            current = records.next_head(current, body.encode())
            self.heads[current] = len(self.heads) + 1
        require(
            head in self.heads,
            "the log in the evidence never had this head: either the log was rewritten, or the "
            "head is another registry's or newer than the evidence",
        )
        self.witnessed = self.heads[head]
        try:
            self.records = [records.decode_record(body) for body in bodies]
        except (ValueError, RecursionError) as error:
            raise InvalidEvidence(f"the log holds a record that cannot be read: {error}") from error
        created = self.all(records.Created)
        require(created == self.records[:1], "the log does not start as a registry's does")
        require(created[0].format == records.FORMAT, "the log has a format that is unknown here")
        self.created = created[0]

    def all(self, kind: type[Kind], before: int | None = None) -> list[Kind]:
        return [record for record in self.records[:before] if isinstance(record, kind)]

    def index(self, record: Record) -> int:
        return next(index for index, each in enumerate(self.records) if each is record)

    def charge(self, case: str) -> records.Charged:
        """The case's one entry in the ledger, which must have stayed within its total."""
        charges = [each for each in self.all(records.Charged) if each.case == case]
        require(len(charges) == 1, f"the ledger does not hold case {case!r} exactly once")
        require(
            self.spent(charges[0]) <= parse_budget(self.created.total_budget),
            "the ledger was overspent by the time of this case",
        )
        return charges[0]

    def spent(self, charge: records.Charged) -> Fraction:
        earlier = self.all(records.Charged, self.index(charge) + 1)
        return sum((parse_budget(each.budget) for each in earlier), Fraction(0))

    def release(self, name: str, before: int) -> records.Released:
        releases = [each for each in self.all(records.Released, before) if each.name == name]
        require(len(releases) == 1, f"the log does not hold the release {name!r} exactly once")
        return releases[0]

    def roster(self, before: int) -> dict[str, str | None]:
        """Each recipient's public key, in the order of enrolment."""
        entries = [
            entry for each in self.all(records.Enrolled, before) for entry in each.recipients
        ]
        roster = dict(entries)
        require(len(roster) == len(entries), "the log enrols one name twice")
        return roster

    def issued(self, release: records.Released, before: int) -> set[str]:
        """Who was issued a copy: after the commitment, and within the capacity that it fixed."""
        issues = [each for each in self.all(records.Issued, before) if each.release == release.name]
        names = {each.name for each in issues}
        require(
            not issues or self.index(issues[0]) > self.index(release),
            f"a copy of {release.name!r} left before the release was committed to",
        )
        require(
            names <= set(list(self.roster(before))[: release.capacity]),
            f"a copy of {release.name!r} went to someone not enrolled within its capacity",
        )
        return names
