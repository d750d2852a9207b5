"""Secret permutations of bit vectors, with no branch or address that depends on a secret.

A seed expands to one 31-bit key for each position, and sigma(x) lists the bits of x in the order
of their keys. Each bit rides through a sorting network below its key. For the inverse, the sort
records its swaps, and they are replayed backwards on GROUP rounds at once, one round to a bit.

Vectors are in lane form here: uint32[m / 32, LANES], with one round in each lane.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from zkcred._kernels.network import (
    BLOCK,
    FIRST_COMPARATOR,
    PATTERN,
    PATTERNS,
    PITCH,
    ROW_SCALE,
    SENTINEL,
    STEP_SIZE,
    SWAPS_PER_LOAD,
    Network,
)
from zkcred._kernels.simd import LANES, VECTOR_BITS, Emitter, Memory, Value, vector_code
from zkcred._kernels.sponge import Indices, Sponge, Words, permute
from zkcred.jit import kernel

Lanes: TypeAlias = NDArray[np.uint32]
Masks: TypeAlias = NDArray[np.uint16]  # a bit for each lane

BATCHES = SWAPS_PER_LOAD  # so the swaps of a group transpose as a square
GROUP = BATCHES * LANES


@kernel
def to_lanes(vectors: Words, indices: Indices, lanes: Lanes) -> None:
    for lane in range(len(indices)):
        for word in range(vectors.shape[1]):
            value = vectors[np.uintp(indices[lane]), word]
            lanes[np.uintp(2 * word), lane] = value
            lanes[np.uintp(2 * word + 1), lane] = value >> np.uint64(32)


@kernel
def from_lanes(lanes: Lanes, indices: Indices, vectors: Words) -> None:
    for lane in range(len(indices)):
        for word in range(vectors.shape[1]):
            low, high = lanes[np.uintp(2 * word), lane], lanes[np.uintp(2 * word + 1), lane]
            vectors[np.uintp(indices[lane]), word] = np.uint64(high) << np.uint64(32) | low


@kernel
def shuffle(sponge: Sponge, network: Network, keys: Lanes, lanes: Lanes, swaps: Masks) -> int:
    """Replace x in `lanes` by sigma(x), with keys squeezed from a sponge that has absorbed seeds.

    Records the swaps, unless `swaps` is empty. Returns a bit for each lane in which two keys are
    equal. Such a seed gives no permutation. Whether that happens depends on the seed alone.
    """
    state, _, rate = sponge
    words = 16 * len(lanes)
    for start in range(0, words, rate):
        permute(state, state.shape[1])
        _fill(keys, start, min(rate, words - start), state, lanes)
    for lane in range(LANES):
        keys[SENTINEL, lane] = 0x7FFFFFFF
    if len(swaps):
        _sort(keys, network, len(network) - 1, swaps)
    else:
        _sort(keys, network, len(network) - 1, None)
    tied = np.empty(1, np.uint16)
    _drain(keys, len(lanes), lanes, tied)
    return int(tied[0])


@kernel
def unshuffle(network: Network, swaps: Masks, vector: Words, planes: Masks) -> None:
    """Set planes[position, batch] to sigma^-1(vector), for a group's swaps[batch, comparator]."""
    for word in range(2 * len(vector)):
        _spread(planes, word, vector)
    _unsort(planes, network, len(network) - 1, swaps, swaps.shape[1])


@vector_code
def planes_to_lanes(
    code: Emitter, planes: Memory, batch: Value, words: Value, lanes: Memory
) -> None:
    """Take one batch out of the planes, in lane form."""
    to_top = code.constant(32, [31 - lane for lane in range(LANES)])
    with code.loop(words) as word:
        value = [code.constant(32, [0] * LANES)]
        with code.loop(32, carried=value) as bit:
            mask = planes.load((word * PITCH + bit) * BATCHES + batch, 1).resize(32)
            value[0] = value[0] >> 1 | (mask.pick([0] * LANES) << to_top) & 1 << 31
        lanes.store(word * LANES, value[0])


