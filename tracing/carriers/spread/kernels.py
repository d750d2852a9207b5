"""The carrier's inner loops. They share one file because Numba's cache watches only that file.

Each innermost loop counts from zero over slices, has no branch but selects, and keeps to 32-bit
lanes, so LLVM vectorises it. Whatever decides a copy's bytes uses plain IEEE float32 operations
in a fixed order; only a `summing_kernel` may reorder its sums.
"""

from typing import Any

import numpy as np

from zkcred.arrays import Array
from zkcred.jit import kernel, summing_kernel

f32, i32 = np.float32, np.int32
_ZERO, _ONE, _INFINITY = f32(0), f32(1), f32(np.inf)
_TINY = f32(1e-30)
_ROUNDING = f32(1e-6)  # a residual's variance, in units of the mark's, that is mere rounding
_NOISY = f32(16)  # a variance, in the same units, at which the mark hardly shapes the residual
_CLIP = f32(4)  # z^2; uniform noise ends at 3
_FEWEST_FOR_SCORE = 128
_PRIOR_ROWS = f32(8)  # pseudo-counts that steady a column's variance when it has few rows


@kernel
def widen_bfloat16(bits: Array, out: Array) -> None:
    for i in range(len(bits)):
        out[i] = i32(i32(bits[i]) << 16).view(f32)


@kernel
def narrow_bfloat16(wide: Array, bits: Array) -> None:
    for i in range(len(bits)):
        bits[i] = f32(wide[i]).view(i32) >> 16


@kernel
def widen_float16(bits: Array, out: Array) -> None:
    for i in range(len(bits)):
        body = i32(bits[i] & 0x7FFF)
        size = i32((body << 13) + (112 << 23)).view(f32)
        size = f32(body) * f32(2.0**-24) if body < 0x400 else size
        size = f32(np.nan) if body >= 0x7C00 else size
        out[i] = -size if bits[i] >= 0x8000 else size


@kernel
def narrow_float16(wide: Array, bits: Array) -> None:
    for i in range(len(bits)):
        size = f32(abs(wide[i]))
        normal = i32(i32(size.view(i32) - (112 << 23)) >> 13)
        body = i32(min(size, _ONE) * f32(2.0**24)) if size < f32(2.0**-14) else normal
        bits[i] = body | (f32(wide[i]).view(i32) >> 16) & 0x8000


@kernel
def _coefficient(word: int) -> Any:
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
def _next_run(index: int, start: int, count: int, shifts: Array, length: int) -> tuple[int, int]:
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
def _moved(weight: Any, move: Any, amplitude: Any, dither: Any, spacing: Any) -> tuple[Any, Any]:
    """The weight after its move, on its grid, and whether it may take that value."""
    relative, finest, limit = spacing
    target = weight + move
    # Round coarsely enough that comparing two releases cannot reveal a coefficient.
    step = _larger(_binade(target) * relative, _binade(amplitude) * f32(2.0**-12))
    step = _larger(step, finest)
    value = _rounded(target, step, _reciprocal(step), dither)
    return value, (weight != 0) & (amplitude > _TINY) & (abs(value) <= limit)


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
    """Mark a flat band of rows into `out`, and add what the rounded values read as to `sums`."""
    _fill_amplitudes(rows, columns, out)
    index = 0
    while index < len(words):
        position, run = _next_run(index, start, len(words), shifts, len(signs))
        ws, vs, outs, ss = weights[index:], words[index:], out[index:], signs[position:]
        correlations, energies = sums[0, position:], sums[1, position:]
        for i in range(run):
            weight, amplitude, g, dither = ws[i], outs[i], _coefficient(vs[i]), _dither(vs[i])
            move = amplitude * g * ss[i]
            if steps is not None:
                move = _in_steps(move, steps[index + i], dither)
            value, usable = _moved(weight, move, amplitude, dither, spacing)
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
    """Write a flat band's two versions: less and plus the seal's pattern, with `words`' dither."""
    _fill_amplitudes(rows, columns, zero)
    for i in range(len(words)):
        weight, amplitude, dither = weights[i], zero[i], _dither(words[i])
        up = amplitude * _coefficient(seal_words[i])
        down = -up
        if steps is not None:
            down, up = _in_steps(down, steps[i], dither), _in_steps(up, steps[i], dither)
        value, usable = _moved(weight, down, amplitude, dither, spacing)
        zero[i] = value if usable else weight
        value, usable = _moved(weight, up, amplitude, dither, spacing)
        one[i] = value if usable else weight


