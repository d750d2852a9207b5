"""NumPy's .npz: a zip archive of .npy files. Pickled members are never loaded."""

import io
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tracing.formats.archive import new_member, open_archive, open_member, read_member
from tracing.formats.contents import Contents
from tracing.formats.damage import Damage, check_shape, parsed
from tracing.formats.junk import Origin
from tracing.formats.layout import Layout
from tracing.formats.model_file import stored_specs
from tracing.models import TensorSpec, dtype_named
from zkcred.arrays import Array, Model
from zkcred.errors import UnsupportedModel

_TWO_BYTES = np.dtype("V2")  # how NumPy saves bfloat16, for which it has no code
_VALUES_PER_HEADER = 40  # each is Python's own syntax, which is slow to parse
_LONGEST_HEADER = 12 + 10_000  # NumPy refuses a longer one, but only once it has read it all


def read_npz(contents: Contents) -> Callable[[], Layout]:
    archive = contents.resources.enter_context(open_archive(contents.path, contents.limits))
    members = archive.infolist()
    contents.count_tensors(len(members))
    contents.count_values(_VALUES_PER_HEADER * len(members))
    if not contents.suspect:  # a base's text is unpacked too
        contents.check_unpacked(sum(member.file_size for member in members))
    arrays, texts, left_out = [], [], []
    for member in members:
        name = member.filename.removesuffix(".npy")
        try:
            spec = _read_spec(archive, member)
        except Damage as error:
            if member.filename.endswith(".npy"):
                contents.reject(name, error)
            else:
                left_out.append(member.filename)
            continue
        if spec.dtype.kind in "biufc" or spec.dtype.name == "bfloat16":
            contents.add(name, spec, partial(_read_array, archive, member, spec), spec.nbytes)
            arrays.append(member)
        elif spec.dtype.kind in "SU":
            texts.append(member)
        else:
            left_out.append(name)
    contents.skipped += [f"{name!r} is not an array of numbers" for name in left_out]
    contents.origins = lambda: [Origin(each.header_offset, each.compress_size) for each in arrays]

    def layout() -> Layout:
        return Layout(
            format="npz",
            suffix=".npz",
            tensors=stored_specs(contents.specs),
            compressed=any(member.compress_type for member in members),
            side_files={member.filename: read_member(archive, member) for member in texts},
            left_out=tuple(left_out),
        )

    return layout


def _read_spec(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> TensorSpec:
    with open_member(archive, member) as stream:
        dtype, shape = _checked_header(stream, member.file_size)
    dtype = dtype_named("bfloat16") if dtype == _TWO_BYTES else parsed(dtype.newbyteorder, "=")
    return TensorSpec(dtype, shape)


def _checked_header(stream: IO[bytes], file_size: int) -> TensorSpec:
    """What a .npy file says that it holds."""
    head = io.BytesIO(parsed(stream.read, _LONGEST_HEADER))
    version = parsed(npy.read_magic, head)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    try:
        shape, _, dtype = parsed(read_header, head)
    except MemoryError as error:  # how Python's parser refuses text that nests too deeply
        raise Damage("its header nests too deeply") from error
    spec = TensorSpec(dtype, tuple(map(int, shape)))
    check_shape(spec.shape)
    if spec.nbytes > file_size - head.tell() and not dtype.hasobject:
        raise Damage("its shape and its length disagree")
    return spec


def is_text_array(member: bytes) -> bool:
    """Whether a .npy file holds text. Raises `Damage` if it is no such file."""
    return _checked_header(io.BytesIO(member), len(member)).dtype.kind in "SU"


def map_npy(path: Path) -> Array:
    """The array of a single .npy file, such as one of probes or answers. Raises `Damage`."""
    with path.open("rb") as stream:
        if _checked_header(stream, path.stat().st_size).dtype.kind not in "biuf":
            raise Damage("it holds other things than real numbers")
    array: Array = parsed(npy.open_memmap, path, mode="r")
    return array


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, spec: TensorSpec) -> Array:
    with open_member(archive, member) as stream:
        array: Array = parsed(npy.read_array, stream, allow_pickle=False)
    if array.dtype == _TWO_BYTES:
        return array.view(spec.dtype)
    return array.astype(spec.dtype, copy=False)


def write_npz(model: Model, layout: Layout, path: Path) -> None:
    compression = zipfile.ZIP_DEFLATED if layout.compressed else zipfile.ZIP_STORED
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name in model:
            _write_array(archive, name, model[name])
        for name, data in layout.side_files.items():
            with new_member(archive, name) as stream:
                stream.write(data)


def _write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    if array.dtype.name == "bfloat16":
        array = array.view(_TWO_BYTES)
    elif array.dtype.type.__module__ != "numpy":
        raise UnsupportedModel(
            f"tensor {name!r} is {array.dtype.name}, which .npz cannot hold; use safetensors"
        )
    with new_member(archive, f"{name}.npy") as stream:
        npy.write_array(stream, array, allow_pickle=False)
