"""Atomic outputs: a file or folder appears whole and durable, or not at all."""

import errno
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from zkcred.errors import MalformedInput
from zkcred.scratch import is_draft, scratch_folder

if sys.platform != "win32":
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str]

# How network shares and WSL say that they cannot sync a folder.
_NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)


def require_free(path: PathLike, *, overwrite: bool = False, files: Collection[str] = ()) -> None:
    """Refuse, before any work is done, an output that could not be written.

    If the output is a folder, `files` are the paths in it. It may overwrite a folder that holds
    no others.
    """
    path = Path(path)
    if not path.parent.is_dir():
        raise MalformedInput(f"the folder {path.parent} does not exist; create it first")
    if os.path.lexists(path) and not overwrite:
        raise MalformedInput(f"{path} already exists; choose another path or remove it")
    if not path.is_dir():
        return
    if not files or path.is_symlink():
        raise MalformedInput(f"{path} is a folder, and is never overwritten; remove it")
    for entry in path.rglob("*"):
        relative = entry.relative_to(path).as_posix()
        if relative not in files and (entry.is_symlink() or not entry.is_dir()):
            raise MalformedInput(
                f"{path} holds {relative!r}, which would be lost, so it is not overwritten; "
                "choose another path or remove it"
            )


@contextmanager
def staged(
    path: PathLike, *, overwrite: bool = False, private: bool = False, files: Collection[str] = ()
) -> Iterator[Path]:
    """Yield a scratch path to create a file or folder at; sync it and move it to `path` on exit.

    The scratch path has `path`'s name and lies in a folder that only its owner can enter. An
    exception leaves nothing behind. With `private`, only the owner can read the result. `files`
    are as in `require_free`.
    """
    path = Path(path)
    require_free(path, overwrite=overwrite, files=files)
    with naming(path), scratch_folder(path.parent) as scratch:
        draft = scratch / path.name
        yield draft
        if private:
            draft.chmod(0o700 if draft.is_dir() else 0o600)
        sync_all(draft)
        _publish(draft, path, overwrite, files)
    sync(path.parent)


def write_bytes(
    path: PathLike, data: bytes, *, overwrite: bool = False, private: bool = False
) -> None:
    """Write a whole file atomically."""
    with staged(path, overwrite=overwrite, private=private) as draft:
        draft.write_bytes(data)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make the system's errors name `path` where they name no file, or only a draft."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and (error.filename is None or is_draft(str(error.filename))):
            error.filename = str(path)
        raise


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries where the file system can, to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    try:
        with naming(path):
            descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
            try:
                _flush(descriptor)
            finally:
                os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC or not path.is_dir():
            raise


def sync_all(path: Path) -> None:
    """Flush a file, or a folder with all that it holds."""
    for part in [*path.rglob("*"), path]:
        sync(part)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS, fsync leaves the data in the drive's own cache, where a power cut loses it.
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # a share has no drive to ask
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _publish(draft: Path, path: Path, overwrite: bool, files: Collection[str]) -> None:
    if not overwrite and draft.is_file():
        with suppress(OSError):  # the path is taken, or this file system has no hard links
            os.link(draft, path)  # unlike a rename, fails if another process got there first
            return
    require_free(path, overwrite=overwrite, files=files)
    if draft.is_dir() and os.path.lexists(path):  # a folder cannot be renamed over anything
        path.rename(draft.parent.with_name("replaced"))
    draft.replace(path)
