"""Private folders for drafts. One that a killed process left behind is removed by the next.

A folder is in use for as long as its process holds a lock on a file in it. The system ends that
lock however the process ends.
"""

import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_PREFIX = ".partial-"
_LOCK = "zkcred.lock"
_ABANDONED_AFTER = 24 * 3600  # seconds; a share may not show one machine's locks to another

_next_search: dict[Path, float] = {}


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty folder below `parent` that only its owner can enter, and then remove it."""
    _remove_leftovers_now_and_then(parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as home,
        Path(home, _LOCK).open("wb", buffering=0) as lock,
    ):
        with suppress(OSError):  # without locks nobody can tell that it was abandoned, so it stays
            lock_file(lock, wait=True)
            lock.write(_machine())
        drafts = Path(home, "drafts")
        drafts.mkdir()
        try:
            yield drafts
        finally:
            # Before the lock goes, so that a kill in the meantime leaves a folder that is known.
            shutil.rmtree(drafts, ignore_errors=True)
            with suppress(OSError):
                lock.truncate(0)  # no other process will now remove it as well


def is_draft(path: str) -> bool:
    """Whether `path` lies in a scratch folder."""
    return any(part.startswith(_PREFIX) for part in Path(path).parts)


def remove_leftovers(parent: Path) -> None:
    """Remove the scratch folders of dead processes. Others, and all that fail, are left alone."""
    with suppress(OSError):
        for home in parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if _is_abandoned(home):
                    shutil.rmtree(home)


def _remove_leftovers_now_and_then(parent: Path) -> None:
    """Listing a folder anew for each of its ten thousand copies would take longer than they do."""
    began = time.monotonic()
    if began >= _next_search.get(parent, began):
        remove_leftovers(parent)
        _next_search.clear()
        _next_search[parent] = began + 20 * (time.monotonic() - began)


def _is_abandoned(home: Path) -> bool:
    """Raises OSError if the folder is in use, or is no scratch folder."""
    if home.is_symlink() or not (home / _LOCK).is_file():
        return False
    with (home / _LOCK).open("r+b", buffering=0) as lock:
        lock_file(lock, wait=False)
        machine = lock.read(len(_machine()))  # empty until the folder's process has the lock
        age = time.time() - os.fstat(lock.fileno()).st_mtime
    return machine == _machine() or (bool(machine) and age > _ABANDONED_AFTER)


def lock_file(file: BinaryIO, *, wait: bool) -> None:
    """Until the file is closed. Raises OSError if another holds it, or there are no locks."""
    if sys.platform == "win32":
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _machine() -> bytes:
    return f"{platform.node()!a}\n".encode()
