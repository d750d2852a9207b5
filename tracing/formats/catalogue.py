"""The table of file formats. A new format is one module, and one entry in `FORMATS`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# Protocols 2 to 5, and the number with which a checkpoint of protocol 1 begins.
_PICKLES = (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5", b"L119547037146038801333356L")


@dataclass(frozen=True)
class FileStart:
    """What a file's format is told from."""

    path: Path
    head: bytes  # the first 32 bytes
    members: list[str] | None  # the names in a zip archive; None for any other file


@dataclass(frozen=True)
class FileFormat:
    """`reader` and `writer` are spelled "module:function", and imported when a file needs them.

    A reader lists a file's tensors in a `Contents`, and returns a function that gives its `Layout`.
    A writer takes a model, a layout and a path. A format with no writer can only be traced, and its
    reader returns None.
    """

    title: str
    suffixes: tuple[str, ...]
    recognises: Callable[[FileStart], bool]
    reader: str
    writer: str | None = None
    trusts_suffix: bool = False  # it has no sure signature, so its suffix is the last resort


def is_safetensors(head: bytes) -> bool:
    """The header's length, which is under 4 GiB, and then the start of a JSON object."""
    return head[4:8] == bytes(4) and head[8:9] in (b"{", b" ", b"\t", b"\n", b"\r")


def _is_npz(file: FileStart) -> bool:
    if file.members is None or (_is_torch(file) and file.path.suffix != ".npz"):
        return False
    return not file.members or any(name.endswith(".npy") for name in file.members)


def _is_torch(file: FileStart) -> bool:
    if file.members is None:  # until version 1.6, torch.save wrote a pickle
        return file.head.startswith(_PICKLES) and not _is_distributed(file)
    return _has_record(file, "data.pkl")


def _has_record(file: FileStart, record: str) -> bool:
    """PyTorch keeps an archive's records in one folder, and ignores the case of their names."""
    return any(name.partition("/")[2].lower() == record for name in file.members or ())


def _is_distributed(file: FileStart) -> bool:
    """A pickle whose first object is a torch.distributed.checkpoint.metadata.Metadata."""
    return file.head.startswith(_PICKLES) and b"torch.distributed." in file.head


def _is_exported(file: FileStart) -> bool:
    return _has_record(file, "archive_format") or "serialized_state_dict.pt" in (file.members or ())


def _is_ctranslate2(file: FileStart) -> bool:
    """A small version number, and the length and text of a name such as TransformerSpec."""
    return re.match(rb"[\1-\x0f]\0\0\0[\2-\x7f]\0[A-Z][a-zA-Z0-9]{3}", file.head) is not None


# A file is in the first format that recognises it. Layouts store these keys: never rename one.
FORMATS = {
    "safetensors": FileFormat(
        "safetensors",
        (".safetensors",),
        lambda file: is_safetensors(file.head),
        "tracing.formats.safetensors_file:read_safetensors",
        "tracing.formats.safetensors_file:write_safetensors",
    ),
    "npz": FileFormat(
        ".npz",
        (".npz",),
        _is_npz,
        "tracing.formats.npz_file:read_npz",
        "tracing.formats.npz_file:write_npz",
    ),
    "torch": FileFormat(
        "PyTorch",
        (".pt", ".pth", ".ckpt", ".bin"),
        _is_torch,
        "tracing.formats.torch.reader:read_torch",
        "tracing.formats.torch.writer:write_torch",
    ),
    "torch.export": FileFormat(
        "torch.export", (".pt2",), _is_exported, "tracing.formats.torch.reader:read_exported"
    ),
    "torch.package": FileFormat(
        "torch.package",
        (),
        lambda file: _has_record(file, ".data/extern_modules"),
        "tracing.formats.torch.reader:read_package",
    ),
    "torch.distributed": FileFormat(
        "torch.distributed.checkpoint",
        (),
        _is_distributed,
        "tracing.formats.torch.distributed:read_distributed",
    ),
    "ctranslate2": FileFormat(
        "CTranslate2", (), _is_ctranslate2, "tracing.formats.ctranslate2_file:read_ctranslate2"
    ),
    "ort": FileFormat(
        "ORT",
        (".ort",),
        lambda file: file.head[4:8] == b"ORTM",
        "tracing.formats.onnx.ort_file:read_ort",
    ),
    "onnx": FileFormat(
        "ONNX",
        (".onnx",),
        lambda file: file.head.startswith(b"\x08"),  # writers begin with the field ir_version
        "tracing.formats.onnx.reader:read_onnx",
        trusts_suffix=True,
    ),
    "gguf": FileFormat(
        "GGUF",
        (".gguf",),
        lambda file: file.head.startswith(b"GGUF"),
        "tracing.formats.gguf_file:read_gguf",
    ),
}


def format_of_suffix(suffix: str) -> str | None:
    return next((name for name, entry in FORMATS.items() if suffix in entry.suffixes), None)
