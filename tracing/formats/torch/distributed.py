"""`torch.distributed.checkpoint`: a pickle, .metadata, says where each chunk of each tensor lies.

A chunk is what `torch.save` writes for one tensor, and lies in a .distcp file beside the pickle.
"""

import io
import math
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tracing.formats.contents import Contents, encodable
from tracing.formats.damage import Damage
from tracing.formats.folder_files import is_confined, is_plain
from tracing.formats.junk import Origin
from tracing.formats.mapped_file import MappedFile
from tracing.formats.torch import inert_pickle
from tracing.formats.torch.inert_pickle import Call, PickledName
from tracing.formats.torch.records import nested_checkpoint
from tracing.formats.torch.tensors import STORAGE_CLASSES, UNTYPED, size_of, tensor_call
from tracing.models import TensorSpec, dtype_named, is_float
from zkcred.arrays import Array
from zkcred.errors import MalformedInput

_MOST_CHUNK_VALUES = 4096  # a real chunk's pickle has under a hundred


class _StoredChunk(NamedTuple):
    corner: tuple[int, ...]  # of the chunk in its tensor
    path: Path
    offset: int
    length: int


def read_distributed(contents: Contents) -> None:
    path = contents.path
    contents.limits.check_header(path, contents.file_sizes[path])
    for part in path.parent.glob("*.distcp"):
        if part.is_file() and is_plain(encodable(part.name)) and is_confined(path.parent, part):
            contents.file_sizes[part] = part.stat().st_size
    metadata = inert_pickle.load(io.BytesIO(path.read_bytes()), contents.count_values, [])
    tensors, storages = _field(metadata, "state_dict_metadata"), _field(metadata, "storage_data")
    if not isinstance(tensors, dict) or not isinstance(storages, dict):
        raise Damage("it does not list its tensors")
    places = defaultdict(list)
    for key, storage in storages.items():
        index = key.arguments[0] if isinstance(key, Call) else None  # as `inert_pickle` wraps it
        if isinstance(name := _field(index, "fqn"), str):
            places[name].append((_field(index, "offset"), storage))
    origins = []
    for name, entry in tensors.items():
        if not isinstance(name, str) or _field(entry, "size") is None:  # it is no tensor
            continue
        try:
            contents.count_tensors(len(places[name]))
            spec = TensorSpec(_dtype(_field(entry, "properties")), size_of(_field(entry, "size")))
            chunks = [_chunk(contents, corner, storage) for corner, storage in places[name]]
        except Damage as error:
            contents.reject(name, error)
            continue
        stored = sum(chunk.length for chunk in chunks)
        contents.add(name, spec, partial(_load, contents, spec, chunks), max(spec.nbytes, stored))
        origins.append(Origin((spec, *chunks), sum(each.length for each in set(chunks))))
    contents.origins = lambda: origins
    if not contents.specs and contents.skipped:
        raise MalformedInput(f"{path}: {contents.skipped[0]}")


def _field(node: Any, name: str) -> Any:
    state = node.state if isinstance(node, Call) else None
    return state.get(name) if isinstance(state, dict) else None


def _dtype(properties: Any) -> np.dtype[Any]:
    match properties:
        case Call(state=[PickledName() as kind, *_] | {"dtype": PickledName() as kind}):
            name = kind.dotted.removeprefix("torch.")
            if name in STORAGE_CLASSES or name in UNTYPED:
                return dtype_named(name)
    raise Damage("its type is not supported")


def _chunk(contents: Contents, corner: Any, storage: Any) -> _StoredChunk:
    name, offset, length = (_field(storage, key) for key in ("relative_path", "offset", "length"))
    if not isinstance(name, str) or type(offset) is not int or type(length) is not int:
        raise Damage("it does not say where its data lies")
    if _field(storage, "transform_descriptors"):
        raise Damage("it is compressed by an extension; convert it with dcp_to_torch_save")
    path = contents.path.parent / name[:256]
    if path not in contents.file_sizes:
        raise Damage(f"its data file {name[:200]!r} is missing; put it beside .metadata")
    if not 0 <= offset <= offset + length <= contents.file_sizes[path]:
        raise Damage(f"its data file {name!r} is truncated; copy or download it again")
    return _StoredChunk(size_of(corner), path, offset, length)


def _load(contents: Contents, spec: TensorSpec, chunks: list[_StoredChunk]) -> Array:
    """What no chunk covers is erased."""
    whole = np.full(spec.shape, math.nan if is_float(spec.dtype) else 0, spec.dtype)
    for chunk in chunks:
        part = _load_chunk(contents, chunk)
        if not part.ndim == len(chunk.corner) == whole.ndim or part.dtype != whole.dtype:
            raise Damage("a chunk of it has another type, or other axes")
        sides = zip(chunk.corner, part.shape, strict=True)
        ranges: list[Any] = [slice(start, start + length) for start, length in sides]
        place = whole[(*ranges, ...)]  # the ellipsis makes even a scalar a view
        if place.shape != part.shape:
            raise Damage("a chunk of it lies outside its shape")
        place[...] = part
    return whole


def _load_chunk(contents: Contents, chunk: _StoredChunk) -> Array:
    values = 0

    def count_values(count: int) -> None:
        nonlocal values
        values += count
        if values > _MOST_CHUNK_VALUES:
            raise Damage("a chunk of it holds more than a tensor")

    with closing(MappedFile(chunk.path)) as file:
        data = file.read(chunk.offset, chunk.length)
    checkpoint = nested_checkpoint(contents, data, count_values)
    tensor = tensor_call(checkpoint.root)
    view = checkpoint.checked_view(tensor) if tensor else None
    if view is None or view.spec.nbytes > chunk.length:
        raise Damage("a chunk of it is no dense tensor")
    return checkpoint.load(view)
