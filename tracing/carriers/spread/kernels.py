"""The inner loops that follow the keyed pattern: marking, sealing and correlating.

Each innermost loop counts from zero over slices, has no branch but selects, and keeps to 32-bit
lanes, so LLVM vectorises it. Whatever decides a copy's bytes uses plain IEEE float32 operations
in a fixed order; only a `summing_kernel` may reorder its sums.
"""

from typing import Any

import numpy as np

from zkcred.arrays import Array
from zkcred.jit import kernel, summing_kernel

f32, i32 = np.float32, np.int32
_ZERO, _ONE = f32(0), f32(1)
_TINY = f32(1e-30)
_PIECE = 512  # weights whose steps of marking stay in the L1 cache


@kernel
def coefficient(word: int) -> Any:
    """A rational fit to the normal quantile function: variance 1.00, kurtosis 2.98."""
    t = (f32(word) - f32(32767.5)) * f32(2.0**-15)
    square = t * t
    return t * (f32(1.1465) + f32(0.5083) * square + f32(0.0568) / (f32(1.0353) - square))


@kernel
def _dither(word: int) -> Any:
    """The word's low byte, on which the coefficient hardly depends, as a fraction."""
    return (f32(i32(word) & i32(255)) + f32(0.5)) * f32(2.0**-8)


@kernel
def _binade(value: Any) -> Any:
    """The largest power of two that does not exceed the value's magnitude."""
    return i32(f32(value).view(i32) & 0x7F800000).view(f32)


@kernel
def _reciprocal(power: Any) -> Any:
    """1 / a power of two, without a division."""
    return i32(0x7F000000 - f32(power).view(i32)).view(f32)


@kernel
def _larger(first: Any, second: Any) -> Any:
    """One instruction, where `max` takes three to pass NaN on."""
    return first if first > second else second


