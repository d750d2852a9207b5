"""CTranslate2's model.bin: each variable's name, shape and type, and then its bytes."""

import struct
from functools import partial

import numpy as np

from tracing.formats.contents import Contents
from tracing.formats.damage import Damage, check_shape, truncated
from tracing.formats.mapped_file import MappedFile
from tracing.formats.quantisation import dequantise, scales_fit
from tracing.models import TensorSpec, dtype_named
from zkcred.arrays import Array
from zkcred.errors import UnsupportedModel

_DTYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")  # by their codes
_VERSIONS = range(4, 7)  # earlier ones do not give each variable's type

_Variable = tuple[int, TensorSpec]  # where its bytes begin, and what they hold


def read_ctranslate2(contents: Contents) -> None:
    file = contents.mapped()
    variables = _read_variables(contents, file)
    scales = {
        name: variables[f"{name}_scale"]
        for name, (_, spec) in variables.items()
        if spec.dtype.name in ("int8", "int16") and f"{name}_scale" in variables
        if scales_fit(variables[f"{name}_scale"][1].shape, spec.shape, 0, 0)
    }
    for name, (offset, spec) in variables.items():
        if name in scales:
            real = TensorSpec(np.dtype(np.float32), spec.shape)
            contents.add(
                name, real, partial(_load, file, (offset, spec), scales[name]), spec.nbytes
            )
        else:
            contents.add(name, spec, partial(file.array, offset, spec), spec.nbytes)


def _read_variables(contents: Contents, file: MappedFile) -> dict[str, _Variable]:
    position = 0

    def numbers(codes: str) -> tuple[int, ...]:
        return struct.unpack("<" + codes, take(struct.calcsize("<" + codes)))

    def take(count: int) -> bytes:
        nonlocal position
        position += count
        return file.read(position - count, count)

    (version,) = numbers("I")
    if version not in _VERSIONS:
        raise UnsupportedModel(
            f"{file.path} is in version {version} of CTranslate2's format, which is not read; "
            "export its weights to safetensors or .npz"
        )
    take(*numbers("H"))  # the architecture's name
    _revision, count = numbers("II")
    contents.count_tensors(count)
    variables: dict[str, _Variable] = {}
    for _ in range(count):
        name = take(*numbers("H")).removesuffix(b"\0").decode(errors="replace")
        (axes,) = numbers("B")
        *shape, code, length = numbers(f"{axes}IBI")
        start, position = position, position + length
        if position > file.size:
            raise truncated(file.path)
        try:
            variables.setdefault(name, (start, _spec(code, tuple(shape), length)))
        except Damage as error:
            contents.reject(name, error)
    return variables


def _spec(code: int, shape: tuple[int, ...], length: int) -> TensorSpec:
    if code >= len(_DTYPES):
        raise Damage(f"its type {code} is not supported")
    check_shape(shape)
    spec = TensorSpec(dtype_named(_DTYPES[code]), shape)
    if spec.nbytes != length:
        raise Damage("its shape and its length disagree")
    return spec


def _load(file: MappedFile, weight: _Variable, scale: _Variable) -> Array:
    """Each row was multiplied by its scale, and rounded."""
    with np.errstate(all="ignore"):
        steps = 1 / file.array(*scale).astype(np.float32)
    return dequantise(file.array(*weight), np.asarray(steps), np.zeros(()), 0)
