"""One transaction on the registry's log, and on the indexes that derive from it.

Every record that is read is checked against the hash chain.
"""

import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracing import records
from tracing.budget import format_budget
from tracing.records import Record
from tracing.registry.database import SCHEMA, LogDamage, format_of
from tracing.registry.names import clean_name, name_key
from zkcred.errors import MalformedInput

_INDEXES = ("recipients", "issued", "copies")
_RECIPIENT = "SELECT ordinal, name, slot, public_key, revoked FROM recipients"
_CHAINED = """SELECT this.number, this.type, this.body, this.head, previous.head FROM log AS this
              LEFT JOIN log AS previous ON previous.number = this.number - 1"""

Kind = TypeVar("Kind", bound=Record)


@dataclass(frozen=True)
class Recipient:
    ordinal: int  # 1 for the first to be enrolled
    name: str
    slot: int
    public_key: str | None
    revoked: bool


def new_salt() -> str:
    return secrets.token_bytes(32).hex()


class Log:
    """Records are numbered from 1."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection
        self.appended: list[Record] = []  # in this transaction

    def append(self, record: Record) -> None:
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        record = msgspec.structs.replace(record, time=stamp)
        if isinstance(record, records.Private):
            record = msgspec.structs.replace(record, salt=new_salt())
        self._append(record, msgspec.json.encode(record))
        self.appended.append(record)

    def upgrade(self) -> None:
        """Bring a log of format 1 up to date. Its records and tables stay as they are."""
        if format_of(self._sql) < records.FORMAT:
            self._sql.execute(f"PRAGMA user_version = {records.FORMAT}")
            created, spent = self.created(), format_budget(self.spent())
            terms = created.registry, created.total_budget, spent, self.all(records.Released)
            self.append(records.Upgraded(records.FORMAT, *terms))

    def _append(self, record: Record, body: bytes) -> None:
        head = records.next_head(self.head(), records.public_form(record, body))
        self._sql.execute(
            "INSERT INTO log (type, body, head) VALUES (?, ?, ?)",
            (records.tag_of(record), body, head),
        )
        match record:
            case records.Enrolled():
                self._index_recipients(record)
            case records.Revoked():
                self._sql.execute(
                    "UPDATE recipients SET revoked = 1 WHERE name_key = ?", (name_key(record.name),)
                )
            case records.Rekeyed():
                self._sql.execute(
                    "UPDATE recipients SET public_key = ? WHERE name_key = ?",
                    (record.new_key, name_key(record.name)),
                )
            case records.Issued():
                row = (record.release, self.recipient(record.name).slot)
                self._sql.execute("INSERT INTO issued VALUES (?, ?)", row)
            case records.Copied():
                copy = (record.digest, self.recipient(record.name).slot, record.release)
                self._sql.execute("INSERT INTO copies VALUES (?, ?, ?)", copy)

    def _index_recipients(self, record: records.Enrolled) -> None:
        registry, before = self.created().registry, self.enrolled()
        try:
            self._sql.executemany(
                "INSERT INTO recipients (name, name_key, slot, public_key) VALUES (?, ?, ?, ?)",
                (
                    (name, name_key(name), records.slot_of(registry, record, name, key), key)
                    for name, key in record.recipients
                ),
            )
        except sqlite3.IntegrityError:
            name, key = record.recipients[self.enrolled() - before]
            holder = self.find("name_key", name_key(name))
            if holder is None:
                holder = self.find("public_key", key)
                whose = f"the public key of {holder.name!r}" if holder else "another's row"
                raise MalformedInput(f"{name!r} would share {whose}; each needs its own") from None
            clash = "is listed twice" if holder.ordinal > before else "is already enrolled"
            spelling = "" if holder.name == name else f", as {holder.name!r}"
            raise MalformedInput(f"{name!r} {clash}{spelling}; names must differ") from None

    def _value(self, query: str, *parameters: object) -> Any:
        row = self._sql.execute(query, parameters).fetchone()
        return row and row[0]

    def head(self) -> bytes:
        return self._value("SELECT head FROM log ORDER BY number DESC") or records.EMPTY_HEAD

    def number_of(self, head: bytes) -> int | None:
        """How many records `head` covers, or None if the log never had that head."""
        number: int | None = self._value("SELECT number FROM log WHERE head = ?", head)
        if number is None and self._value("SELECT 1 FROM log NOT INDEXED WHERE head = ?", head):
            raise LogDamage("its index of heads has changed")
        return number

    def head_at(self, number: int) -> bytes:
        return self._value("SELECT head FROM log WHERE number = ?", number) or records.EMPTY_HEAD

    def chained(self, where: str = "1", *parameters: object) -> Iterator[tuple[int, Record, bytes]]:
        """Each record that meets a condition, with its number and its stored text."""
        query = f"{_CHAINED} WHERE {where} ORDER BY this.number"
        for number, tag, body, head, previous in self._sql.execute(query, parameters):
            try:
                record = records.decode_record(body)
            except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
                raise LogDamage(f"record {number} of its log cannot be read") from None
            expected = records.next_head(
                previous or records.EMPTY_HEAD, records.public_form(record, body)
            )
            if (head, tag) != (expected, records.tag_of(record)):
                raise LogDamage(f"record {number} of its log has changed")
            yield number, record, body

    def of_kinds(self, *kinds: type[Record]) -> list[tuple[int, Record]]:
        where = f"this.type IN ({', '.join('?' * len(kinds))})"
        tags = map(records.tag_of, kinds)
        return [(number, record) for number, record, _ in self.chained(where, *tags)]

    def scan(self, kinds: Sequence[type[Record]], after: int) -> list[int]:
        """The numbers of the later records of these kinds, found without the index of types."""
        marks = ", ".join("?" * len(kinds))
        query = f"SELECT number FROM log NOT INDEXED WHERE number > ? AND type IN ({marks})"
        rows = self._sql.execute(query, (after, *map(records.tag_of, kinds)))
        return sorted(number for (number,) in rows)

    def numbered(self, kind: type[Kind], **fields: str) -> dict[int, Kind]:
        """The records of one kind that have these values, by their numbers."""
        where, parameters = _having(records.tag_of(kind), fields)
        found = self.chained(where, *parameters)
        return {number: cast(Kind, record) for number, record, _ in found}

    def all(self, kind: type[Kind], **fields: str) -> list[Kind]:
        return list(self.numbered(kind, **fields).values())

    def last(self, *kinds: type[Record]) -> tuple[int, Record] | None:
        query = "SELECT max(number) FROM log WHERE type = ?"
        number = max(self._value(query, records.tag_of(kind)) or 0 for kind in kinds)
        return next((found[:2] for found in self.chained("this.number = ?", number)), None)

    def created(self) -> records.Created:
        created = self.all(records.Created)
        if not created:
            raise LogDamage("its log has lost its first record")
        return created[0]

    def spent(self) -> Fraction:
        last = self.last(records.Charged, records.Upgraded, records.Reconciled)
        if last and (total := getattr(last[1], "spent", "")):
            return Fraction(total)
        return sum((Fraction(case.budget) for case in self.all(records.Charged)), Fraction(0))

    def left(self) -> Fraction:
        return max(Fraction(self.created().total_budget) - self.spent(), Fraction(0))

    def enrolled(self) -> int:
        return self._value("SELECT max(ordinal) FROM recipients") or 0

    def recipients(self) -> list[Recipient]:
        return [_recipient(*row) for row in self._sql.execute(f"{_RECIPIENT} ORDER BY ordinal")]

    def names(self, *, in_ascii: bool) -> Iterator[str]:
        """The names that are all ASCII, with a byte for each character, or else the others."""
        query = "SELECT name FROM recipients WHERE (length(name) = length(CAST(name AS BLOB))) = ?"
        for (name,) in self._sql.execute(query, (in_ascii,)):
            yield name

    def find(self, column: str, value: object) -> Recipient | None:
        row = self._sql.execute(f"{_RECIPIENT} WHERE {column} = ?", (value,)).fetchone()
        if row is None:
            return None
        recipient = _recipient(*row)
        # Each unique column has an index of its own, so damage to one of them shows in the other.
        query = "SELECT slot FROM recipients WHERE name_key = ?"
        indexed = self._value(query, name_key(recipient.name))
        revoked = bool(self.all(records.Revoked, name=recipient.name))
        expected = recipient.slot, recipient.name, recipient.revoked
        if (indexed, self.name_of(recipient.slot), revoked) != expected:
            raise LogDamage(f"the entry of recipient {recipient.ordinal} has changed")
        return recipient

    def recipient(self, name: str) -> Recipient:
        key = name_key(clean_name(name))
        recipient = self.find("name_key", key)
        if recipient is None:
            if self._value("SELECT 1 FROM recipients NOT INDEXED WHERE name_key = ?", key):
                raise LogDamage(f"its index of names has lost {name!r}")
            raise MalformedInput(
                f"{name!r} is not enrolled; check the spelling, or enroll it first"
            )
        return recipient

    def name_of(self, slot: int) -> str:
        query = "SELECT name, name_key FROM recipients WHERE slot = ?"
        name, key = self._sql.execute(query, (slot,)).fetchone() or (None, None)
        if not isinstance(name, str) or name_key(name) != key:
            raise LogDamage("the entry of a recipient has changed")
        return name

    def issued(self, release: str) -> NDArray[np.int64]:
        """The sorted slots of everyone who was issued a copy of `release`."""
        query = "SELECT slot FROM issued JOIN recipients USING (slot) WHERE release = ?"
        slots = np.fromiter((slot for (slot,) in self._sql.execute(query, (release,))), np.int64)
        where, parameters = _having(records.tag_of(records.Issued), {"release": release})
        if len(slots) != self._value(
            f"SELECT count(*) FROM log AS this WHERE {where}", *parameters
        ):
            raise LogDamage(f"its index of the copies of {release} disagrees with its log")
        return np.sort(slots)

    def not_issued(self, release: records.Released) -> NDArray[np.int64]:
        """The slots of those who could have had a copy of `release`, and by this log had none."""
        query = """SELECT slot FROM recipients WHERE ordinal <= ?
                   AND slot NOT IN (SELECT slot FROM issued WHERE release = ?)"""
        rows = self._sql.execute(query, (release.capacity, release.name))
        return np.fromiter((slot for (slot,) in rows), np.int64)

    def was_issued(self, release: str, slot: int) -> bool:
        return bool(
            self._value("SELECT 1 FROM issued WHERE release = ? AND slot = ?", release, slot)
        )

    def holders(self, digest: str) -> dict[int, str]:
        """The slot and the release of each copy with this digest."""
        return dict(
            self._sql.execute("SELECT slot, release FROM copies WHERE digest = ?", (digest,))
        )

    def finding(self, case: str) -> bytes | None:
        return cast(bytes | None, self._value("SELECT body FROM findings WHERE id = ?", case))

    def keep_finding(self, case: str, body: bytes) -> None:
        self._sql.execute("INSERT INTO findings VALUES (?, ?)", (case, body))

    def proof(self, proof_hash: str) -> bytes | None:
        return cast(bytes | None, self._value("SELECT body FROM proofs WHERE hash = ?", proof_hash))

    def keep_proof(self, proof_hash: str, body: bytes) -> None:
        self._sql.execute("INSERT INTO proofs VALUES (?, ?)", (proof_hash, body))

    def copy_to(self, path: Path) -> None:
        """Write the database, as this transaction sees it, to a new file."""
        with closing(sqlite3.connect(path)) as target:
            self._sql.backup(target)

    def commit_and_hold(self) -> None:
        """Make the changes durable, and then keep other writers out until the transaction ends."""
        self._sql.commit()
        self._sql.execute("BEGIN IMMEDIATE")

    def first_fault(self) -> str | None:
        """Replay the log into a scratch database, and name the first table that differs."""
        if (fault := self._value("PRAGMA integrity_check(1)")) != "ok":
            raise LogDamage(" ".join(str(fault).split()))
        with closing(sqlite3.connect("")) as scratch:
            scratch.executescript(SCHEMA)
            replay = Log(scratch)
            for _, record, body in self.chained():
                replay._append(record, body)
            for table in ("log", *_INDEXES):
                query = f"SELECT * FROM {table} ORDER BY 1, 2"
                if scratch.execute(query).fetchall() != self._sql.execute(query).fetchall():
                    return table
        return None


def _having(tag: str, fields: dict[str, str]) -> tuple[str, list[object]]:
    """A condition and its parameters. SQLite looks for the values' text, and decodes nothing."""
    texts = [msgspec.json.encode({name: value})[1:-1] for name, value in fields.items()]
    return "this.type = ?" + " AND instr(this.body, ?)" * len(texts), [tag, *texts]


def _recipient(ordinal: int, name: str, slot: int, key: str | None, revoked: int) -> Recipient:
    if not isinstance(name, str):
        raise LogDamage(f"the name of recipient {ordinal} has changed")
    return Recipient(ordinal, name, slot, key, bool(revoked))


def create_database(path: Path, created: records.Created) -> None:
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(f"BEGIN; {SCHEMA}")
        Log(connection).append(created)
