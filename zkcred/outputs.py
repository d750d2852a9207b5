"""Atomic outputs: a file or folder appears whole and durable, or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from zkcred.errors import MalformedInput

PathLike: TypeAlias = str | os.PathLike[str]


def require_free(path: PathLike, *, overwrite: bool = False) -> None:
    """Refuse, before any work is done, an output that could not be written."""
    path = Path(path)
    if not path.parent.is_dir():
        raise MalformedInput(f"the folder {path.parent} does not exist; create it first")
    if os.path.lexists(path) and not overwrite:
        raise MalformedInput(f"{path} already exists; choose another path or remove it")
    if path.is_dir():
        raise MalformedInput(f"{path} is a folder, and folders are never overwritten; remove it")


@contextmanager
def staged(path: PathLike, *, overwrite: bool = False, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path to create a file or folder at; sync it and move it to `path` on exit.

    The scratch path has `path`'s name and lies in a folder that only its owner can enter. An
    exception leaves nothing behind. With `private`, only the owner can read the result.
    """
    path = Path(path)
    require_free(path, overwrite=overwrite)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        if private:
            draft.chmod(0o700 if draft.is_dir() else 0o600)
        sync_all(draft)
        _publish(draft, path, overwrite)
    sync(path.parent)


def write_bytes(
    path: PathLike, data: bytes, *, overwrite: bool = False, private: bool = False
) -> None:
    """Write a whole file atomically."""
    with staged(path, overwrite=overwrite, private=private) as draft:
        draft.write_bytes(data)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(path: Path) -> None:
    """Flush a file, or a folder with all that it holds."""
    for part in [*path.rglob("*"), path]:
        sync(part)


def _publish(draft: Path, path: Path, overwrite: bool) -> None:
    if not overwrite and draft.is_file():
        with suppress(OSError):  # the path is taken, or this file system has no hard links
            os.link(draft, path)  # unlike a rename, fails if another process got there first
            return
    require_free(path, overwrite=overwrite)
    draft.replace(path)
