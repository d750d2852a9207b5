"""What a recipient remembers of its requests, so that each opens one package and no other.

An operator that spoils a package learns one bit of the secret from whether it opened. So a request
gets an empty file `ID.pending` when it is made, which its first package renames to `ID.DIGEST`. A
rename is atomic, and a folder that was lost opens nothing.
"""

from contextlib import suppress
from pathlib import Path

from zkcred.errors import InvalidProof
from zkcred.outputs import PathLike, sync

_PENDING = "pending"


def records_beside(key_file: PathLike) -> Path:
    """The folder in which the commands keep a key's records. Links to the key share it."""
    return Path(key_file).resolve().with_suffix(".requests")


def record_request(folder: Path, request_id: bytes) -> None:
    folder.mkdir(0o700, exist_ok=True)
    (folder / f"{request_id.hex()}.{_PENDING}").touch()
    sync(folder)
    sync(folder.resolve().parent)


def record_opening(folder: Path, request_id: bytes, digest: bytes) -> None:
    """Return only if this package is the request's first, and that is on the disk."""
    record = folder / f"{request_id.hex()}.{digest.hex()}"
    if not _opened(folder, request_id):
        with suppress(FileNotFoundError):
            record.with_suffix(f".{_PENDING}").rename(record)
    opened = _opened(folder, request_id)
    if not opened:
        raise InvalidProof(
            f"{folder} has no record of this request, so it may have opened a package already; "
            "open it where the request was made, or make a new request",
            "unknown",
        )
    if opened != [record]:
        raise InvalidProof(
            "another package was opened for this request, and a second could betray your secret; "
            "use the first, or make a new request",
            "second",
        )
    sync(folder)


def _opened(folder: Path, request_id: bytes) -> list[Path]:
    return [path for path in folder.glob(f"{request_id.hex()}.*") if path.suffix != f".{_PENDING}"]
