"""Between a tensor's own dtype and the float32 that the kernels work in."""

from typing import Any

import numpy as np

from tracing.carriers.spread.sites import Floats
from zkcred.arrays import Array
from zkcred.jit import kernel

f32, i32 = np.float32, np.int32


@kernel
def _widen_bfloat16(bits: Array, out: Array) -> None:
    for i in range(len(bits)):
        out[i] = i32(i32(bits[i]) << 16).view(f32)


@kernel
def _narrow_bfloat16(wide: Array, bits: Array) -> None:
    for i in range(len(bits)):
        bits[i] = f32(wide[i]).view(i32) >> 16


@kernel
def _widen_float16(bits: Array, out: Array) -> None:
    for i in range(len(bits)):
        body = i32(bits[i] & 0x7FFF)
        size = i32((body << 13) + (112 << 23)).view(f32)
        size = f32(body) * f32(2.0**-24) if body < 0x400 else size
        size = f32(np.nan) if body >= 0x7C00 else size
        out[i] = -size if bits[i] >= 0x8000 else size


@kernel
def _narrow_float16(wide: Array, bits: Array) -> None:
    for i in range(len(bits)):
        size = f32(abs(wide[i]))
        normal = i32(i32(size.view(i32) - (112 << 23)) >> 13)
        body = i32(min(size, f32(1)) * f32(2.0**24)) if size < f32(2.0**-14) else normal
        bits[i] = body | (f32(wide[i]).view(i32) >> 16) & 0x8000


# NumPy's own casts of these types are several times slower.
_WIDEN = {"bfloat16": _widen_bfloat16, "float16": _widen_float16}
_NARROW = {"bfloat16": _narrow_bfloat16, "float16": _narrow_float16}


def limits(dtype: np.dtype[Any]) -> Any:
    """The `finfo` of `dtype` or of float32, whichever is narrower."""
    if dtype.itemsize >= 4:
        return np.finfo(np.float32)
    import ml_dtypes  # slow to import, and most models do without it

    return ml_dtypes.finfo(dtype.type)  # type: ignore[no-untyped-call]


def widen(values: Array) -> Floats:
    """A read-only, contiguous float32 array of the same values, which may be a view.

    Numba compiles a kernel once for writable arrays and again for read-only ones.
    """
    if values.dtype == np.float32 and values.flags.c_contiguous and values.flags.aligned:
        wide = values.view()
    elif values.dtype.isnative and (convert := _WIDEN.get(values.dtype.type.__name__)):
        wide, bits = np.empty(values.shape, np.float32), values.ravel().view(np.uint16)
        bits.flags.writeable = False
        convert(bits, wide.ravel())
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            wide = values.astype(np.float32, order="C")
    wide.flags.writeable = False
    return wide


def narrow(wide: Floats, out: Array) -> None:
    """Store values that `out`, which is contiguous, can hold exactly."""
    if out.dtype.isnative and (convert := _NARROW.get(out.dtype.type.__name__)):
        convert(wide.ravel(), out.ravel().view(np.uint16))
    else:
        out[...] = wide
