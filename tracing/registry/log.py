"""The registry's database: the hash-chained log, and indexes that derive from it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracing import records
from tracing.records import Record
from tracing.records.rules import why_uncertified
from tracing.registry.names import clean_name, name_key
from zkcred.errors import MalformedInput

_APPLICATION_ID = int.from_bytes(b"zkcr")
_PATIENCE = 600  # seconds to wait for another process's transaction
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {records.FORMAT};
CREATE TABLE log (number INTEGER PRIMARY KEY, type TEXT NOT NULL, body BLOB NOT NULL,
                  head BLOB NOT NULL UNIQUE);
CREATE INDEX log_by_type ON log (type);
CREATE TABLE findings (id TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE proofs (hash TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE recipients (ordinal INTEGER PRIMARY KEY, name TEXT NOT NULL,
                         name_key TEXT NOT NULL UNIQUE, slot INTEGER NOT NULL UNIQUE,
                         public_key TEXT, revoked INTEGER NOT NULL DEFAULT 0);
CREATE UNIQUE INDEX recipients_by_key ON recipients (public_key) WHERE public_key IS NOT NULL;
CREATE TABLE issued (release TEXT, slot INTEGER, PRIMARY KEY (release, slot)) WITHOUT ROWID;
CREATE TABLE copies (digest TEXT, slot INTEGER, release TEXT NOT NULL,
                     PRIMARY KEY (digest, slot)) WITHOUT ROWID;
"""
# Under FULL, a power cut can still undo a commit: EXTRA syncs the journal's removal. On macOS, only
# a full fsync empties the drive's own cache.
_BEGIN_WRITING = """
PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA cache_size = -200000; BEGIN IMMEDIATE
"""
_INDEXES = ("recipients", "issued", "copies")
_RECIPIENT = "SELECT ordinal, name, slot, public_key, revoked FROM recipients"

Kind = TypeVar("Kind", bound=Record)


@dataclass(frozen=True)
class Recipient:
    ordinal: int  # 1 for the first to be enrolled
    name: str
    slot: int
    public_key: str | None
    revoked: bool


class Log:
    """One transaction on the database."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection

    def append(self, record: Record) -> None:
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._append(record, msgspec.json.encode(msgspec.structs.replace(record, time=stamp)))

    def _append(self, record: Record, body: bytes) -> None:
        self._sql.execute(
            "INSERT INTO log (type, body, head) VALUES (?, ?, ?)",
            (record.__struct_config__.tag, body, records.next_head(self.head(), body)),
        )
        match record:
            case records.Enrolled():
                self._index_recipients(record)
            case records.Revoked():
                self._sql.execute(
                    "UPDATE recipients SET revoked = 1 WHERE name_key = ?", (name_key(record.name),)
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
                    (name, name_key(name), records.slot_of(registry, name), key)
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

    def releases_at(self, head: bytes) -> list[records.Released]:
        """The releases that `head` covers: none, if the log never had that head."""
        query = """SELECT count(*) FROM log WHERE type = 'released'
                   AND number <= (SELECT number FROM log WHERE head = ?)"""
        return self.all(records.Released)[: self._value(query, head)]

    def bodies(self) -> list[bytes]:
        return [body for (body,) in self._sql.execute("SELECT body FROM log ORDER BY number")]

    def all(self, kind: type[Kind]) -> list[Kind]:
        rows = self._sql.execute(
            "SELECT body FROM log WHERE type = ? ORDER BY number", (kind.__struct_config__.tag,)
        )
        return [msgspec.json.decode(body, type=kind) for (body,) in rows]

    def created(self) -> records.Created:
        return self.all(records.Created)[0]

    def spent(self) -> Fraction:
        return sum((Fraction(case.budget) for case in self.all(records.Charged)), Fraction(0))

    def enrolled(self) -> int:
        return self._value("SELECT max(ordinal) FROM recipients") or 0

    def recipients(self) -> list[Recipient]:
        return [_recipient(*row) for row in self._sql.execute(f"{_RECIPIENT} ORDER BY ordinal")]

    def find(self, column: str, value: object) -> Recipient | None:
        row = self._sql.execute(f"{_RECIPIENT} WHERE {column} = ?", (value,)).fetchone()
        return _recipient(*row) if row else None

    def recipient(self, name: str) -> Recipient:
        recipient = self.find("name_key", name_key(clean_name(name)))
        if recipient is None:
            raise MalformedInput(
                f"{name!r} is not enrolled; check the spelling, or enroll it first"
            )
        return recipient

    def name_of(self, slot: int) -> str:
        return cast(str, self._value("SELECT name FROM recipients WHERE slot = ?", slot))

    def issued(self, release: str) -> NDArray[np.int64]:
        """The sorted slots of everyone who was issued a copy of `release`."""
        rows = self._sql.execute(
            "SELECT slot FROM issued WHERE release = ? ORDER BY slot", (release,)
        )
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

    def why_uncertified(self, release: records.Released) -> str | None:
        return why_uncertified(release, self.all(records.Released), self.all(records.Opened))

    def is_closed(self, release: str) -> bool:
        return any(opening.release == release for opening in self.all(records.Opened))

    def finding(self, case: str) -> bytes | None:
        return cast(bytes | None, self._value("SELECT body FROM findings WHERE id = ?", case))

    def keep_finding(self, case: str, body: bytes) -> None:
        self._sql.execute("INSERT INTO findings VALUES (?, ?)", (case, body))

    def proof(self, proof_hash: str) -> bytes | None:
        return cast(bytes | None, self._value("SELECT body FROM proofs WHERE hash = ?", proof_hash))

    def keep_proof(self, proof_hash: str, body: bytes) -> None:
        self._sql.execute("INSERT INTO proofs VALUES (?, ?)", (proof_hash, body))

    def first_fault(self) -> str | None:
        """Replay the log into a scratch database, and name the first table that differs."""
        with closing(sqlite3.connect("")) as scratch:
            scratch.executescript(_SCHEMA)
            replay = Log(scratch)
            for body in self.bodies():
                replay._append(records.decode_record(body), body)
            for table in ("log", *_INDEXES):
                query = f"SELECT * FROM {table} ORDER BY 1, 2"
                if scratch.execute(query).fetchall() != self._sql.execute(query).fetchall():
                    return table
        return None


def _recipient(ordinal: int, name: str, slot: int, key: str | None, revoked: int) -> Recipient:
    return Recipient(ordinal, name, slot, key, bool(revoked))


def create_database(path: Path, created: records.Created) -> None:
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(f"BEGIN; {_SCHEMA}")
        Log(connection).append(created)


@contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator[Log]:
    """See one state of the database and, with `write`, change it durably or not at all.

    Each transaction has its own connection, so that threads and forked processes share nothing.
    """
    # Not as_uri(), which gives a Windows share a host that SQLite refuses.
    uri = f"file:{quote(bytes(path), safe='')}?mode=rw"
    try:
        connection = sqlite3.connect(uri, timeout=_PATIENCE, isolation_level=None, uri=True)
        with closing(connection):
            connection.executescript(_BEGIN_WRITING if write else "BEGIN")
            _check_format(connection, path)
            yield Log(connection)
            connection.commit()
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot use the registry {path.parent}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise damaged(path.parent, str(error)) from error


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise damaged(path.parent, f"{path.name} is not a registry's database")
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) != records.FORMAT:
        raise MalformedInput(f"the registry {path.parent} has format {version}; upgrade zkcred")


def damaged(folder: Path, fault: str) -> MalformedInput:
    return MalformedInput(f"the registry {folder} is damaged ({fault}); restore it from a backup")
