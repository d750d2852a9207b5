"""GGUF, as llama.cpp writes it. The `gguf` package dequantises each tensor.

Its own reader is not used: it gives up on a whole file for one junk tensor, sets no limits, and
spends seconds on a tokenizer's vocabulary.
"""

import mmap
import re
import struct
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracing.extras import require
from tracing.formats.contents import Contents
from tracing.formats.damage import Damage, check_shape, parsed, truncated
from tracing.formats.detection import UnreadFormat
from tracing.formats.junk import origins_of_spans
from tracing.formats.mapped_file import MappedFile
from tracing.models import TensorSpec, dtype_named
from zkcred.arrays import Array

if TYPE_CHECKING:
    import gguf
else:
    gguf = require("gguf", "gguf", "reading GGUF")

# The `struct` code of each type of number that a setting can have.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_UNQUANTISED = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_ROTARY = re.compile(r"blk\.\d+\.attn_([qk])\.(weight|bias)")
# Where a block has its 16-bit floats, for the types that the gguf package makes big-endian.
_HALVES = {"BF16": [0], "Q4_0": [0], "Q8_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}
_WEIGHTS_AT_ONCE = 1 << 17
_VALUES_PER_SETTING = 4


class _GgufHeader(NamedTuple):
    settings: dict[str, Any]
    entries: list[tuple[str, tuple[int, ...], int, int]]  # a tensor's name, shape, type and offset
    data_start: int
    alignment: int
    big_endian: bool


class _GgufCursor:
    """Reads the values of a header, one after another."""

    def __init__(self, pages: mmap.mmap, contents: Contents) -> None:
        self._pages = pages
        self._contents = contents
        self.position = len(b"GGUF")
        self.order = ">" if pages[4:6] == bytes(2) else "<"  # the version is a small number

    def numbers(self, codes: str) -> tuple[Any, ...]:
        size = struct.calcsize(self.order + codes)
        return struct.unpack_from(self.order + codes, self._pages, self._advance(size))

    def text(self) -> str:
        start = self._advance(*self.numbers("Q"))
        return self._pages[start : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        """A number or a text. Lists are passed over."""
        if kind == gguf.GGUFValueType.STRING:
            return self.text()
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind])[0]
        pending = [(kind, 1)]  # how many values of which type are still to be passed over
        while pending:
            self._contents.count_values(_VALUES_PER_SETTING)
            kind, count = pending.pop()
            if kind in _SCALARS:
                self._advance(count * struct.calcsize(_SCALARS[kind]))
            elif kind == gguf.GGUFValueType.STRING:
                self._skip_texts(count)
            elif count and kind == gguf.GGUFValueType.ARRAY:
                pending += [(kind, count - 1), self.numbers("IQ")]
            elif count:
                raise Damage(f"a setting has the unknown type {kind}")
        return None

    def _skip_texts(self, count: int) -> None:
        """A vocabulary has hundreds of thousands, so the loop does the least that it can."""
        length, pages, position = struct.Struct(self.order + "Q"), self._pages, self.position
        last = min(len(pages) - length.size, self._contents.limits.max_header_bytes)
        for _ in range(count):
            if position > last:
                position += length.size
                break
            position += length.size + length.unpack_from(pages, position)[0]
        self._advance(position - self.position)

    def _advance(self, count: int) -> int:
        start, self.position = self.position, self.position + count
        if self.position > len(self._pages):
            raise truncated(self._contents.path)
        if self.position > self._contents.limits.max_header_bytes:
            self._contents.limits.check_header(self._contents.path, self.position)
        return start


def read_gguf(contents: Contents) -> None:
    file = contents.mapped()
    header, spans = _read_header(contents, file), []
    for name, shape, code, offset in header.entries:
        try:
            kind = parsed(gguf.GGMLQuantizationType, code)
            stored, real = _specs(kind, shape)
        except Damage as error:
            contents.reject(name, error)
            continue
        start = header.data_start + offset
        if start + stored.nbytes > file.size:
            raise truncated(file.path)
        heads = _rotary_heads(name, shape, header.settings)
        load = partial(_load, file, start, stored, kind, heads, header.big_endian)
        contents.add(name, real, load, stored.nbytes)
        spans.append((offset, offset + stored.nbytes + -stored.nbytes % header.alignment))
    contents.origins = lambda: origins_of_spans(spans, contents.specs.values())