@kernel
def spread_out(values: Array, words: Array, shifts: Array, start: int, out: Array) -> None:
    """The mark, in amplitudes, of a row that has these `values` in place of signs."""
    index = 0
    while index < len(words):
        position, run = _next_run(index, start, len(words), shifts, len(values))
        vs, ws, outs = values[position:], words[index:], out[index:]
        for i in range(run):
            outs[i] = _coefficient(ws[i]) * vs[i]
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
    """Add a flat band to its segments' `sums`. It starts at weight `place` of the stripes.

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
            g = _coefficient(ws[i])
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
        position, run = _next_run(index, start, len(words), shifts, sums.shape[1])
        here, there = slice(index, index + run), slice(position, position + run)
        e, p, w = evidence[here], precision[here], words[here]
        correlations, energies = sums[0, there], sums[1, there]
        for i in range(run):
            g = _coefficient(w[i])
            correlations[i] += g * e[i]
            energies[i] += g * g * p[i]
        index += run


@summing_kernel
def measure(
    weights: Array, inverse_columns: Array, rows: Array, sums: Array, counts: Array
) -> None:
    """One step of balancing: set each row's RMS, and add up the columns' squares under it.

    Zeros do not count. A row with a NaN or an infinity gets an RMS that is not finite.
    """
    for r in range(len(rows)):
        row = weights[r]
        total, count = 0.0, _ZERO
        for c in range(len(row)):
            total += np.float64(row[c] * inverse_columns[c]) ** 2
            count += _ONE if row[c] != 0 else _ZERO
        rows[r] = np.sqrt(total / max(count, _ONE))
        if rows[r] > _TINY:
            scale = 1 / np.float64(rows[r])
            for c in range(len(row)):
                sums[c] += (row[c] * scale) ** 2
                counts[c] += _ONE if row[c] != 0 else _ZERO


@kernel
def _usable(base: Any, suspect: Any) -> Any:
    """A zero carries no mark or was pruned, and NaN or an infinity says nothing."""
    return (base != 0) & (suspect != 0) & (abs(suspect) < _INFINITY)


@summing_kernel
def _normalise(
    base: Array, suspect: Array, rows: Array, inverse_columns: Array, levels: Array
) -> Any:
    """Scale the base to amplitudes and the suspect to unit size; 0 where either is unusable.

    `levels` become the factors on the suspect's columns. Sizes are mean magnitudes, since the
    squares of a rescaled channel could overflow.
    """
    height, width = base.shape
    x, y = np.empty((height, width), f32), np.empty((height, width), f32)
    for r in range(height):
        inverse_row = _ONE / rows[r] if rows[r] > 0 else _ZERO
        for c in range(width):
            scaled = base[r, c] * inverse_row * inverse_columns[c]
            usable = _usable(scaled, suspect[r, c])
            x[r, c] = scaled if usable else _ZERO
            y[r, c] = suspect[r, c] if usable else _ZERO
    totals = np.empty((2, width), f32)
    sums, counts = totals[0], totals[1]
    for last in (False, False, True):
        totals.fill(0)
        for r in range(height):
            total, count = _ZERO, _ZERO
            for c in range(width):
                total += abs(y[r, c]) * levels[c]
                count += _ONE if y[r, c] != 0 else _ZERO
            scale = count / total if total > _TINY else _ZERO
            if last:
                for c in range(width):
                    y[r, c] = y[r, c] * levels[c] * scale if scale > 0 else _ZERO
            else:
                for c in range(width):
                    sums[c] += abs(y[r, c]) * scale
                    counts[c] += _ONE if y[r, c] != 0 else _ZERO
        if not last:
            for c in range(width):
                levels[c] = counts[c] / sums[c] if sums[c] > _TINY else _ZERO
    return x, y


@summing_kernel
def fit_columns(base: Array, suspect: Array, rows: Array, inverse_columns: Array) -> Array:
    """Fit suspect * level[c] = a[r] * gain[c] * base, by alternating weighted least squares.

    Returns the columns' levels, gains and precisions. The base is in units of its amplitudes.
    Gains may be negative. A variance is never taken as less than the mark's own.
    """
    height, width = base.shape
    columns, sums = np.empty((3, width), f32), np.empty((5, width), f32)
    levels, gains, precisions = columns[0], columns[1], columns[2]
    for c in range(width):
        levels[c], gains[c], precisions[c] = inverse_columns[c], _ONE, _ONE
    x, y = _normalise(base, suspect, rows, inverse_columns, levels)
    for _ in range(16):
        sums.fill(0)
        cross, power, errors, floors, counts = sums[0], sums[1], sums[2], sums[3], sums[4]
        for r in range(height):
            xs, ys = x[r], y[r]
            xy, xx, yy, mark_power = _ZERO, _ZERO, _ZERO, _ZERO
            for c in range(width):
                fitted = gains[c] * xs[c]
                xy += precisions[c] * fitted * ys[c]
                xx += precisions[c] * fitted * fitted
                yy += precisions[c] * ys[c] * ys[c]
                mark_power += precisions[c] * gains[c] * gains[c] if xs[c] != 0 else _ZERO
            a = xy / max(xx, _TINY)
            weight = _ONE / max(yy - a * xy, a * a * mark_power, _TINY) if yy > 0 else _ZERO
            for c in range(width):
                fitted = a * xs[c]
                cross[c] += weight * fitted * ys[c]
                power[c] += weight * fitted * fitted
            for c in range(width):
                errors[c] += weight * (ys[c] - a * gains[c] * xs[c]) ** 2
                floors[c] += weight * a * a if xs[c] != 0 else _ZERO
                counts[c] += _ONE if xs[c] != 0 else _ZERO
        gained, left, logarithms, seen = _ZERO, _ZERO, _ZERO, _ZERO
        for c in range(width):
            gain = cross[c] / max(power[c], _TINY)
            saved = (gain - gains[c]) ** 2 * power[c]
            gained += precisions[c] * saved
            left += precisions[c] * max(errors[c] - saved, _ROUNDING / 8 * floors[c] * gain * gain)
            gains[c] = gain
            errors[c] = max(errors[c] - saved, floors[c] * gain * gain)
            if errors[c] > _TINY:
                logarithms += np.log(errors[c] / max(counts[c], _ONE))
                seen += _ONE
        typical = np.exp(logarithms / max(seen, _ONE))  # outliers move a geometric mean little
        for c in range(width):
            precision = (counts[c] + _PRIOR_ROWS) / (errors[c] / typical + _PRIOR_ROWS)
            precisions[c] = precision if gains[c] != 0 else _ZERO
        if gained <= f32(0.05) * left:
            break
    return columns


@kernel
def _nonlinear_term(square: Any) -> Any:
    """clip(z)^7 / z, from z^2."""
    return square * square * square if square < _CLIP else f32(_CLIP**3.5) / np.sqrt(square)


@summing_kernel
def _apply_score(residuals: Array, precisions: Array, weight: Any, count: Any) -> Any:
    """Replace residuals by their noise's score function, and return its Fisher information.

    Rounding errors are uniform, so only the largest reveal a shift by a faint mark. The score is
    fitted as p z + q clip(z)^7 by score matching (Hyvarinen, 2005). Gaussian noise gives q = 0.
    """
    cross, power, slope = _ZERO, _ZERO, _ZERO
    for c in range(len(residuals)):
        square = weight * precisions[c] * residuals[c] * residuals[c]
        term = _nonlinear_term(square)
        cross += square * term
        power += square * term * term
        slope += f32(7) * term if square < _CLIP else _ZERO
    cross, power, slope = cross / count, power / count, slope / count
    q = (slope - cross) / max(power - cross * cross, f32(1))
    p = _ONE - q * cross
    for c in range(len(residuals)):
        square = weight * precisions[c] * residuals[c] * residuals[c]
        residuals[c] *= p + q * _nonlinear_term(square)
    return p + q * slope


@summing_kernel
def weigh(
    base: Array,
    suspect: Array,
    rows: Array,
    inverse_columns: Array,
    columns: Array,
    evidence: Array,
    precision: Array,
) -> tuple[int, float]:
    """Fit each row's scale and variance, and write each weight's evidence and precision.

    Returns how many weights were read, and their sum weighted by how well their row fitted.
    """
    levels, gains, precisions = columns[0], columns[1], columns[2]
    read, agreeing = 0, 0.0
    for r in range(len(rows)):
        ws, ss, es, ps = base[r], suspect[r], evidence[r], precision[r]
        inverse_row = _ONE / rows[r] if rows[r] > 0 else _ZERO
        xy, xx, size, count, changed = _ZERO, _ZERO, _ZERO, _ZERO, _ZERO
        for c in range(len(ws)):
            x, y = ws[c] * inverse_row * inverse_columns[c] * gains[c], ss[c] * levels[c]
            usable = _usable(x, y)
            x, y = (x, y) if usable else (_ZERO, _ZERO)
            ps[c], es[c] = x, y
            xy += precisions[c] * x * y
            xx += precisions[c] * x * x
            size += abs(y)
            count += _ONE if usable else _ZERO
            changed += _ONE if usable & (ws[c] != ss[c]) else _ZERO
        scale = count / size
        a = xy / xx * scale
        error, mark_power = _ZERO, _ZERO
        for c in range(len(ws)):
            es[c] = es[c] * scale - a * ps[c]
            error += precisions[c] * es[c] * es[c]
            mark_power += precisions[c] * gains[c] * gains[c] if ps[c] != 0 else _ZERO
        mark_power *= a * a
        sound = count > 1 and _TINY < mark_power < _INFINITY and error < _INFINITY
        if sound:
            read += int(count)
            agreeing += float(count * a * a * xx / (a * a * xx + error))
        if sound and changed > 0 and error > _ROUNDING * mark_power:
            weight = (count - 1) / max(error, mark_power)
            gain = _ONE
            if error > _NOISY * mark_power and count >= _FEWEST_FOR_SCORE:
                gain = _apply_score(es, precisions, weight, count)
            for c in range(len(ws)):
                amplitude = a * gains[c] if ps[c] != 0 else _ZERO
                es[c] *= weight * precisions[c] * amplitude
                ps[c] = gain * weight * precisions[c] * amplitude * amplitude
        else:
            es[:], ps[:] = 0, 0
    return read, agreeing
