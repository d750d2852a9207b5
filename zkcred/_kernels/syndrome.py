"""The product with H = [B | I] over GF(2), for one round in each lane."""

from zkcred._kernels.shuffle import Lanes
from zkcred._kernels.simd import LANES, Emitter, Memory, Value, vector_code
from zkcred._kernels.sponge import Words
from zkcred.jit import kernel

_SUMS = 9  # 32-bit words summed at once: it divides m - l in both sets, and fits 16 registers


@kernel
def syndrome(columns: Words, lanes: Lanes) -> Lanes:
    """Turn the last m - l bits of `lanes` into H x, and return them. `columns` is B transposed.

    Every column is read and masked by its bit of x, so the work never depends on x.
    """
    _add_columns(columns, len(columns) // 32, 2 * columns.shape[1], lanes)
    return lanes[len(columns) // 32 :]


@vector_code
def _add_columns(
    code: Emitter, columns: Memory, words: Value, height: Value, lanes: Memory
) -> None:
    matrix = columns.as_bytes()
    with code.loop(height, _SUMS) as top:
        places = [(words + top + i) * LANES for i in range(_SUMS)]
        sums = [lanes.load(place, LANES) for place in places]
        with code.loop(words, carried=sums) as word:
            carried = [*sums, lanes.load(word * LANES, LANES)]
            with code.loop(32, carried=carried) as bit:
                column = (word * 32 + 31 - bit) * height + top
                mask = carried[-1].signed_shift(31)
                for i in range(_SUMS):
                    entry = matrix.load((column + i) * 4, 4).view(32, 1).pick([0] * LANES)
                    carried[i] = carried[i] ^ entry & mask
                carried[-1] = carried[-1] << 1
            sums[:] = carried[:-1]
        for place, total in zip(places, sums, strict=True):
            lanes.store(place, total)
