"""Variants: a folder's weights once more at another precision, as in model.fp16.safetensors.

A copy's variant is rounded from its marked weights, so that it holds the same mark.
"""

import numpy as np

from tracing.models import TensorSpec, is_float
from zkcred.arrays import Array

_PIECE = 1 << 20
_ROUNDED_TYPES = ("bfloat16", "float16", "float32", "float64")  # a coarser one would lose the mark


def rounded(array: Array, spec: TensorSpec) -> Array:
    with np.errstate(over="ignore"):  # as when the base's variant was made
        return array.astype(spec.dtype, copy=False)


def is_rounding(variant: Array, weights: Array) -> bool:
    """Whether both could have been rounded from the same numbers."""
    types = {variant.dtype.name, weights.dtype.name}
    if variant.shape != weights.shape:
        return False
    if not is_float(variant.dtype) or not types.issubset(_ROUNDED_TYPES):
        return len(types) == 1 and np.array_equal(variant, weights)
    step = 2.0**-6 if "bfloat16" in types else 2.0**-9
    spec, found, source = TensorSpec(variant.dtype, ()), variant.reshape(-1), weights.reshape(-1)
    for start in range(0, len(found), _PIECE):
        piece = slice(start, start + _PIECE)
        expected = rounded(source[piece], spec).astype(np.float32)
        if not np.allclose(found[piece].astype(np.float32), expected, step, 1e-7, equal_nan=True):
            return False
    return True
