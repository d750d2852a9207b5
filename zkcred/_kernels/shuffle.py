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
    PATTERN,
    PATTERN_SIZES,
    PATTERNS,
    PITCH,
    ROW_SCALE,
    SENTINEL,
    STEP_SIZE,
    SWAPS_PER_STORE,
    Network,
)
from zkcred._kernels.simd import LANES, VECTOR_BITS, Emitter, Memory, Value, vector_code
from zkcred._kernels.sponge import Indices, Sponge, Words, permute
from zkcred.jit import kernel

Lanes: TypeAlias = NDArray[np.uint32]
Masks: TypeAlias = NDArray[np.unsignedinteger]  # of type MASK_TYPE, with a bit for each lane

MASK_TYPE = np.dtype(f"uint{LANES}")
GROUP = 128
BATCHES = GROUP // LANES


@kernel
def swap_records(network: Network) -> Masks:
    """Room for a group's swaps[batch, comparator], and for `_unsort` to load past the last."""
    comparators = 0
    for step in range(len(network)):
        comparators += PATTERN_SIZES[network[step, PATTERN]]
    return np.empty((BATCHES, comparators + BATCHES), MASK_TYPE)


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
        _sort(keys, network, len(network), swaps)
    else:
        _sort(keys, network, len(network), None)
    tied = np.empty(1, MASK_TYPE)
    _drain(keys, len(lanes), lanes, tied)
    return int(tied[0])


@kernel
def unshuffle(network: Network, swaps: Masks, vector: Words, planes: Masks) -> None:
    """Set planes[position, batch] to sigma^-1(vector), for a group's swaps[batch, comparator]."""
    for word in range(2 * len(vector)):
        _spread(planes, word, vector)
    _unsort(planes, network, len(network), swaps, swaps.shape[1])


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
    done = code.variable(0)  # comparators
    with code.loop(steps) as number:
        step = number * STEP_SIZE
        chosen, first = network.index_at(step + PATTERN), done.get()
        for kind, pattern in enumerate(PATTERNS):
            with code.when(chosen, kind):
                places = [network.index_at(step + i) * (LANES // ROW_SCALE) for i in range(BLOCK)]
                rows = [keys.load(place, LANES) for place in places]
                for start in range(0, len(pattern), SWAPS_PER_STORE):
                    pairs = pattern[start : start + SWAPS_PER_STORE]
                    swapped = [_order(rows, i, j) for i, j in pairs]
                    if swaps is not None:
                        _record(swaps, first + start, swapped)
                done.set(first + len(pattern))
                for place, row in zip(places, rows, strict=True):
                    keys.store(place, row)


def _order(rows: list[Value], i: int, j: int) -> Value:
    """One comparator. Returns the lanes in which it swapped."""
    x, y = rows[i], rows[j]
    swapped = x.signed_above(y)
    rows[i], rows[j] = swapped.select(y, x), swapped.select(x, y)
    return swapped


def _record(swaps: Memory, index: Value, swapped: list[Value]) -> None:
    """Store the swaps of SWAPS_PER_STORE comparators.

    AVX2 is slow to move a mask out of a vector, so it packs the four into one first. Its
    instructions for that put lanes 0 to 3 of each before lanes 4 to 7, which `_recorded` undoes.
    """
    if VECTOR_BITS == 512:
        for offset, mask in enumerate(swapped):
            swaps.store(index + offset, mask.view(LANES, 1))
        return
    a, b, c, d = swapped
    order = [8 * mask + half + lane for half in (0, 4) for mask in range(4) for lane in range(4)]
    packed = a.pick(range(16), b).pick(order, c.pick(range(16), d))
    swaps.store(index, packed.view(LANES, SWAPS_PER_STORE))


def _recorded(swaps: Memory, index: Value, pitch: Value) -> list[Value]:
    """The swaps of BATCHES comparators from `index` on, each for the whole group."""
    stored = _transpose([swaps.load(pitch * batch + index, BATCHES) for batch in range(BATCHES)])
    if VECTOR_BITS == 512:
        return stored
    masks = []
    for start in range(0, BATCHES, SWAPS_PER_STORE):
        for pair in (start, start + 1):
            # As 16-bit words, since x86 cannot shift bytes.
            low, high = stored[pair].view(16, 8), stored[pair + 2].view(16, 8)
            change = (low >> 4 ^ high) & 0x0F0F
            masks += [low ^ change << 4, high ^ change]
    return [mask.view(LANES, BATCHES) for mask in masks]


@vector_code
def _spread(code: Emitter, planes: Memory, word: Value, vector: Memory) -> None:
    """Copy each of 32 bits of the vector across its whole plane."""
    bits = vector.as_bytes().load(word * 4, 4).view(32, 1).pick([0] * (GROUP // 32))
    for bit in range(32):
        plane = (bits << (31 - bit)).signed_shift(31)
        planes.store((word * PITCH + bit) * BATCHES, plane.view(LANES, BATCHES))


@vector_code
def _unsort(
    code: Emitter, planes: Memory, network: Memory, steps: Value, swaps: Memory, pitch: Value
) -> None:
    left = code.variable(pitch - BATCHES)  # comparators
    with code.loop(steps) as number:
        step = (steps - number - 1) * STEP_SIZE
        chosen = network.index_at(step + PATTERN)
        for kind, pattern in enumerate(PATTERNS):
            with code.when(chosen, kind):
                first = left.get() - len(pattern)
                left.set(first)
                places = [network.index_at(step + i) * (BATCHES // ROW_SCALE) for i in range(BLOCK)]
                rows = [planes.load(place, BATCHES) for place in places]
                for start in reversed(range(0, len(pattern), BATCHES)):
                    masks = _recorded(swaps, first + start, pitch)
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
