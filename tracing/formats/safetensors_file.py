"""The safetensors format: a length, a JSON header, then each tensor's bytes.

The `safetensors` package can neither write a stream nor skip a junk entry, and keeps every page
that it has read resident. The tests hold this module against it.
"""

import struct
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tracing.formats.contents import Contents
from tracing.formats.damage import Damage, check_shape, parsed, truncated
from tracing.formats.junk import origins_of_spans
from tracing.formats.layout import Layout
from tracing.formats.limits import Limits
from tracing.formats.mapped_file import MappedFile
from tracing.formats.model_file import raw_bytes, stored_specs
from tracing.formats.overlapped import overlapped_writes
from tracing.models import DescribedModel, TensorSpec, dtype_name, dtype_named
from zkcred.arrays import Model
from zkcred.errors import MalformedInput, UnsupportedModel

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")
# An entry's text, but for its name: 64 dimensions, and a size and offsets of 19 digits each.
_LONGEST_ENTRY = 256

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Count, _Count]


_decode_entry = msgspec.json.Decoder(_HeaderEntry).decode
_decode_header = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_metadata = msgspec.json.Decoder(dict[str, str] | None).decode


def read_safetensors(contents: Contents) -> Callable[[], Layout]:
    file = contents.mapped()
    header, data_start = _read_header(file, contents.limits)
    metadata = header.pop(_METADATA, b"null")
    contents.count_tensors(len(header))
    spans = []
    for name, text in header.items():
        try:
            spec, start, end = _parse_entry(text)
        except Damage as error:
            contents.reject(name, error)
            continue
        if data_start + end > file.size:
            raise truncated(file.path)
        contents.add(name, spec, partial(file.array, data_start + start, spec), end - start)
        spans.append((start, end))
    contents.origins = lambda: origins_of_spans(spans, contents.specs.values())

    def layout() -> Layout:
        pairs = parsed(_decode_metadata, metadata)
        return Layout(
            format="safetensors",
            suffix=".safetensors",
            tensors=stored_specs(contents.specs),
            metadata=pairs or {},
        )

    return layout


def _read_header(file: MappedFile, limits: Limits) -> tuple[dict[str, msgspec.Raw], int]:
    (length,) = _LENGTH.unpack(file.read(0, _LENGTH.size))
    if _LENGTH.size + length > file.size:
        raise truncated(file.path)
    limits.check_header(file.path, length)
    return parsed(_decode_header, file.read(_LENGTH.size, length)), _LENGTH.size + length


def _parse_entry(text: msgspec.Raw) -> tuple[TensorSpec, int, int]:
    try:  # `parsed` would cost a call for every tensor
        entry = _decode_entry(text)
    except (ValueError, RecursionError) as error:
        raise Damage(error) from error
    if entry.dtype not in _DTYPES:
        raise Damage(f"its type {entry.dtype[:20]!r} is not supported")
    spec = TensorSpec(dtype_named(_DTYPES[entry.dtype]), entry.shape)
    start, end = entry.data_offsets
    if end - start != spec.nbytes:
        raise Damage("its shape and its length disagree")
    if start == end:  # otherwise the file's length bounds the shape
        check_shape(spec.shape)
    return spec, start, end


def write_safetensors(model: Model, layout: Layout, path: Path) -> None:
    """Fetch each tensor once, in the model's order, which the header keeps.

    The header is written last. If the model knows its shapes, the header's room is exact and
    wider types lie first, so that all are aligned. If not, spaces pad it, as the format allows.
    """
    if _METADATA in model:
        raise UnsupportedModel(f"safetensors reserves the name {_METADATA}; rename that tensor")
    header: dict[str, Any] = {_METADATA: layout.metadata} if layout.metadata else {}
    planned = _plan(model.specs) if isinstance(model, DescribedModel) else {}
    room = len(msgspec.json.encode(header | (planned or dict.fromkeys(model))))
    if not planned:
        room += _LONGEST_ENTRY * len(model)
    room += -room % 8
    with overlapped_writes(path) as write:
        end = 0
        for name in model:
            array = model[name]
            start = planned[name].data_offsets[0] if planned else end
            header[name] = entry = _entry(name, TensorSpec(array.dtype, array.shape), start)
            if planned and entry != planned[name]:
                raise MalformedInput(f"tensor {name!r} is not of the type and shape announced")
            write(_LENGTH.size + room + start, raw_bytes(array))
            end = entry.data_offsets[1]
            del array  # before the next one is made
        write(0, memoryview(_LENGTH.pack(room) + msgspec.json.encode(header).ljust(room)))


def _plan(specs: Mapping[str, TensorSpec]) -> dict[str, _HeaderEntry]:
    entries, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):
        entries[name] = _entry(name, specs[name], end)
        end = entries[name].data_offsets[1]
    return entries


def _entry(name: str, spec: TensorSpec, start: int) -> _HeaderEntry:
    code = _CODES.get(dtype_name(spec.dtype))
    if code is None:
        raise UnsupportedModel(
            f"tensor {name!r} is {spec.dtype.name}, which safetensors cannot hold; convert it first"
        )
    return _HeaderEntry(code, spec.shape, (start, start + spec.nbytes))
