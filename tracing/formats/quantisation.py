"""Undo affine quantisation: real = (stored - zero point) * scale."""

import math

import numpy as np

from tracing.formats.damage import Damage
from zkcred.arrays import Array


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
            return values.take(np.arange(stored.shape[axis]) // block, axis)
        shape = [1] * stored.ndim
        shape[axis] = stored.shape[axis]
        return values.reshape(shape)

    with np.errstate(all="ignore"):
        real = stored.astype(np.float32)
        real -= broadcastable(zero_point)
        real *= broadcastable(scale)
    return real
