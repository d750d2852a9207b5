"""The bookmark: a small file outside the registry's folder that says how far its log had got.

A folder that is restored, or copied back, cannot tell by itself that it is out of date. The
bookmark shows that it is, and repeats what the lost records held against certificates. It holds no
recipient's name and no secret.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from tracing import records
from tracing.budget import format_budget
from tracing.records.doubts import KINDS, Doubts
from tracing.registry.log import Log
from zkcred.outputs import sync
from zkcred.scratch import scratch_folder

FOLDER_VARIABLE = "ZKCRED_STATE_DIR"

_UNREADABLE = "unreadable"  # stands for the heads of a damaged bookmark, so that no log has them
_Head = Annotated[str, msgspec.Meta(pattern=f"^([0-9a-f]{{64}}|{_UNREADABLE}|)$")]
_Amount = Annotated[str, msgspec.Meta(pattern=r"^\d(\.\d+)?(e-\d{1,3})?$")]


class _Place(msgspec.Struct, forbid_unknown_fields=True):
    heads: list[_Head] = []  # which the true log has had
    spent: _Amount = "0"
    demotions: list[records.Demoted] = []
    revocation: _Head = ""  # the head after the latest revocation or change of key


class Bookmark:
    def __init__(self, registry: str) -> None:
        states = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        self.path = Path(
            os.environ.get(FOLDER_VARIABLE) or Path(states, "zkcred"), f"{registry}.json"
        )

    def forget(self) -> None:
        """For a log that is just beginning, and so cannot have been rolled back."""
        with suppress(OSError):
            self.path.unlink()

    def notice(self, log: Log, published: bytes | None = None) -> records.RolledBack | None:
        """The record to append if the log lacks a head of the bookmark, or a `published` one."""
        place = self._read()
        heads = {*place.heads, published.hex()} if published else set(place.heads)
        missing = sorted(head for head in heads if not _has(log, head))
        if not missing:
            return None
        kept = _demotions(log)
        forgotten = [each for each in place.demotions if each not in kept]
        new = _not_logged_as_lost(log, missing)
        if not new and not forgotten:
            return None
        # A head that the bookmark lacks too may have been reached on another machine.
        all_known = _UNREADABLE not in missing and set(missing) <= set(place.heads)
        lost_revocation = not _has(log, place.revocation)
        return records.RolledBack(missing, place.spent, forgotten, lost_revocation, all_known)

    def advance(self, log: Log) -> None:
        """Catch up with the log's committed records. The caller keeps other writers out."""
        place, head = self._read(), log.head().hex()
        if any(isinstance(each, records.Reconciled) for each in log.appended):
            place = _Place()
        last = log.last(records.RolledBack, records.Reconciled)
        rolled_back = bool(last and isinstance(last[1], records.RolledBack))
        routine = all(isinstance(each, records.Issued | records.Copied) for each in log.appended)
        if not (routine and place.heads):
            learnt = self._learn(log, place, rolled_back)
            if rolled_back and learnt:
                place.heads.append(head)
        # A look into a backup must not put the original in doubt, so it moves no bookmark.
        missing = [each for each in place.heads if not _has(log, each)]
        if not rolled_back and not _not_logged_as_lost(log, missing):
            place.heads, place.spent = [head], format_budget(log.spent())
        self._write(place)

    def _learn(self, log: Log, place: _Place, rolled_back: bool) -> bool:
        """Add the log's demotions and revocations to `place`. Return whether any was new."""
        known = set(map(msgspec.json.encode, place.demotions))
        new = [each for each in _demotions(log) if msgspec.json.encode(each) not in known]
        place.demotions += new
        revoking = any(isinstance(each, records.Revoked | records.Rekeyed) for each in log.appended)
        last = log.last(records.Revoked, records.Rekeyed)
        if last and (revoking or not rolled_back):
            place.revocation = log.head_at(last[0]).hex()
        return bool(new) or revoking

    def _read(self) -> _Place:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=_Place)
        except OSError:
            if os.path.lexists(self.path):
                raise
            return _Place()  # there is none, or its folder is closed to us and `_write` will warn
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _Place([_UNREADABLE])

    def _write(self, place: _Place) -> None:
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with scratch_folder(self.path.parent) as scratch:
                draft = scratch / "draft"
                draft.write_bytes(msgspec.json.encode(place))
                sync(draft)
                draft.replace(self.path)
        except OSError as error:
            logging.getLogger("zkcred").warning(
                "Cannot write %s (%s), so a rollback of this registry may go unnoticed; "
                "set %s to a folder that can be written.",
                self.path, error.strerror, FOLDER_VARIABLE,
            )  # fmt: skip


def _has(log: Log, head: str) -> bool:
    return head != _UNREADABLE and (not head or log.number_of(bytes.fromhex(head)) is not None)


def _not_logged_as_lost(log: Log, missing: list[str]) -> list[str]:
    if not missing:
        return []
    known: set[str] = set()
    for _, record in log.of_kinds(records.RolledBack, records.Reconciled):
        if isinstance(record, records.RolledBack):
            known.update(record.heads)
        else:
            known.discard(_UNREADABLE)  # a bookmark can be damaged again
    return [head for head in missing if head not in known]


def _demotions(log: Log) -> list[records.Demoted]:
    """Without their times, so that one which was logged again is the same."""
    demotions = Doubts(record for _, record in log.of_kinds(*KINDS)).demotions
    return [msgspec.structs.replace(each, time="") for each in demotions]
