"""Undo quantisation: unpack small integers, then real = (stored - zero point) * scale."""

import math

import numpy as np

from tracing.formats.damage import Damage
from zkcred.arrays import Array

# The sixteen values of bitsandbytes' FP4 and of NF4 (Dettmers et al., arXiv 2305.14314).
_LEVELS = {
    "fp4": np.outer([1, -1], [0, 1, 128, 192, 64, 96, 32, 48]).ravel() / 192,
    "nf4": np.concatenate(
        [
            [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0],
            [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1],
        ]
    ),
}


def scales_fit(scales: tuple[int, ...], shape: tuple[int, ...], axis: int, block: int) -> bool:
    """Whether there is one scale in all, one for each index on `axis`, or one for each `block`."""
    if math.prod(scales) == 1:
        return True
    if not -len(shape) <= axis < len(shape) or block < 0 or 0 in shape:
        return False
    if not block:
        return math.prod(scales) == shape[axis]
    blocks = list(shape)
    blocks[axis] = math.ceil(shape[axis] / block)
    return list(scales) == blocks


def dequantise(stored: Array, scale: Array, zero_point: Array, axis: int, block: int = 0) -> Array:
    def broadcastable(values: Array) -> Array:
        if not scales_fit(values.shape, stored.shape, axis, block):
            raise Damage("its scales or zero points do not fit its shape")
        values = values.astype(np.float32)
        if values.size == 1:
            return values.reshape(())
        if block:
            return repeat_blocks(values, block, stored.shape[axis], axis)
        shape = [1] * stored.ndim
        shape[axis] = stored.shape[axis]
        return values.reshape(shape)

    with np.errstate(all="ignore"):
        real = stored.astype(np.float32)
        real -= broadcastable(zero_point)
        real *= broadcastable(scale)
    return real


def repeat_blocks(values: Array, block: int, length: int, axis: int) -> Array:
    """Give each of `length` places on `axis` its block's value. The last block may be cut short."""
    ends = np.minimum(np.arange(values.shape[axis] + 1) * min(block, length), length)
    return values.repeat(np.diff(ends), axis)


def unpack_bits(words: Array, bits: int) -> Array:
    """Cut the last axis into numbers of 1 to 8 bits, the lowest bits first.

    A number may straddle two words. Bits left over at the end are dropped.
    """
    octets = np.ascontiguousarray(words).view(np.uint8)
    leading, count = octets.shape[:-1], octets.shape[-1] * 8 // bits
    if 8 % bits == 0:
        fields = [(octets >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(*leading, count)
    digits = np.unpackbits(octets, axis=-1, count=count * bits, bitorder="little")
    place_values = (1 << np.arange(bits)).astype(np.uint8)
    numbers: Array = digits.reshape(*leading, count, bits) @ place_values
    return numbers


def dequantise_levels(packed: Array, kind: str, scales: Array, block: int, size: int) -> Array:
    """bitsandbytes' four-bit form: `size` indices into 16 levels, the high half of a byte first."""
    levels = _LEVELS[kind].astype(np.float32)
    by_byte = levels[np.stack(np.divmod(np.arange(256), 16), axis=-1)]
    unscaled = by_byte.take(packed.ravel(), axis=0).ravel()[:size]
    return dequantise(unscaled, scales.ravel(), np.zeros(()), 0, block)
