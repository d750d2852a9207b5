"""MLX: codes fill 32-bit words along each row, in groups that share a scale, and perhaps a bias."""

import numpy as np

from tracing.formats.packed.layers import (
    FP4_LEVELS,
    PackedWeight,
    StoredLayer,
    floats_in_bytes,
    is_words,
    require_fit,
)
from tracing.formats.quantisation import unpack_bits
from zkcred.arrays import Array

_WIDTHS, _GROUP_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)
# The modes nvfp4, mxfp4 and mxfp8, by the words in a group: a code's bits, and the scales' type.
_FLOAT_MODES = {2: (4, "float8_e4m3fn"), 4: (4, "float8_e8m0fnu"), 8: (8, "float8_e8m0fnu")}
_SAMPLED_GROUPS = 512
_MOST_GROUPS = 0.7


def quantised(layer: StoredLayer) -> PackedWeight | None:
    if "weight" not in layer or layer.spec("weight").dtype != np.uint32:
        return None
    words, scale = layer.spec("weight"), layer.spec("scales")
    require_fit(is_words(words) and scale.shape[:-1] == words.shape[:-1])
    per_group, left_over = divmod(words.shape[-1], scale.shape[-1])
    require_fit(not left_over)
    affine = "biases" in layer
    if affine:
        require_fit(layer.spec("biases").shape == scale.shape)
        bits = _code_width(layer["weight"].reshape(-1, per_group))
    else:
        require_fit(scale.dtype == np.uint8 and per_group in _FLOAT_MODES)
        bits = _FLOAT_MODES[per_group][0]
    shape = (*words.shape[:-1], 32 * words.shape[-1] // bits)

    def load() -> Array:
        codes = unpack_bits(layer["weight"].reshape(*scale.shape, per_group), bits)
        if affine:
            real: Array = codes * layer.floats("scales")[..., None]
            real += layer.floats("biases")[..., None]
        else:
            real = FP4_LEVELS[codes] if bits == 4 else floats_in_bytes(codes, "float8_e4m3fn")
            real *= floats_in_bytes(layer["scales"], _FLOAT_MODES[per_group][1])[..., None]
        return real.reshape(shape)

    return layer.weight("weight", shape, load)


def _code_width(groups: Array) -> int:
    """The bits in a code. The shapes cannot tell 64 codes of 4 bits from 32 of 8, but this can:

    each group's bias is one of its weights, which so gets the code 0. Read too wide, few have one.
    """
    widths = [bits for bits in _WIDTHS if 32 * groups.shape[1] / bits in _GROUP_SIZES]
    require_fit(bool(widths))
    sample = groups[:: max(1, len(groups) // _SAMPLED_GROUPS)]
    sample = sample[(sample != sample[:, :1]).any(axis=1)]  # a group of equal weights says nothing
    for bits in reversed(widths):
        with_zero = (unpack_bits(sample, bits) == 0).any(axis=1)
        if with_zero.sum() >= _MOST_GROUPS * len(sample):
            return bits
    return widths[0]
