"""Which format a file is in, told from its bytes: a leaker can change a suffix."""

import re
from collections.abc import Sequence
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
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!"): (
        "is a compressed archive; unpack it first"
    ),
}
# Models that are not read, by a pattern for their first bytes.
_UNREAD_HEADS = {
    rb"\x89HDF": "an HDF5 file",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....ET\d\d": "an ExecuTorch program",
    rb"....PTMF": "a TorchScript flatbuffer",
    rb"lmgg|fmgg|tjgg": "a GGML file, the forerunner of GGUF",
    rb"ftrt|ptrt": "a TensorRT engine",
    rb"\./\./@PaxHeader\0|sys_info\0": "a tar archive, as the first PyTorch saved models",
}
# And by a file's name, or that of a member of its archive.
_UNREAD_NAMES = {
    r"model\.weights\.h5": "a Keras model",
    r"saved_model\.pb|.*\.data-\d{5}-of-\d{5}": "a TensorFlow model",
    r".*\.msgpack": "a Flax checkpoint",
    r".*\.mlmodel": "a Core ML model",
    r"openvino_\w*model\.bin": "an OpenVINO model",
    r".*\.pdi?params": "a PaddlePaddle model",
}


class NotAModel(MalformedInput):
    """A file is in none of the model formats."""


class UnreadFormat(NotAModel):
    """A file is a model, in a format that has no reader."""


def detect(path: Path, limits: Limits) -> str:
    """Name the format of the file at `path`, or say what it is instead.

    The suffix counts only where the bytes match nothing, and only for formats without a signature.
    """
    start = _read_start(path, limits)
    for name, entry in FORMATS.items():
        if entry.recognises(start):
            return name
    refuse_unread_format(path, start.head, start.members or ())
    for signatures, diagnosis in _LOOKALIKES.items():
        if start.head.startswith(signatures):
            raise NotAModel(f"{path} {diagnosis}")
    for name, entry in FORMATS.items():
        if entry.trusts_suffix and path.suffix.lower() in entry.suffixes:
            return name
    *titles, last = (entry.title for entry in FORMATS.values())
    raise NotAModel(
        f"{path} is not a model file of any known format; "
        f"give {', '.join(titles)} or {last}, or a Hugging Face folder"
    )


def refuse_unread_format(path: Path, head: bytes = b"", members: Sequence[str] = ()) -> None:
    """Name a model's format, if it is known and not read."""
    kinds = [kind for start, kind in _UNREAD_HEADS.items() if re.match(start, head, re.DOTALL)]
    for pattern, kind in _UNREAD_NAMES.items():
        if any(map(re.compile(pattern).fullmatch, [path.name, *members])):
            kinds.append(kind)
    if kinds:
        raise UnreadFormat(
            f"{path} is {kinds[0]}, which is not read; export its weights to safetensors or .npz"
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
