"""GPTQ and AWQ: weight = (code - zero point) * scale, with inputs in groups that share both.

Both store the transpose of a layer's matrix. GPTQ fills each 32-bit word along the inputs, and
AWQ along the outputs, in an order of its own.
"""

import numpy as np

from tracing.formats.packed.layers import (
    PackedWeight,
    StoredLayer,
    is_words,
    per_weight,
    require_fit,
)
from tracing.formats.quantisation import unpack_bits
from zkcred.arrays import Array

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs lies


def gptq_or_awq(layer: StoredLayer) -> PackedWeight:
    codes, scales, zeros = map(layer.spec, ("qweight", "scales", "qzeros"))
    require_fit(all(len(spec.shape) == 2 for spec in (codes, scales, zeros)))
    if codes.shape[1] == scales.shape[1]:
        return _gptq(layer)
    return _awq(layer, "qweight", "scales", "qzeros")


def awq_in_ctranslate2(layer: StoredLayer) -> PackedWeight:
    return _awq(layer, "weight", "weight_scale", "weight_zero")


def _gptq(layer: StoredLayer) -> PackedWeight:
    codes, zeros = layer.spec("qweight"), layer.spec("qzeros")
    groups, outputs = layer.spec("scales").shape
    bits, left_over = divmod(32 * zeros.shape[1], outputs)
    require_fit(is_words(codes) and is_words(zeros) and zeros.shape[0] == groups)
    require_fit(2 <= bits <= 8 and not left_over)
    inputs = 32 * codes.shape[0] // bits
    require_fit(groups <= inputs)
    if "g_idx" in layer:  # each input's group, if they were quantised out of order
        listed = layer.spec("g_idx")
        require_fit(listed.dtype.kind in "iu" and listed.shape == (inputs,))

    def for_each_input(values: Array) -> Array:
        if "g_idx" in layer:
            return values.take(layer["g_idx"].astype(np.intp), axis=1, mode="clip")
        return per_weight(values, (outputs, inputs))

    def load() -> Array:
        real = unpack_bits(layer["qweight"].T, bits).astype(np.float32)
        zero_points = unpack_bits(layer["qzeros"], bits).T
        if _are_one_too_low(zero_points, real, bits):
            zero_points = (zero_points + 1) & ((1 << bits) - 1)
        real -= for_each_input(zero_points)
        real *= for_each_input(layer.floats("scales").T)
        return real

    return layer.weight("qweight", (outputs, inputs), load)


def _are_one_too_low(zero_points: Array, codes: Array, bits: int) -> bool:
    """The first version of GPTQ's format stores one less than each zero point, and has no label.

    A symmetric zero point is the middle code. Others average as the codes do, since weights
    average near zero.
    """
    symmetric = (zero_points == zero_points.flat[0]).all()
    expected = (1 << bits) / 2 if symmetric else codes.mean()
    return bool(expected - zero_points.mean() > 0.5)


def _awq(layer: StoredLayer, codes: str, scales: str, zeros: str) -> PackedWeight:
    words, scale, zero = map(layer.spec, (codes, scales, zeros))
    require_fit(is_words(words) and is_words(zero) and len(words.shape) == 2)
    inputs, outputs, groups = words.shape[0], 8 * words.shape[1], zero.shape[0]
    require_fit(scale.shape == (groups, outputs) and zero.shape == (groups, outputs // 8))
    require_fit(groups <= inputs // 8)  # AWQ's GEMV form has a row for each output

    def unpack(part: str) -> Array:
        fields = unpack_bits(layer[part], 4)
        return fields.reshape(len(fields), -1, 8).take(_AWQ_PLACES, axis=-1).reshape(fields.shape)

    def load() -> Array:
        real = unpack(codes).astype(np.float32)
        real -= per_weight(unpack(zeros), real.shape)
        real *= per_weight(layer.floats(scales), real.shape)
        return real.T

    return layer.weight(codes, (outputs, inputs), load)
