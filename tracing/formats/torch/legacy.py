"""Checkpoints that are no archives: those of PyTorch before 1.6, and those of `pickle.dump`."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import IO, cast

from tracing.formats.contents import Contents
from tracing.formats.damage import Damage, parsed
from tracing.formats.detection import NotAModel
from tracing.formats.held_bytes import ByteSource, HeldBytes
from tracing.formats.limits import BYTES_PER_VALUE
from tracing.formats.mapped_file import MappedFile
from tracing.formats.torch import inert_pickle
from tracing.formats.torch.inert_pickle import INLINE_STORAGE, PERSISTENT, Call
from tracing.formats.torch.tensors import Checkpoint, storage_of
from tracing.models import TensorSpec
from zkcred.arrays import Array

_MAGIC = 0x1950A86A20F9469CFC6C
_MAGIC_BY_PROTOCOL = _MAGIC.to_bytes(10, "little"), str(_MAGIC).encode()


def open_legacy(contents: Contents, file: MappedFile) -> Checkpoint:
    with file.map() as pages:
        stream = cast(IO[bytes], pages)

        def count_values(count: int) -> None:
            contents.limits.check_header(contents.path, pages.tell())
            contents.count_values(count)

        if any(magic in pages[:32] for magic in _MAGIC_BY_PROTOCOL):
            return _five_pickles(stream, file, count_values)
        if contents.suspect and pages.find(INLINE_STORAGE.rpartition(".")[2].encode()) >= 0:
            return _one_pickle(stream, contents.count_values)
    raise NotAModel(f"{contents.path} is a pickle, not a checkpoint; save it with torch.save")


def _five_pickles(
    stream: IO[bytes], file: ByteSource, count_values: Callable[[int], None]
) -> Checkpoint:
    """After the pickles comes each storage: its number of elements, and its bytes."""
    references: list[Call] = []
    pickles = [inert_pickle.load(stream, count_values, references) for _ in range(5)]
    _magic, _version, _system, root, keys = pickles
    end = size = stream.tell()
    elements = {}
    for reference in references:
        with suppress(Damage):  # not every persistent id is a storage
            key, dtype = storage_of(reference)
            elements[key] = dtype
    if not isinstance(keys, list | tuple | dict):
        raise Damage("it does not list its storages")
    starts, sizes = {}, {}
    for key in filter(lambda key: isinstance(key, str), keys):
        if key not in elements:
            raise Damage("it has a storage of no known type")
        starts[key] = end + 8
        sizes[key] = int.from_bytes(file.read(end, 8), "little") * elements[key].itemsize
        end = starts[key] + sizes[key]
        if end > file.size:
            raise Damage("it ends inside a storage")
    return Checkpoint(root, size, sizes, lambda key, at, spec: file.array(starts[key] + at, spec))


def _one_pickle(stream: IO[bytes], count_values: Callable[[int], None]) -> Checkpoint:
    """Each storage lies in the pickle as bytes, which hold a checkpoint of that storage alone."""
    references: list[Call] = []
    root = inert_pickle.load(stream, count_values, references)
    inner: dict[str, tuple[Checkpoint, str]] = {}
    for reference in references:
        with suppress(Damage):  # the tensors of that storage are then skipped
            data = _inline_bytes(reference, count_values)
            checkpoint = _five_pickles(io.BytesIO(data), HeldBytes(data), count_values)
            inner_key, _ = storage_of(checkpoint.root)
            if inner_key in checkpoint.sizes:
                key, storage_class = str(len(inner)), checkpoint.root.arguments[1]
                inner[key] = checkpoint, inner_key
                reference.function = PERSISTENT
                reference.arguments = "storage", storage_class, key

    def read(key: str, start: int, spec: TensorSpec) -> Array:
        checkpoint, inner_key = inner[key]
        return checkpoint.read(inner_key, start, spec)

    sizes = {key: checkpoint.sizes[inner_key] for key, (checkpoint, inner_key) in inner.items()}
    return Checkpoint(root, stream.tell(), sizes, read)


def _inline_bytes(reference: Call, count_values: Callable[[int], None]) -> bytes:
    """Protocol 2 has no bytes, and spells them as text. One text may be used many times over."""
    match reference.arguments:
        case [bytes() as data]:
            count_values(len(data) // BYTES_PER_VALUE)
            return data
        case [Call(function="_codecs.encode", arguments=[str() as text, "latin1"])]:
            count_values(len(text) // BYTES_PER_VALUE)
            return parsed(text.encode, "latin1")
    raise Damage("it has no storage")
