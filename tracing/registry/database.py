"""The registry's SQLite file: its tables, and how a transaction on it begins and ends."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from tracing import records
from zkcred.errors import MalformedInput

_APPLICATION_ID = int.from_bytes(b"zkcr")
_PATIENCE = 600  # seconds to wait for another process's transaction
SCHEMA = f"""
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


class LogDamage(Exception):
    """The database disagrees with itself. `transaction` reports it, with the registry's path."""


@contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """See one state of the database and, with `write`, change it durably or not at all.

    Each transaction has its own connection, so that threads and forked processes share nothing.
    """
    # Not as_uri(), which gives a Windows share a host that SQLite refuses.
    uri = f"file:{quote(bytes(path), safe='')}?mode=rw"
    try:
        connection = sqlite3.connect(uri, timeout=_PATIENCE, isolation_level=None, uri=True)
        with closing(connection):
            connection.executescript(_BEGIN_WRITING if write else "BEGIN")
            if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise LogDamage(f"{path.name} is not a registry's database")
            if not 1 <= (version := format_of(connection)) <= records.FORMAT:
                raise MalformedInput(
                    f"the registry {path.parent} has format {version}; upgrade zkcred"
                )
            yield connection
            connection.commit()
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot use the registry {path.parent}: {error}") from error
    except (sqlite3.DatabaseError, LogDamage, UnicodeDecodeError) as error:  # the last from sqlite3
        raise damaged(path.parent, str(error)) from error


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def damaged(folder: Path, fault: str) -> MalformedInput:
    return MalformedInput(f"the registry {folder} is damaged ({fault}); restore it from a backup")
