"""A bitonic sorting network, cut into steps that each fit in the vector registers.

A step loads BLOCK rows, runs one of a few fixed patterns of comparators on them, and stores them.
The steps depend on the length alone.

Each layer of the network compares row i with row i ^ mask. So any _DEPTH layers in a row split the
rows into blocks that do not meet, and make one pass, with a step for each block.
"""

from functools import cache
from itertools import groupby
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from zkcred._kernels.simd import VECTOR_BITS

Network: TypeAlias = NDArray[np.uint16]
Pattern: TypeAlias = list[tuple[int, int]]
Steps: TypeAlias = NDArray[np.intp]  # [steps, STEP_SIZE]

_DEPTH = 4 if VECTOR_BITS == 512 else 3  # a block takes half of the registers
BLOCK = 1 << _DEPTH
_CACHED_ROWS = 16384 // (VECTOR_BITS // 8)  # half of a first-level cache
# One spare row after every 32 keeps rows that lie a power of two apart out of the same cache set.
PITCH = 33
# The first spare row holds the largest key, and stands in for every row past the end.
SENTINEL = PITCH - 1
# A step gives rows times this, which saves a shift in every address.
ROW_SCALE = 8
PATTERN, STEP_SIZE = BLOCK, BLOCK + 1  # a step lists its rows, and then its pattern


def _odd_even_sort() -> Pattern:
    """Batcher's other network, which is shorter but cannot be cut into blocks."""
    pairs = []
    for level in range(_DEPTH):
        half = 1 << level
        for gap in (half >> k for k in range(level + 1)):
            for i in range(BLOCK - gap):
                if bool(i & gap) == (gap < half) and i // (2 * half) == (i + gap) // (2 * half):
                    pairs.append((i, i + gap))
    return pairs


def _merge_masks(size: int) -> list[int]:
    """The layers that merge two sorted halves: one that folds them together, then a butterfly."""
    return [size - 1, *(size >> shift for shift in range(2, size.bit_length()))]


def _pattern(masks: list[int]) -> Pattern:
    return [(i, i ^ mask) for mask in masks for i in range(BLOCK) if i < i ^ mask]


# Pattern k, below _DEPTH, has the last k layers of one merge and then the first of the next.
_BUTTERFLY, _SORT = _DEPTH, _DEPTH + 1
_GAPS = [1 << layer for layer in reversed(range(_DEPTH))]
PATTERNS = [
    *(_pattern(_GAPS[_DEPTH - k :] + _merge_masks(BLOCK)[: _DEPTH - k]) for k in range(_DEPTH)),
    _pattern(_GAPS),
    _odd_even_sort(),
]
SWAPS_PER_STORE = 4
# The sort's pattern is filled up with its own first comparators, which then swap nothing.
PATTERNS[_SORT] += PATTERNS[_SORT][: -len(PATTERNS[_SORT]) % SWAPS_PER_STORE]
PATTERN_SIZES = np.array([len(pattern) for pattern in PATTERNS])


@cache
def sorting_network(length: int) -> Network:
    """Return uint16[steps, STEP_SIZE]. A wider table would push the rows out of the cache."""
    steps = _in_cache_order(_passes(length))
    rows = steps[:, :BLOCK]
    steps[:, :BLOCK] = ROW_SCALE * np.where(rows < length, rows + rows // 32, SENTINEL)
    return steps.astype(np.uint16)


def _passes(length: int) -> list[Steps]:
    """Sort each block, and then merge sorted runs of twice the size each time."""
    sizes = [1 << level for level in range(_DEPTH + 1, (length - 1).bit_length() + 1)]
    layers = [(size, mask) for size in sizes for mask in _merge_masks(size)]
    passes = [_steps(_blocks(_GAPS, length), _SORT)]
    for start in range(0, len(layers), _DEPTH):
        # The last pass may repeat some layers, which then swap nothing.
        chosen = layers[: start + _DEPTH][-_DEPTH:]
        blocks = _blocks([mask for _, mask in chosen], length)
        needed = np.zeros(len(blocks), bool)
        for size, _ in chosen:  # a merge has nothing to do if its upper half is past the end
            needed |= blocks[:, 0] // size * size + size // 2 < length
        folds = (k for k, (size, mask) in enumerate(chosen) if mask == size - 1)
        passes.append(_steps(blocks[needed], next(folds, _BUTTERFLY)))
    return passes


def _blocks(masks: list[int], length: int) -> NDArray[np.intp]:
    """The sets of rows that these layers join, each in rising order."""
    blocks = np.arange(length)[:, None]
    for mask in masks:
        blocks = np.hstack([blocks, blocks ^ mask])
    return np.sort(blocks[blocks[:, 0] == blocks.min(axis=1)])


def _steps(blocks: NDArray[np.intp], pattern: int) -> Steps:
    return np.column_stack([blocks, np.full(len(blocks), pattern)])


def _in_cache_order(passes: list[Steps]) -> Steps:
    """Finish one stretch of _CACHED_ROWS before the next, wherever the passes allow it.

    Smaller stretches would change the pattern so often that the processor could not predict it.
    """

    def stays_in_stretch(steps: Steps) -> bool:
        return bool((steps[:, 0] // _CACHED_ROWS == steps[:, BLOCK - 1] // _CACHED_ROWS).all())

    ordered = []
    for local, neighbours in groupby(passes, stays_in_stretch):
        steps = np.vstack(list(neighbours))
        if local:
            steps = steps[np.argsort(steps[:, 0] // _CACHED_ROWS, kind="stable")]
        ordered.append(steps)
    return np.vstack(ordered)
