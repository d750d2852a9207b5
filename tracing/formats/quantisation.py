"""Undo affine quantisation: real = (stored - zero point) * scale."""

import numpy as np

from zkcred.arrays import Array


def dequantise(stored: Array, scale: Array, zero_point: Array, axis: int, block: int = 0) -> Array:
    """There is one scale in all, one for each index on `axis`, or one for each `block` along it."""

    def spread(values: Array) -> Array:
        values = values.astype(np.float32)
        if values.size == 1:
            return values.reshape(())
        if block:
            return values.take(np.arange(stored.shape[axis]) // block, axis)
        shape = [1] * stored.ndim
        shape[axis] = stored.shape[axis]
        return values.reshape(shape)

    real = stored.astype(np.float32)
    with np.errstate(all="ignore"):
        real -= spread(zero_point)
        real *= spread(scale)
    return real
