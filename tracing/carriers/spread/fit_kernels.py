"""The inner loops that fit scales and variances to rows and columns. They use no key.

They keep to the same rules as `kernels.py`, so that they vectorise.
"""

from typing import Any

import numpy as np

from zkcred.arrays import Array
from zkcred.jit import kernel, summing_kernel

f32 = np.float32
_ZERO, _ONE, _INFINITY = f32(0), f32(1), f32(np.inf)
_TINY = f32(1e-30)
_ROUNDING = f32(1e-6)  # a residual's variance, in units of the mark's, that is mere rounding
_NOISY = f32(16)  # a variance, in the same units, at which the mark hardly shapes the residual
_CLIP = f32(4)  # z^2; uniform noise ends at 3
_FEWEST_FOR_SCORE = 128
_PRIOR_ROWS = f32(8)  # pseudo-counts that steady a column's variance when it has few rows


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
            power = precisions[c] * gains[c] * gains[c]
            mark_power += power if ps[c] != 0 else _ZERO
        mark_power *= a * a
        sound = count > 1 and _TINY < mark_power < _INFINITY and error < _INFINITY
        if sound:
            read += int(count)
            agreeing += float(count * a * a * xx / (a * a * xx + error))
        if sound and changed > 0 and error > _ROUNDING * mark_power:
            weight = (count - _ONE) / max(error, mark_power)
            gain = _ONE
            if error > _NOISY * mark_power and count >= _FEWEST_FOR_SCORE:
                gain = _apply_score(es, precisions, weight, count)
            for c in range(len(ws)):
                amplitude = a * gains[c]
                amplitude = amplitude if ps[c] != 0 else _ZERO
                factor = weight * (precisions[c] * amplitude)
                es[c] *= factor
                ps[c] = gain * factor * amplitude
        else:
            es[:], ps[:] = 0, 0
    return read, agreeing
