"""Find a tensor's grid: the numbers that its values were rounded to, whatever its dtype says.

A recipient who knows the grid rounds its copy back onto it, and that strips a mark which is finer
than the grid. So a copy is made on the base's own grid, or else the tensor is not marked.
"""

import numpy as np

from tracing.carriers.spread.floats import limits, widen
from tracing.carriers.spread.sites import Floats, Grid
from zkcred.arrays import Array

_BLOCK = 32  # the shortest run of weights that quantisers give a scale of its own
_LINES = 64
_FEWEST_BITS = 4

# The chance that two weights of a block are equal: bfloat16 gives 0.1%, 8-bit integers 0.5 to 1%,
# 8-bit floats 1.5%, 6-bit integers 4% and 4-bit integers 14%.
_MAYBE_STEPPED, _STEPPED, _COARSE = 0.002, 0.0035, 0.03


def find_grid(matrix: Array) -> Grid | None:
    """The matrix's grid, or None if it is too coarse, or of a kind that a copy cannot follow."""
    samples = [widen(_sample_rows(matrix.T)), widen(_sample_rows(matrix))]
    ties = [_ties(lines) for lines in samples]
    grid = _float_grid(samples[1], matrix)
    if max(ties) > _COARSE or grid.precision < _FEWEST_BITS:
        return None
    for axis in sorted((0, 1), key=lambda axis: -ties[axis]):
        if ties[axis] <= _MAYBE_STEPPED:
            continue
        for run in (matrix.shape[axis], _BLOCK):
            if matrix.shape[axis] % run == 0 and _is_evenly_spaced(samples[axis].reshape(-1, run)):
                return Grid(grid.precision, grid.finest, axis, run)
    return grid if max(ties) <= _STEPPED or grid.precision < 8 else None


def even_steps(matrix: Array, axis: int, run: int) -> Floats:
    """Each weight's step, where every `run` weights along `axis` are evenly spaced.

    A run's extremes get 0 and stay put, since a quantiser takes its scale from them.
    """
    lines = matrix if axis else matrix.T
    steps = np.empty(lines.shape, np.float32)
    for top in range(0, len(lines), _LINES):
        runs = widen(lines[top : top + _LINES]).reshape(-1, run)
        ordered = np.sort(runs)
        inside = (ordered[:, :1] < runs) & (runs < ordered[:, -1:])
        steps[top : top + _LINES] = (_steps(ordered) * inside).reshape(-1, lines.shape[1])
    return steps if axis else steps.T


def _steps(runs: Floats) -> Floats:
    """Each sorted run's step: its span, divided by how many of its smallest gap fit in that."""
    gaps = np.diff(runs)
    smallest = np.where(gaps > 0, gaps, np.inf).min(1, keepdims=True)
    levels = np.rint(gaps / smallest).sum(1, np.float64, keepdims=True)
    steps: Floats = ((runs[:, -1:] - runs[:, :1]) / np.maximum(levels, 1)).astype(np.float32)
    return steps


def _is_evenly_spaced(runs: Floats) -> bool:
    runs = np.sort(runs)
    gaps = np.diff(runs)
    with np.errstate(all="ignore"):
        multiples = (gaps / _steps(runs))[gaps > 0]
    whole = (np.abs(multiples - np.rint(multiples)) < 0.2) & (multiples < 256)
    # Any values are near multiples of a small enough step, so the gaps must be few steps wide.
    return bool(whole.mean() > 0.95 and np.median(multiples) < 8)


def _sample_rows(matrix: Array) -> Array:
    """Rows spread over the matrix: enough for their statistics, however long they are."""
    count = max(2, min(_LINES, (1 << 17) // matrix.shape[1]))
    return matrix[:: -(-len(matrix) // count)]


def _ties(lines: Floats) -> float:
    """The chance that two non-zero weights of one block are equal, less two standard errors."""
    width = min(_BLOCK, lines.shape[1])
    blocks = lines[:, : lines.shape[1] // width * width].reshape(-1, width)
    blocks = blocks[:: -(-len(blocks) // 128)]
    nonzero = np.count_nonzero(blocks, axis=1)
    equal = (blocks[:, None] == blocks[..., None]) & (blocks[:, None] != 0)
    ties = (np.count_nonzero(equal) - nonzero.sum()) / 2  # each weight equals itself
    return float((ties - 2 * np.sqrt(ties)) / max((nonzero * (nonzero - 1) // 2).sum(), 1))


def _float_grid(sample: Floats, matrix: Array) -> Grid:
    """The fewest significant bits that hold nine in ten of the values."""
    stored = limits(matrix.dtype)
    values, finest = sample[sample != 0], max(stored.minexp - stored.nmant, -126)
    if not values.size:
        return Grid(stored.nmant + 1, finest)
    mantissas = values.view(np.int32) | 1 << 23
    lowest = np.partition(mantissas & -mantissas, len(values) // 10)[len(values) // 10]
    precision = 25 - int(lowest).bit_length()
    if 8 < precision <= 11 and not np.any(np.ldexp(values, 24, dtype=np.float64) % 1):
        finest = -24  # upcast from float16
    return Grid(precision, finest)
