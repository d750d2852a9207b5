"""The table of file formats. A new format is one module, and one entry in `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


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
    if file.members is None:  # until version 1.6, torch.save wrote a pickle of protocol 2 to 5
        return file.head.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))
    return any(name.partition("/")[2] == "data.pkl" for name in file.members)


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
