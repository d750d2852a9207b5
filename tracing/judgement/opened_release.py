"""What evidence opens of a release, checked against what the log committed to.

It opens the accused's rows and what reads them or, for a release of format 1, the whole key.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tracing import records
from tracing.codes import BIAS_UNIT, Code, Scheme, Slots, as_slots, bias_law
from tracing.judgement.witnessed_log import Issue, WitnessedLog, require
from tracing.records.evidence import Evidence, OpenedParts
from tracing.records.keyed_release import KeyedRelease


@dataclass(frozen=True)
class Holder:
    """A recipient whose copy the log shows."""

    slot: int
    public_key: str | None  # when the copy was issued or, in format 1, at enrolment
    fixed_at: int  # the index of the record that tied the row to the name


@dataclass(frozen=True)
class OpenedRelease:
    release: KeyedRelease
    slots: list[int]  # of every row that the judge can see
    holders: dict[str, Holder]
    issued: int
    last_fixed_at: int  # the index of the latest record that fixed one of the `slots`


def open_release(
    evidence: Evidence, log: WitnessedLog, terms: records.Released, before: int
) -> OpenedRelease:
    """Open a release as it stood `before` that index in the log."""
    require(
        0 <= log.index(terms) < log.witnessed,
        f"this head does not cover the release {terms.name!r}; it must not predate the release",
    )
    issues = log.issues(terms, before)
    if terms.discloses_single_rows:
        return _open_rows(evidence, terms, issues)
    return _open_key(evidence, log, terms, issues, before)


def _open_rows(
    evidence: Evidence, terms: records.Released, issues: Mapping[int, Issue]
) -> OpenedRelease:
    parts = evidence.dossier.parts.get(terms.name, OpenedParts({}, []))
    sizes = [-(-carrier.scheme.length // 8) for carrier in terms.carriers]
    logged, ids = Counter(issue.row for issue in issues.values()), []
    for row in parts.rows:
        ids.append(row.commitment())
        require(
            len(row.salt) == 32 and list(map(len, row.bits)) == sizes and logged[ids[-1]] == 1,
            f"the opened rows of {terms.name!r} are not the ones that the log committed to",
        )
    # A table that was given the accused's own row, under another id, would be no test at all.
    for bits in zip(*(row.bits for row in parts.rows), strict=True):
        require(len(set(bits)) == len(bits), f"one row of {terms.name!r} is opened twice")
    holders = {
        issue.name: Holder(ids.index(issue.row), issue.public_key, index)
        for index, issue in issues.items()
        if isinstance(issue, records.Issued) and issue.row in ids
    }
    release = _PartlyKeyedRelease(terms, parts, evidence)
    last = max((index for index, issue in issues.items() if issue.row in ids), default=-1)
    return OpenedRelease(release, list(range(len(ids))), holders, len(issues), last)


def _open_key(
    evidence: Evidence,
    log: WitnessedLog,
    terms: records.Released,
    issues: Mapping[int, Issue],
    before: int,
) -> OpenedRelease:
    key = evidence.dossier.keys.get(terms.name, b"")
    require(
        len(key) == 32 and records.commit(key) == terms.key_commitment,
        f"the key of {terms.name!r}, and so its rows, are not the ones that the log committed to",
    )
    enrolled = [
        (name, Holder(records.slot_of(log.registry, record, name, public_key), public_key, index))
        for index, record in enumerate(log.records[:before])
        if isinstance(record, records.Enrolled)
        for name, public_key in record.recipients
    ]
    require(len(dict(enrolled)) == len(enrolled), "the log enrols one name twice")
    hidden = {record.kind for record in log.all(records.Hidden, before)}
    require(not hidden & {"enrolled", "issued"}, "the log hides some of its recipients")
    admitted = dict(enrolled[: terms.capacity])
    names = {issue.name for issue in issues.values() if isinstance(issue, records.Issued)}
    require(
        names <= admitted.keys(),
        f"a copy of {terms.name!r} went to someone not enrolled within its capacity",
    )
    holders = {name: admitted[name] for name in names}
    slots = [holder.slot for holder in holders.values()]
    last = max((holder.fixed_at for holder in holders.values()), default=-1)
    return OpenedRelease(KeyedRelease(terms, key, evidence.model), slots, holders, len(names), last)


class _PartlyKeyedRelease(KeyedRelease):
    """Has no key of its own. A slot is a row's place among those that were opened."""

    def __init__(self, terms: records.Released, parts: OpenedParts, evidence: Evidence) -> None:
        super().__init__(terms, b"", evidence.model)
        self._parts = parts

    def carrier_key(self, kind: str) -> bytes:
        opened = self._parts.carriers.get(kind)
        require(
            opened
            and len(opened.key) == 32
            and opened.commitment() == self.carrier_terms(kind).commitment,
            f"the {kind} carrier's key and biases are not the ones that the log committed to",
        )
        return self._parts.carriers[kind].key

    def code(self, kind: str) -> Code:
        self.carrier_key(kind)  # checks the biases too
        packed = [row.bits[self.kinds.index(kind)] for row in self._parts.rows]
        return _OpenedCode(
            self.carrier_terms(kind).scheme, self._parts.carriers[kind].biases, packed
        )

    def row_id(self, slot: int) -> str:
        return self._parts.rows[slot].commitment()


class _OpenedCode(Code):
    """A code whose biases and rows are given as values."""

    def __init__(self, scheme: Scheme, biases: bytes, rows: list[bytes]) -> None:
        require(len(biases) == 2 * scheme.length, "the opened biases do not number the positions")
        self.scheme, self.numerators = scheme, np.frombuffer(biases, "<u2").astype(np.uint16)
        require(
            np.isin(self.numerators, bias_law(scheme)[0]).all(),
            "the opened biases are not of the law that the release fixed",
        )
        self.biases, self._packed = self.numerators / BIAS_UNIT, rows

    def draws(self, slots: Slots) -> Iterator[NDArray[np.uint16]]:
        """Draws that give the opened bits: a bit is 1 where its draw is below its bias."""
        for slot in as_slots(slots).tolist():
            bits = np.unpackbits(
                np.frombuffer(self._packed[slot], np.uint8), count=self.scheme.length
            )
            yield np.where(bits, 0, BIAS_UNIT - 1).astype(np.uint16)[None]