@kernel
def next_run(index: int, start: int, count: int, shifts: Array, length: int) -> tuple[int, int]:
    """The position of weight `start + index`, and how many from it have consecutive positions."""
    cycle, place = divmod(start + index, length)
    shift: Any = np.int64(shifts[cycle - start // length] % np.uint64(length))
    position = (place + shift) % length
    return position, min(count - index, length - place, length - position)


@kernel
def _rounded(value: Any, step: Any, inverse_step: Any, dither: Any) -> Any:
    """Round down or up to a multiple of `step`, so that the mean over dithers is `value`."""
    scaled = value * inverse_step
    lower = np.floor(scaled)
    return (lower + _ONE if scaled - lower > dither else lower) * step


@kernel
def _in_steps(move: Any, gap: Any, dither: Any) -> Any:
    """A move as a whole number of a dequantised base's steps."""
    return _rounded(move, gap, _ONE / gap, dither) if gap > 0 else _ZERO


@kernel
def _on_grid(target: Any, amplitude: Any, dither: Any, spacing: Any) -> Any:
    relative, finest, _ = spacing
    # Round coarsely enough that comparing two releases cannot reveal a coefficient.
    step = _larger(_binade(target) * relative, _binade(amplitude) * f32(2.0**-12))
    step = _larger(step, finest)
    return _rounded(target, step, _reciprocal(step), dither)


@kernel
def _may_move(weight: Any, value: Any, amplitude: Any, spacing: Any) -> Any:
    _, _, limit = spacing
    return (weight != 0) & (amplitude > _TINY) & (abs(value) <= limit)


@kernel
def _fill_amplitudes(rows: Array, columns: Array, out: Array) -> None:
    for r in range(len(rows)):
        amplitudes = out[r * len(columns) :]
        for c in range(len(columns)):
            amplitudes[c] = rows[r] * columns[c]


@kernel
def mark(
    weights: Array,
    rows: Array,
    columns: Array,
    steps: Array | None,
    spacing: Any,
    words: Array,
    shifts: Array,
    start: int,
    signs: Array,
    out: Array,
    sums: Array,
) -> None:
    """Mark a flat chunk of rows into `out`, and add what the rounded values read as to `sums`."""
    _fill_amplitudes(rows, columns, out)
    gs, values = np.empty(_PIECE, f32), np.empty(_PIECE, f32)
    index = 0
    while index < len(words):
        position, run = next_run(index, start, len(words), shifts, len(signs))
        run = min(run, _PIECE)
        ws, vs, outs, ss = weights[index:], words[index:], out[index:], signs[position:]
        correlations, energies = sums[0, position:], sums[1, position:]
        # In one loop, the processor would wait on each weight's long chain of operations.
        for i in range(run):
            gs[i] = coefficient(vs[i])
        for i in range(run):
            amplitude, dither = outs[i], _dither(vs[i])
            move = amplitude * gs[i] * ss[i]
            if steps is not None:
                move = _in_steps(move, steps[index + i], dither)
            values[i] = _on_grid(ws[i] + move, amplitude, dither, spacing)
        for i in range(run):
            weight, amplitude, g, value = ws[i], outs[i], gs[i], values[i]
            usable = _may_move(weight, value, amplitude, spacing)
            outs[i] = value if usable else weight
            correlations[i] += g * (value - weight) / amplitude if usable else _ZERO
            energies[i] += g * g if usable else _ZERO
        index += run


@kernel
def seal(
    weights: Array,
    rows: Array,
    columns: Array,
    steps: Array | None,
    spacing: Any,
    words: Array,
    seal_words: Array,
    zero: Array,
    one: Array,
) -> None:
    """Write a flat chunk's two versions: less and plus the seal's pattern, with `words`' dither."""
    _fill_amplitudes(rows, columns, zero)
    for i in range(len(words)):
        weight, amplitude, dither = weights[i], zero[i], _dither(words[i])
        up = amplitude * coefficient(seal_words[i])
        down = -up
        if steps is not None:
            down, up = _in_steps(down, steps[i], dither), _in_steps(up, steps[i], dither)
        value = _on_grid(weight + down, amplitude, dither, spacing)
        zero[i] = value if _may_move(weight, value, amplitude, spacing) else weight
        value = _on_grid(weight + up, amplitude, dither, spacing)
        one[i] = value if _may_move(weight, value, amplitude, spacing) else weight


@kernel
def choose(zero: Array, one: Array, masks: Array, shifts: Array, start: int, out: Array) -> None:
    """Take each weight's bits from `one` if the mask of its position is set, else from `zero`."""
    index = 0
    while index < len(out):
        position, run = next_run(index, start, len(out), shifts, len(masks))
        zeros, ones, ms, outs = zero[index:], one[index:], masks[position:], out[index:]
        for i in range(run):
            outs[i] = zeros[i] & ~ms[i] | ones[i] & ms[i]
        index += run


@kernel
def spread_out(values: Array, words: Array, shifts: Array, start: int, out: Array) -> None:
    """The mark, in amplitudes, of a row that has these `values` in place of signs."""
    index = 0
    while index < len(words):
        position, run = next_run(index, start, len(words), shifts, len(values))
        vs, ws, outs = values[position:], words[index:], out[index:]
        for i in range(run):
            outs[i] = coefficient(ws[i]) * vs[i]
        index += run


@summing_kernel
def correlate_stripes(
    evidence: Array,
    precision: Array,
    own: Array,
    seal_words: Array,
    place: int,
    stripe: int,
    sums: Array,
) -> None:
    """Add a flat chunk to its segments' `sums`. It starts at weight `place` of the stripes.

    The sums are a correlation and an energy for each of: the seal's pattern, the mark `own`, and
    the residuals themselves.
    """
    index = 0
    while index < len(evidence):
        number, offset = divmod(place + index, stripe)
        run = min(stripe - offset, len(evidence) - index)
        es, ps, ms, ws = evidence[index:], precision[index:], own[index:], seal_words[index:]
        seal_sum, seal_energy, own_sum, own_energy = _ZERO, _ZERO, _ZERO, _ZERO
        squares, expected = _ZERO, _ZERO
        for i in range(run):
            g = coefficient(ws[i])
            seal_sum += g * es[i]
            seal_energy += g * g * ps[i]
            own_sum += ms[i] * es[i]
            own_energy += ms[i] * ms[i] * ps[i]
            squares += es[i] * es[i]
            expected += ps[i]
        totals = (seal_sum, seal_energy, own_sum, own_energy, squares, expected)
        for kind in range(len(totals)):
            sums[kind, number % sums.shape[1]] += totals[kind]
        index += run


@kernel
def correlate(
    evidence: Array, precision: Array, words: Array, shifts: Array, start: int, sums: Array
) -> None:
    index = 0
    while index < len(words):
        position, run = next_run(index, start, len(words), shifts, sums.shape[1])
        here, there = slice(index, index + run), slice(position, position + run)
        e, p, w = evidence[here], precision[here], words[here]
        correlations, energies = sums[0, there], sums[1, there]
        for i in range(run):
            g = coefficient(w[i])
            correlations[i] += g * e[i]
            energies[i] += g * g * p[i]
        index += run
