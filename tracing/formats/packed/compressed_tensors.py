"""compressed-tensors, as vLLM loads it, and the FP8 and FP4 forms of transformers and ModelOpt."""

import math

import numpy as np

from tracing.formats.packed.layers import (
    FP4_LEVELS,
    PackedWeight,
    StoredLayer,
    covers,
    floats_in_bytes,
    is_words,
    per_weight,
    require_fit,
)
from tracing.formats.quantisation import unpack_bits
from tracing.models import is_float
from zkcred.arrays import Array

_ZEROS, _GROUPS = "weight_zero_point", "weight_g_idx"
_NVFP4_BLOCK, _MXFP4_BLOCK = 16, 32


def packed(layer: StoredLayer) -> PackedWeight:
    if layer.spec("weight_packed").dtype == np.uint8:
        return _four_bit_floats(layer, "weight_packed")
    return _integers(layer)


def scaled(layer: StoredLayer) -> PackedWeight | None:
    """One int8 or 8-bit float for each weight, and a scale for the tensor, a row or a block."""
    if "weight" not in layer:
        return None
    codes = layer.spec("weight")
    if codes.dtype.itemsize > 1 or len(codes.shape) < 2:
        return None
    if codes.dtype == np.uint8:
        return _four_bit_floats(layer, "weight")
    scale = layer.spec(layer.telltale)
    require_fit(covers(scale.shape, codes.shape))
    require_fit(_ZEROS not in layer or layer.spec(_ZEROS).shape == scale.shape)
    _check_groups(layer, scale.shape, codes.shape)

    def load() -> Array:
        real = layer.floats("weight")
        if _ZEROS in layer:
            real -= _spread(layer, layer.floats(_ZEROS), real.shape)
        real *= _spread(layer, _scales(layer, layer.telltale), real.shape)
        return real

    return layer.weight("weight", codes.shape, load)


def mxfp4_experts(layer: StoredLayer) -> PackedWeight | None:
    """As in gpt-oss: each expert's matrix transposed, with an axis for its blocks."""
    if "_scales" not in layer:
        return None
    codes, scale = layer.spec("_blocks"), layer.spec("_scales")
    require_fit(codes.dtype == np.uint8 and len(scale.shape) == 3)
    require_fit(codes.shape == (*scale.shape, _MXFP4_BLOCK // 2))
    experts, rows, blocks = scale.shape

    def load() -> Array:
        real: Array = FP4_LEVELS[unpack_bits(layer["_blocks"], 4)]
        real *= _scales(layer, "_scales")[..., None]
        return real.reshape(experts, rows, -1).swapaxes(1, 2)

    shape = experts, blocks * _MXFP4_BLOCK, rows
    return PackedWeight(layer.prefix, layer.prefix + "_blocks", shape, load)


def _integers(layer: StoredLayer) -> PackedWeight:
    """Signed integers, raised by half their range, fill 32-bit words along each row."""
    words, scale, listed = map(layer.spec, ("weight_packed", "weight_scale", "weight_shape"))
    require_fit(is_words(words) and listed.dtype.kind in "iu")
    require_fit(listed.shape == (len(words.shape),))
    shape = tuple(layer["weight_shape"].tolist())
    rows, columns = shape[-2:]
    require_fit(shape[:-1] == words.shape[:-1] and columns > 0 and covers(scale.shape, shape))
    bits = min(32 * words.shape[-1] // columns, 8)
    require_fit(bits > 0 and math.ceil(columns * bits / 32) == words.shape[-1])
    _check_groups(layer, scale.shape, shape)
    zeros = layer.spec(_ZEROS) if _ZEROS in layer else None
    zeros_are_packed = zeros is not None and is_words(zeros)
    if zeros is not None:
        in_words = (*shape[:-2], math.ceil(rows * bits / 32), *scale.shape[-1:])
        require_fit(zeros.shape == (in_words if zeros_are_packed else scale.shape))
        require_fit(covers(scale.shape[-1:], shape[-1:]))

    def zero_points() -> Array:
        if zeros_are_packed:  # down each column
            return unpack_bits(layer[_ZEROS].swapaxes(-1, -2), bits)[..., :rows].swapaxes(-1, -2)
        signed = layer.floats(_ZEROS) if zeros else np.zeros(scale.shape, np.float32)
        return signed + (1 << bits) // 2

    def load() -> Array:
        real = unpack_bits(layer["weight_packed"], bits)[..., :columns].astype(np.float32)
        real -= _spread(layer, zero_points(), shape)
        real *= _spread(layer, layer.floats("weight_scale"), shape)
        return real

    return layer.weight("weight_packed", shape, load)


def _four_bit_floats(layer: StoredLayer, codes: str) -> PackedWeight:
    """NVFP4 and MXFP4. compressed-tensors divides by a second scale, and ModelOpt multiplies."""
    octets, scale = layer.spec(codes), layer.spec("weight_scale")
    require_fit(len(octets.shape) == len(scale.shape) > 1)
    shape = (*octets.shape[:-1], 2 * octets.shape[-1])
    require_fit(scale.shape[:-1] == shape[:-1])
    require_fit(shape[-1] / scale.shape[-1] in (_NVFP4_BLOCK, _MXFP4_BLOCK))
    powers = {"weight_global_scale": -1, "weight_scale_2": 1}
    overall = {part: power for part, power in powers.items() if part in layer}
    require_fit(all(covers(layer.spec(part).shape, scale.shape) for part in overall))

    def load() -> Array:
        scales = _scales(layer, "weight_scale")
        for part, power in overall.items():
            scales *= per_weight(layer.floats(part), scales.shape) ** power
        real: Array = FP4_LEVELS[unpack_bits(layer[codes], 4)]
        real *= per_weight(scales, shape)
        return real

    return layer.weight(codes, shape, load)


def _scales(layer: StoredLayer, part: str) -> Array:
    """A scale that is stored as a byte is a power of two."""
    stored = layer[part]
    if is_float(stored.dtype) or stored.dtype.itemsize > 1:
        return stored.astype(np.float32)
    return floats_in_bytes(stored, "float8_e8m0fnu")


def _check_groups(layer: StoredLayer, scales: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if _GROUPS in layer:
        listed = layer.spec(_GROUPS)
        require_fit(listed.dtype.kind in "iu" and listed.shape == shape[-1:])
        require_fit(scales[:-1] == shape[:-1])


def _spread(layer: StoredLayer, values: Array, shape: tuple[int, ...]) -> Array:
    """Give each weight its group's value. Where no column has a group yet, all are listed as -1."""
    if _GROUPS in layer and layer[_GROUPS].min() >= 0:
        return values.take(layer[_GROUPS].astype(np.intp), axis=-1, mode="clip")
    return per_weight(values, shape)