def _read_header(contents: Contents, file: MappedFile) -> _GgufHeader:
    with file.map() as pages:
        header = _GgufCursor(pages, contents)
        version, tensor_count, setting_count = header.numbers("IQQ")
        if version not in (2, 3):
            raise UnreadFormat(
                f"{file.path} is in version {version} of GGUF, and only 2 and 3 are read; "
                "convert it with llama.cpp"
            )
        contents.count_tensors(tensor_count)
        contents.count_values(_VALUES_PER_SETTING * setting_count)
        settings = {header.text(): header.value(*header.numbers("I")) for _ in range(setting_count)}
        entries = []
        for _ in range(tensor_count):
            name, (axes,) = header.text(), header.numbers("I")
            contents.count_values(axes)
            *shape, code, offset = header.numbers(f"{axes}QIQ")
            entries.append((name, tuple(shape[::-1]), code, offset))  # the fastest axis is first
    alignment = settings.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0:
        raise Damage("its alignment is not a positive whole number")
    padding = -header.position % alignment
    return _GgufHeader(settings, entries, header.position + padding, alignment, header.order == ">")


def _specs(
    kind: gguf.GGMLQuantizationType, shape: tuple[int, ...]
) -> tuple[TensorSpec, TensorSpec]:
    """A tensor as it is stored, and as it is read."""
    if len(shape) > 8:
        raise Damage("it has too many dimensions")
    check_shape(shape)
    if kind.name in _UNQUANTISED:
        spec = TensorSpec(dtype_named(_UNQUANTISED[kind.name]), shape)
        return spec, spec
    stored = TensorSpec(np.dtype(np.uint8), parsed(gguf.quant_shape_to_byte_shape, shape, kind))
    _require_dequantiser(kind)
    return stored, TensorSpec(np.dtype(np.float32), shape)


@cache
def _require_dequantiser(kind: gguf.GGMLQuantizationType) -> None:
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    parsed(gguf.dequantize, np.zeros((1, block_bytes), np.uint8), kind)


def _rotary_heads(name: str, shape: tuple[int, ...], settings: dict[str, Any]) -> int:
    """llama.cpp interleaves the rows of each query and key head. Count those heads, or give 0."""
    found = _ROTARY.fullmatch(name)
    if not found or not shape or 0 in shape or settings.get("general.architecture") != "llama":
        return 0
    heads = settings.get("llama.attention.head_count")
    if found[1] == "k":
        heads = settings.get("llama.attention.head_count_kv", heads)
    return heads if type(heads) is int and heads > 0 and shape[0] % (2 * heads) == 0 else 0


def _load(
    file: MappedFile,
    offset: int,
    stored: TensorSpec,
    kind: gguf.GGMLQuantizationType,
    heads: int,
    big_endian: bool,
) -> Array:
    array = file.array(offset, stored)
    if big_endian and array.size:
        array = _little_endian(array, kind)
    if kind.name not in _UNQUANTISED:
        array = _dequantised(array, kind)
    if heads:
        array = array.reshape(heads, -1, 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    return array


@np.errstate(all="ignore")
def _dequantised(stored: Array, kind: gguf.GGMLQuantizationType) -> Array:
    """The gguf package takes 16 rows at a time, however short. So it is given a few long ones."""
    weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks, step = stored.reshape(-1, block_bytes), _WEIGHTS_AT_ONCE // weights
    real = np.empty((len(blocks), weights), np.float32)
    for first in range(0, len(blocks), step):
        row = blocks[first : first + step].ravel()
        real[first : first + step] = parsed(gguf.dequantize, row, kind).reshape(-1, weights)
    return real.reshape(gguf.quant_shape_from_byte_shape(stored.shape, kind))


def _little_endian(array: Array, kind: gguf.GGMLQuantizationType) -> Array:
    """In blocks, the gguf package's converter swaps the bytes of each float, and its writer none.

    The floats tell which it was: the byte with the exponent varies less than the other.
    """
    if kind.name not in _HALVES:
        return array.byteswap()
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = array.reshape(-1).view(np.uint8).reshape(-1, block_bytes).copy()
    first, second = (blocks[:4096, _HALVES[kind.name][0] + at] & 0x7F for at in (0, 1))
    if first.std() <= second.std():
        for at in _HALVES[kind.name]:
            blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]
    return blocks.reshape(-1).view(array.dtype).reshape(array.shape)