@vector_code
def _fill(
    code: Emitter, keys: Memory, start: Value, count: Value, state: Memory, lanes: Memory
) -> None:
    """Cut each word of the sponge into two keys, and put a bit of the vector below each.

    The top bit is flipped, since AVX2 can only compare signed integers.
    """
    with code.loop(count) as i:
        halves = state.load(i * LANES, LANES).view(32, 2 * LANES)
        position = (start + i) * 2
        shift = (position & 31).view(32, 2).pick([0] * LANES)
        bits = lanes.load((position >> 5) * LANES, LANES) >> shift
        for half in range(2):
            key = halves.pick(range(half, 2 * LANES, 2)) & 0xFFFFFFFE | bits >> half & 1
            keys.store((position + (position >> 5) + half) * LANES, key ^ 1 << 31)


@vector_code
def _drain(code: Emitter, keys: Memory, words: Value, lanes: Memory, tied: Memory) -> None:
    """Collect the sorted bits. Two neighbours that differ in that bit at most are a tie."""
    first = keys.load(0, LANES)
    ends = [~first, code.constant(32, [2] * LANES)]  # the previous key, and the least difference
    with code.loop(words, carried=ends) as word:
        value = code.constant(32, [0] * LANES)
        for bit in range(32):
            key = keys.load((word * PITCH + bit) * LANES, LANES)
            gap = key ^ ends[0]
            ends[:] = key, gap.compare("<", ends[1]).select(gap, ends[1])
            value = value | (key & 1) << bit
        lanes.store(word * LANES, value)
    tied.store(0, ends[1].compare("<", 2).view(LANES, 1))


@vector_code
def _sort(code: Emitter, keys: Memory, network: Memory, steps: Value, swaps: Memory | None) -> None:
    width = VECTOR_BITS // 32
    with code.loop(steps) as number, code.loop(LANES, width) as lane:
        step = number * STEP_SIZE
        chosen, first = network.index_at(step + PATTERN), network.index_at(step + FIRST_COMPARATOR)
        for kind, pattern in enumerate(PATTERNS):
            with code.when(chosen, kind):
                places = [
                    network.index_at(step + i) * (LANES // ROW_SCALE) + lane for i in range(BLOCK)
                ]
                rows = [keys.load(place, width) for place in places]
                for comparator, (i, j) in enumerate(pattern):
                    x, y = rows[i], rows[j]
                    swapped = x.signed_above(y)
                    rows[i], rows[j] = swapped.select(y, x), swapped.select(x, y)
                    if swaps is not None:
                        at = (first + comparator) * 2 + (lane >> 3)
                        swaps.as_bytes().store(at, swapped.view(8, width // 8))
                for place, row in zip(places, rows, strict=True):
                    keys.store(place, row)


@vector_code
def _spread(code: Emitter, planes: Memory, word: Value, vector: Memory) -> None:
    """Copy each of 32 bits of the vector across its whole plane."""
    bits = vector.as_bytes().load(word * 4, 4).view(32, 1).pick([0] * (BATCHES // 2))
    for bit in range(32):
        plane = (bits << (31 - bit)).signed_shift(31)
        planes.store((word * PITCH + bit) * BATCHES, plane.view(16, BATCHES))


@vector_code
def _unsort(
    code: Emitter, planes: Memory, network: Memory, steps: Value, swaps: Memory, pitch: Value
) -> None:
    with code.loop(steps) as number:
        step = (steps - number - 1) * STEP_SIZE
        chosen, first = network.index_at(step + PATTERN), network.index_at(step + FIRST_COMPARATOR)
        for kind, pattern in enumerate(PATTERNS):
            with code.when(chosen, kind):
                places = [network.index_at(step + i) * (BATCHES // ROW_SCALE) for i in range(BLOCK)]
                rows = [planes.load(place, BATCHES) for place in places]
                for start in reversed(range(0, len(pattern), SWAPS_PER_LOAD)):
                    at = [pitch * batch + first + start for batch in range(BATCHES)]
                    masks = _transpose([swaps.load(index, SWAPS_PER_LOAD) for index in at])
                    for (i, j), mask in reversed(list(zip(pattern[start:], masks, strict=False))):
                        change = (rows[i] ^ rows[j]) & mask
                        rows[i], rows[j] = rows[i] ^ change, rows[j] ^ change
                for place, row in zip(places, rows, strict=True):
                    planes.store(place, row)


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose a square by perfect shuffles, each of which is one instruction everywhere."""
    size, half = len(rows), len(rows) // 2
    zips = [[k + i // 2 + i % 2 * size for i in range(size)] for k in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[i].pick(order, rows[i + half]) for i in range(half) for order in zips]
    return rows
