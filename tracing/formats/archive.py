"""Zip archives, which hold .npz files and PyTorch checkpoints."""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO

from tracing.formats.damage import Damage, blaming, parsed
from tracing.formats.held_bytes import ByteSource
from tracing.formats.limits import VALUES_PER_TENSOR, Limits

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of name and extra field
_LONGEST_TAIL = 0xFFFF + 22 + 20 + 56  # a comment, and the records that end an archive
_ALIGNMENT = 64
_LONGEST_USUAL_ENTRY = 256
_OTHER_MEMBERS = 16  # a checkpoint's pickle and version records are not tensors


def open_archive(path: Path, limits: Limits) -> zipfile.ZipFile:
    members, size = _directory_totals(path)
    limits.check_header(path, size)
    if members > limits.max_tensors + _OTHER_MEMBERS:
        limits.check_tensors(path, members)
    # `zipfile` goes by the directory's size, whatever the count of members says.
    members = max(members, size // _LONGEST_USUAL_ENTRY)
    limits.check_values(path, VALUES_PER_TENSOR * members, path.stat().st_size)
    with blaming(path):
        return parsed(zipfile.ZipFile, path)


def _directory_totals(path: Path) -> tuple[int, int]:
    """The directory's entries and bytes, which `zipfile` tells only after parsing all of it."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LONGEST_TAIL))
        tail = file.read()
    end = tail.rfind(b"PK\5\6")
    if end >= 76 and tail.startswith(b"PK\6\6", end - 76):  # the 64-bit record comes first
        return struct.unpack_from("<QQ", tail, end - 44)
    if 0 <= end <= len(tail) - 22:
        return struct.unpack_from("<HI", tail, end + 10)
    return 0, 0


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Reading the stream inflates and checks it, so do that through `parsed` too."""
    _require_usual_method(member)
    return parsed(archive.open, member)


def _require_usual_method(member: zipfile.ZipInfo) -> None:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Damage("it is compressed by a method that neither NumPy nor PyTorch writes")


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with open_member(archive, member) as stream:
        return parsed(stream.read, member.file_size)  # with no size, zlib would inflate past it


def read_unchecked(file: ByteSource, member: zipfile.ZipInfo) -> bytes:
    """A member's bytes, whatever its checksum says. PyTorch reads none, and may write none."""
    _require_usual_method(member)
    if member.compress_type == zipfile.ZIP_STORED:
        return file.read(data_offset(file, member), member.file_size)
    deflated = file.read(data_offset(file, member), member.compress_size)
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    return parsed(inflater.decompress, deflated, member.file_size) if member.file_size else b""


def data_offset(file: ByteSource, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin."""
    if not 0 <= member.header_offset <= file.size - _LOCAL_HEADER.size:
        raise Damage("it lies outside the file")
    header = file.read(member.header_offset, _LOCAL_HEADER.size)
    signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    offset: int = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    stored = member.compress_size if member.compress_type else member.file_size
    if signature != b"PK\3\4" or offset + stored > file.size:
        raise Damage("its place in the archive is wrong")
    return offset


def new_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Start a member of any size. Its date is fixed, and its bytes are aligned for mapping."""
    member = zipfile.ZipInfo(name)
    member.compress_type = archive.compression
    fields = 4 + 20  # the header of the padding field, and the field of 64-bit sizes
    padding = -(archive.start_dir + _LOCAL_HEADER.size + len(name.encode()) + fields) % _ALIGNMENT
    member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return archive.open(member, "w", force_zip64=True)
