"""bitsandbytes: NF4 and FP4, whose scales may be quantised in turn ("nested"), and int8."""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from tracing.formats.damage import parsed
from tracing.formats.packed.layers import PackedWeight, StoredLayer, require_fit
from tracing.formats.quantisation import dequantise, dequantise_levels
from zkcred.arrays import Array

_LONGEST_STATE = 4096  # bytes; a real one has under 200
_Length = Annotated[int, msgspec.Meta(gt=0, lt=1 << 40)]


class _QuantState(msgspec.Struct):
    """The settings of one weight, which are stored as a tensor of JSON text."""

    quant_type: Literal["fp4", "nf4"]
    shape: Annotated[tuple[_Length, ...], msgspec.Meta(max_length=8)]
    blocksize: _Length
    nested_blocksize: _Length | None = None
    nested_offset: float = 0.0


def four_bit(layer: StoredLayer) -> PackedWeight:
    """Here the layer's prefix is the weight's whole name. The library ignores its quant_map."""
    require_fit(layer.spec(layer.telltale).nbytes <= _LONGEST_STATE)
    state = parsed(msgspec.json.Decoder(_QuantState).decode, layer[layer.telltale].tobytes())
    size = math.prod(state.shape)
    blocks = math.ceil(size / state.blocksize)
    require_fit(layer.spec("").nbytes == math.ceil(size / 2))
    require_fit(layer.spec(".absmax").size == blocks)
    if state.nested_blocksize:
        require_fit(layer.spec(".absmax").dtype == np.uint8)
        require_fit(layer.spec(".nested_quant_map").shape == (256,))
        require_fit(layer.spec(".nested_absmax").size == math.ceil(blocks / state.nested_blocksize))

    def scales() -> Array:
        if not state.nested_blocksize:
            return layer[".absmax"]
        levels = layer[".nested_quant_map"][layer[".absmax"].ravel()]
        outer = layer[".nested_absmax"].ravel()
        centred = dequantise(levels, outer, np.zeros(()), 0, state.nested_blocksize)
        return centred + np.float32(state.nested_offset)

    def load() -> Array:
        octets = layer[""].ravel().view(np.uint8)  # for FSDP, they are stored as floats
        real = dequantise_levels(octets, state.quant_type, scales(), state.blocksize, size)
        return real.reshape(state.shape)

    return PackedWeight(layer.prefix, layer.prefix, state.shape, load)


def eight_bit(layer: StoredLayer) -> PackedWeight:
    """SCB holds the largest magnitude in each row, which became 127."""
    codes = layer.spec("weight")
    require_fit(codes.dtype == np.int8 and layer.spec("SCB").shape == codes.shape[:1])

    def load() -> Array:
        return dequantise(layer["weight"], layer.floats("SCB") / 127, np.zeros(()), 0)

    return layer.weight("weight", codes.shape, load)
