"""PyTorch's zip archives: records in one folder, of which some are pickles and some storages."""

import io
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tracing.formats.archive import data_offset, read_unchecked
from tracing.formats.contents import Contents
from tracing.formats.damage import Damage, parsed
from tracing.formats.held_bytes import ByteSource, HeldBytes
from tracing.formats.limits import BYTES_PER_VALUE
from tracing.formats.torch import inert_pickle
from tracing.formats.torch.tensors import Checkpoint
from tracing.models import TensorSpec
from zkcred.arrays import Array

PICKLE = "data.pkl"
# A record in the archive's folder that tells who wrote it: `torch.save` and TorchScript,
# `torch.package`, `torch.export`, and `torch.export` before version 2.8.
PACKAGE, EXPORT, OLD_EXPORT = ".data/extern_modules", "archive_format", "serialized_state_dict.pt"


@dataclass(frozen=True)
class TorchRecords:
    """The records by their names, which are in lower case since PyTorch ignores case."""

    contents: Contents
    file: ByteSource
    members: dict[str, zipfile.ZipInfo]
    count_values: Callable[[int], None]

    def read(self, name: str) -> bytes:
        """A record that is no tensor. A base's checksum must be right, if it has one."""
        member = self.members[name]
        self.contents.check_unpacked(member.file_size)
        self.count_values(member.file_size // BYTES_PER_VALUE)  # a record may be read many times
        data = read_unchecked(self.file, member)
        if not self.contents.suspect and member.CRC not in (0, zlib.crc32(data)):
            raise Damage(f"its {name} fails its checksum")
        return data

    def header(self, name: str) -> bytes:
        self.contents.limits.check_header(self.contents.path, self.members[name].file_size)
        return self.read(name)

    def unpickled(self, name: str, folder: str) -> Checkpoint:
        """The pickle `name`, whose storages are the records in `folder`."""
        root = inert_pickle.load(io.BytesIO(self.header(name)), self.count_values, [])
        return self.checkpoint(root, self.members[name].file_size, folder)

    def checkpoint(self, root: Any, pickle_size: int, folder: str) -> Checkpoint:
        self.count_values(len(self.members) // 16)  # the loop below, for each of many pickles
        storages = {
            name.rpartition("/")[2].removesuffix(".storage"): member
            for name, member in self.members.items()
            if name.rpartition("/")[0] == folder
        }
        self.contents.limits.check_tensors(self.contents.path, len(storages))
        order = self.members.get("byteorder")
        swapped = order is not None and order.file_size == 3 and self.read("byteorder") == b"big"

        @lru_cache(maxsize=1)  # views may share a storage
        def inflated(key: str) -> HeldBytes:
            return HeldBytes(read_unchecked(self.file, storages[key]))

        def read(key: str, start: int, spec: TensorSpec) -> Array:
            if storages[key].compress_type == zipfile.ZIP_STORED:
                elements = self.file.array(data_offset(self.file, storages[key]) + start, spec)
            else:
                elements = inflated(key).array(start, spec)
            return elements.byteswap() if swapped else elements

        sizes = {key: member.file_size for key, member in storages.items()}
        deflated = {key: each.compress_size for key, each in storages.items() if each.compress_type}
        return Checkpoint(root, pickle_size, sizes, read, deflated)


def records_of(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The records of the first folder that has a model. PyTorch reads the very first folder."""
    folders: dict[str, dict[str, zipfile.ZipInfo]] = {}
    for member in archive.infolist():
        if member.filename == OLD_EXPORT:  # the one kind that has no folder
            folders.setdefault("", {})[OLD_EXPORT] = member
        folder, _, name = member.filename.lower().partition("/")
        folders.setdefault(folder, {})[name] = member
    for records in folders.values():
        if not records.keys().isdisjoint((PICKLE, PACKAGE, EXPORT, OLD_EXPORT)):
            return records
    raise Damage("it holds no checkpoint")


def nested_checkpoint(
    contents: Contents, data: bytes, count_values: Callable[[int], None]
) -> Checkpoint:
    """What `torch.save` wrote into a part of another file."""
    count_values(data.count(b"PK\1\2") * 4)  # each begins an entry of the directory
    with parsed(zipfile.ZipFile, io.BytesIO(data)) as archive:
        members = records_of(archive)
    if PICKLE not in members or any(member.compress_type for member in members.values()):
        raise Damage("a part of it is not as torch.save writes it")
    return TorchRecords(contents, HeldBytes(data), members, count_values).unpickled(PICKLE, "data")
