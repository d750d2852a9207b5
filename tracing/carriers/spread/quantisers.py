"""The evenly spaced values to which common quantisers round a matrix.

The types that start with Q are llama.cpp's, without an importance matrix. Each works on blocks of
consecutive weights in a row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tracing.carriers.spread.sites import Floats
from zkcred.arrays import Array
from zkcred.jit import kernel, summing_kernel

BLOCK, SUPER_BLOCK = 32, 256


@dataclass(frozen=True)
class Levels:
    """A weight of block b becomes offsets[b] + steps[b] * n, for n from `lowest` to `highest`."""

    steps: Floats  # one column
    offsets: Floats
    lowest: int
    highest: int


Quantiser: TypeAlias = Callable[[Floats], Levels]


def per_channel(matrix: Floats, bits: int) -> Levels:
    """Symmetric integers, scaled by each row's largest magnitude."""
    most = 2 ** (bits - 1) - 1
    return _centred(np.abs(matrix).max(1, keepdims=True) / most, -most, most)


def q8_0(matrix: Floats) -> Levels:
    return _centred(_half(per_channel(matrix.reshape(-1, BLOCK), 8).steps), -127, 127)


def q5_0(matrix: Floats) -> Levels:
    return _centred(_half(_extremes(matrix.reshape(-1, BLOCK)) / -16), -16, 15)


def q4_0(matrix: Floats) -> Levels:
    return _centred(_half(_extremes(matrix.reshape(-1, BLOCK)) / -8), -8, 7)


def q6_k(matrix: Floats) -> Levels:
    """Each 16 weights have a step, which is itself rounded to 8 bits within its super-block."""
    blocks = matrix.reshape(-1, 16)
    steps = _search_steps(blocks, _extremes(blocks).ravel()).reshape(-1, SUPER_BLOCK // 16)
    return _centred(_in_units(steps, _extremes(steps) / -128, 127), -32, 31)


def q4_k(matrix: Floats) -> Levels:
    """Each 32 weights have a step and a least value, both rounded to 6 bits."""
    steps, depths = _search_lines(matrix.reshape(-1, BLOCK)).reshape(2, -1, SUPER_BLOCK // BLOCK)
    steps, depths = (_in_units(x, x.max(1, keepdims=True) / 63, 63) for x in (steps, depths))
    return Levels(steps, -depths, 0, 15)


def _centred(steps: Floats, lowest: int, highest: int) -> Levels:
    return Levels(steps, np.zeros_like(steps), lowest, highest)


def _extremes(blocks: Floats) -> Floats:
    """The weight of largest magnitude in each block, with its sign."""
    return np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)


def _half(values: Array) -> Floats:
    return values.astype(np.float16).astype(np.float32)


def _in_units(values: Floats, units: Array, most: int) -> Floats:
    counts = np.minimum(np.rint(values / np.where(units == 0, 1, units)), most)
    return np.asarray(counts * _half(units), np.float32).reshape(-1, 1)


@kernel
def _level(place: np.float32, lowest: int, highest: int) -> np.float32:
    return np.float32(min(max(np.rint(place), np.float32(lowest)), np.float32(highest)))


@summing_kernel
def _search_steps(blocks: Floats, extremes: Floats) -> Floats:
    """The least-squares step of the best of 19 roundings. A weight counts by its square.

    The searches keep to float32, as llama.cpp does, and so are vectorised.
    """
    steps = np.zeros(len(blocks), np.float32)
    for b in np.flatnonzero(extremes):
        best = 0.0
        for trial in range(-9, 10):
            scale = np.float32(-(32 + 0.1 * trial)) / extremes[b]
            product = energy = np.float32(0)
            for i in range(blocks.shape[1]):
                weight = blocks[b, i]
                weighted = weight * _level(weight * scale, -32, 31)
                product += weighted * weight * weight
                energy += weighted * weighted
            if np.float64(product) ** 2 > best * energy:
                best, steps[b] = np.float64(product) ** 2 / energy, product / energy
    return steps


@summing_kernel
def _search_lines(blocks: Floats) -> Floats:
    """Each block's step, and how far below 0 its levels start: the best of 22 roundings."""
    found, levels = np.zeros((2, len(blocks)), np.float32), np.empty(BLOCK, np.float32)
    for b in range(len(blocks)):
        block = blocks[b]
        least, most = min(block.min(), np.float32(0)), block.max()
        if least == most:
            found[1, b] = -least
            continue
        importance, best = np.abs(block) + np.sqrt(np.mean(block * block)), np.float32(np.inf)
        for trial in range(-1, 21):
            step = (most - least) / np.float32(15 if trial < 0 else 14 + 0.1 * trial)
            for i in range(len(block)):
                levels[i] = _level((block[i] - least) / step, 0, 15)
            offset = least
            if trial >= 0:
                step, offset = _fit_line(levels, block, importance)
            error = np.float32(0)
            for i in range(len(block)):
                miss = step * levels[i] + offset - block[i]
                error += importance[i] * miss * miss
            if error < best:
                best, least = error, offset
                found[0, b], found[1, b] = step, -offset
    return found


@summing_kernel
def _fit_line(x: Floats, y: Floats, importance: Floats) -> tuple[np.float32, np.float32]:
    """The slope and intercept by weighted least squares, with the intercept at most 0."""
    total = sum_x = sum_y = sum_xx = sum_xy = np.float32(0)
    for i in range(len(x)):
        total += importance[i]
        sum_x += importance[i] * x[i]
        sum_y += importance[i] * y[i]
        sum_xx += importance[i] * x[i] * x[i]
        sum_xy += importance[i] * x[i] * y[i]
    spread = total * sum_xx - sum_x * sum_x
    if spread <= 0:
        return np.float32(np.inf), np.float32(0)
    intercept = min((sum_xx * sum_y - sum_x * sum_xy) / spread, np.float32(0))
    return (sum_xy - intercept * sum_x) / sum_xx, intercept
