"""Which format a file is in, told from its bytes: a leaker can change a suffix."""

from pathlib import Path

from tracing.formats.catalogue import FORMATS, FileStart, is_safetensors
from tracing.formats.limits import Limits
from zkcred.errors import MalformedInput

_ZIP = (b"PK\3\4", b"PK\5\6")
# Files that people mistake for models, by how they begin.
_LOOKALIKES = {
    _ZIP: "is a zip archive, not a model; unpack it first",
    (b"version https://git-lfs",): "is a Git LFS pointer, not the weights; run `git lfs pull`",
    (b"\x93NUMPY",): "is a single array, not a model; save named arrays with numpy.savez",
    (b"\x89HDF",): "is an HDF5 file; export its weights to safetensors or .npz",
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!"): (
        "is a compressed archive; unpack it first"
    ),
}


class NotAModel(MalformedInput):
    """A file is in none of the model formats."""


def detect(path: Path, limits: Limits) -> str:
    """Name the format of the file at `path`, or say what it is instead.

    The suffix counts only where the bytes match nothing, and only for formats without a signature.
    """
    start = _read_start(path, limits)
    for name, entry in FORMATS.items():
        if entry.recognises(start):
            return name
    for signatures, diagnosis in _LOOKALIKES.items():
        if start.head.startswith(signatures):
            raise NotAModel(f"{path} {diagnosis}")
    for name, entry in FORMATS.items():
        if entry.trusts_suffix and path.suffix.lower() in entry.suffixes:
            return name
    *titles, last = (entry.title for entry in FORMATS.values())
    raise NotAModel(
        f"{path} is not a model file, or is damaged; "
        f"give {', '.join(titles)} or {last}, or a Hugging Face folder"
    )


def _read_start(path: Path, limits: Limits) -> FileStart:
    if not path.exists():
        raise MalformedInput(f"{path} does not exist; check the path")
    if not path.is_file():
        raise NotAModel(f"{path} is not a regular file; save the model to one")
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise NotAModel(f"{path} is empty; copy or download it again")
    # A safetensors file begins with a length, whose bytes could spell a zip signature.
    if not head.startswith(_ZIP) or is_safetensors(head):
        return FileStart(path, head, None)
    from tracing.formats.archive import open_archive

    with open_archive(path, limits) as archive:
        return FileStart(path, head, archive.namelist())
