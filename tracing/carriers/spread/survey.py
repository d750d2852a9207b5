"""Choose from the base alone which tensors carry the mark, and how strongly."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from tracing.carriers.spread import fit_kernels
from tracing.carriers.spread.chunks import chunks
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.grids import find_grid
from tracing.carriers.spread.roles import Names, find_outer, is_fused
from tracing.carriers.spread.sites import Floats, Grid, Site, inverse, matrix_shape
from tracing.models import describe, is_float
from tracing.planner import plan_scheme
from tracing.progress import track
from zkcred.arrays import Array, LazyModel, Model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.model_digest import tensor_digest

# A strength is the mark's deviation over the RMS of the weights around it.
_ENERGY = 1536  # the sum of squared strengths; it sets how much noise the mark survives
_ENERGY_PER_POSITION = 0.125  # takes over for very long codes
_WEAKEST = 0.004  # for large models: under int8's rounding error, and near bfloat16's step
_STRONGEST = 0.1
_STRONGEST_OUTER = 0.06
_STRONGEST_FACTOR = 0.08

_WEIGHTS_PER_POSITION = 4
_FEWEST_CHANNELS = 4
_LEAST_MASKED = 0.1
_TINY = 1e-15  # a channel on a smaller scale is dead


@dataclass(frozen=True)
class _Matrix:
    shape: tuple[int, ...]
    nonzero: int  # how many weights are not zero
    grid: Grid | None
    rows: Floats = field(repr=False)
    columns: Floats = field(repr=False)


def survey(
    base: Model,
    length: int,
    exclude: Iterable[str] = (),
    frozen: Set[str] = frozenset(),
    learnt: Set[str] = frozenset(),
) -> list[Site]:
    """The sites for a code of `length` positions, or a refusal with the settings that would fit.

    The `frozen` tensors equal a public model's, so a leaker could swap them back. The `learnt`
    ones are never taken for a table, however smooth they look.
    """
    excluded = excluded_names(base, exclude)
    matrices = _matrices(base, _FEWEST_CHANNELS, learnt)
    outer = find_outer({names: matrix.shape for names, matrix in matrices.items()})
    allowed = {names: m for names, m in matrices.items() if excluded.isdisjoint(names)}
    tuned = {names: matrix for names, matrix in allowed.items() if frozen.isdisjoint(names)}
    if allowed and not tuned:
        raise UnsupportedModel(
            "every matrix of this model equals the parent's, so a leaker could replace all that "
            "is marked; check that the parent is the model from before the fine-tuning"
        )
    _require_unquantised(tuned, outer, _integers(base, excluded))
    usable = {names: matrix for names, matrix in tuned.items() if matrix.grid}
    _require_room(_weights(usable), length, bool(excluded))
    return _sites(usable, _strengths(usable, outer, length))


def survey_factors(
    base: Model,
    length: int,
    exclude: Iterable[str],
    factors: Set[str],
    merged: float | None,
    learnt: Set[str] = frozenset(),
) -> list[Site]:
    """The sites of an adapter: its `factors`, all at one strength.

    `merged` is the energy that a strength of 1 has once it is merged into the parent. An adapter
    is small beside its parent, so its mark is made stronger, to outlast the parent's rounding.
    """
    wanted = factors - excluded_names(base, exclude)
    matrices = _matrices(
        LazyModel(sorted(wanted), base.__getitem__), fewest_channels=1, learnt=learnt
    )
    _require_unquantised(matrices, set(), {})
    usable = {names: matrix for names, matrix in matrices.items() if matrix.grid}
    _require_room(_weights(usable), length, wanted != factors)
    unmerged = _energy(length) / _weights(usable)
    square = max(unmerged, _energy(length) / merged) if merged else unmerged
    return _sites(usable, dict.fromkeys(usable, min(math.sqrt(square), _STRONGEST_FACTOR)))


def _weights(matrices: Mapping[Names, _Matrix]) -> int:
    return sum(matrix.nonzero for matrix in matrices.values())


def _energy(length: int) -> float:
    return max(_ENERGY, _ENERGY_PER_POSITION * length)


def _sites(matrices: Mapping[Names, _Matrix], strengths: Mapping[Names, float]) -> list[Site]:
    sites, start = [], 0
    for names, strength in sorted(strengths.items()):
        matrix = matrices[names]
        assert matrix.grid
        sites.append(Site(names, start, matrix.grid, matrix.rows * strength, matrix.columns))
        start += sites[-1].size
    return sites


def excluded_names(base: Model, patterns: Iterable[str]) -> set[str]:
    excluded = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if pattern in base:
            excluded.add(pattern)
            continue
        matches = {name for name in base if fnmatchcase(name, pattern)}
        if not matches:
            raise MalformedInput(
                f"no tensor's name matches the excluded pattern {pattern!r}; "
                "a pattern covers a whole name, as in 'backbone.*'"
            )
        excluded |= matches
    return excluded


def find_tables(base: Model) -> list[str]:
    """The matrices that are so smooth that a survey leaves them unmarked."""
    tables = []
    for name in sorted(base):
        tensor = base[name]
        if is_float(tensor.dtype) and tensor.ndim > 1 and tensor.size:
            matrix = tensor.reshape(matrix_shape(tensor.shape))
            if np.isfinite(widen(matrix)).all() and _is_smooth(matrix):
                tables.append(name)
    return tables


def _matrices(base: Model, fewest_channels: int, learnt: Set[str]) -> dict[Names, _Matrix]:
    """Every distinct matrix of learnt weights, under all the names that it has."""
    names: dict[bytes, list[str]] = {}
    found: dict[bytes, _Matrix | None] = {}
    for name in track(base, "Surveying"):
        tensor = base[name]
        if not is_float(tensor.dtype):
            continue
        if tensor.ndim < 2 or min(matrix_shape(tensor.shape)) < fewest_channels:
            _require_no_nan(name, widen(tensor))
            continue
        digest = tensor_digest(tensor)
        names.setdefault(digest, []).append(name)
        if digest not in found:
            found[digest] = _examine(name, tensor, name in learnt)
    return {tuple(sorted(names[digest])): matrix for digest, matrix in found.items() if matrix}


def _examine(name: str, tensor: Array, learnt: bool) -> _Matrix | None:
    matrix = tensor.reshape(matrix_shape(tensor.shape))
    sample = widen(matrix[:: -(-len(matrix) // 64)])
    if _is_constant(sample) and _is_constant(widen(matrix)):
        _require_no_nan(name, widen(matrix))
        return None
    rows, columns, nonzero = _balance(matrix)
    if not np.isfinite(rows).all():
        if not _is_mask(matrix):
            raise _not_finite(name)
        _require_no_nan(name, widen(matrix))
        return None
    if not nonzero or (not learnt and _is_smooth(matrix)):
        return None
    return _Matrix(tensor.shape, nonzero, find_grid(matrix), rows, columns)


def _is_constant(values: Array) -> bool:
    """Whether it holds one value besides zero, as an attention mask does."""
    others = values[values != 0]
    return bool((others == others[:1]).all())


def _is_smooth(matrix: Array) -> bool:
    """Whether neighbouring rows are alike, as in a table of sines that anyone can compute again."""
    top = widen(matrix[:64, :1024]).astype(np.float64)
    return len(top) >= 32 and bool(np.mean(np.diff(top, axis=0) ** 2) < 0.3 * top.var(0).mean())


def _is_mask(matrix: Array) -> bool:
    """Whether much of it is infinite, as in a mask or a causal bias that is added to attention."""
    return bool(np.isinf(widen(matrix)).mean() >= _LEAST_MASKED)


def _require_no_nan(name: str, values: Floats) -> None:
    """An infinity is ordinary in what is not marked, such as the range of an unused observer."""
    if np.isnan(values).any():
        raise _not_finite(name)


def _not_finite(name: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"tensor {name!r} holds NaN or infinite values; release a checkpoint that has none"
    )


def _balance(matrix: Array) -> tuple[Floats, Floats, int]:
    """Scales, with rows[r] * columns[c] the RMS around weight (r, c); and how many are not 0.

    Using both axes spares knowing which holds the outputs: GPT-2 stores its matrices transposed.
    """
    rows, columns = np.empty(len(matrix), np.float32), np.ones(matrix.shape[1], np.float32)
    for _ in range(2):
        sums, counts = np.zeros(len(columns)), np.zeros(len(columns))
        inverse_columns = inverse(columns)
        for chunk in chunks((len(rows), len(columns))):
            fit_kernels.measure(widen(matrix[chunk]), inverse_columns, rows[chunk], sums, counts)
        if not np.isfinite(rows).all():
            break
        columns = np.sqrt(sums / np.maximum(counts, 1)).astype(np.float32)
        columns[columns < _TINY] = 0
    rows[rows < _TINY] = 0
    return _capped(rows), _capped(columns), int(counts.sum())


def _capped(scales: Floats) -> Floats:
    """Cap the scales at their RMS, since a model's accuracy depends most on its large channels."""
    return np.minimum(scales, np.float32(np.sqrt(np.square(scales, dtype=np.float64).mean())))


def _integers(base: Model, excluded: set[str]) -> dict[str, int]:
    """The sizes of matrices that are stored quantised. 64-bit integers are indices."""
    return {
        name: spec.size
        for name, spec in describe(base).items()
        if spec.dtype.kind in "iu" and spec.dtype.itemsize < 8 and len(spec.shape) > 1
        if name not in excluded and not _is_constant(base[name])
    }


def _require_unquantised(
    matrices: Mapping[Names, _Matrix], outer: set[Names], integers: dict[str, int]
) -> None:
    inner = {names: m for names, m in matrices.items() if names not in outer} or matrices
    coarse = integers | {names[0]: m.nonzero for names, m in inner.items() if not m.grid}
    if sum(coarse.values()) > sum(m.nonzero for m in inner.values() if m.grid):
        raise UnsupportedModel(
            f"most weights, such as {max(coarse, key=coarse.__getitem__)!r}, are quantised so "
            "coarsely that rounding them again would erase the mark; "
            "release the unquantised model, and quantise each copy"
        )


def _require_room(weights: int, length: int, excluding: bool) -> None:
    longest = weights // _WEIGHTS_PER_POSITION
    if length <= longest:
        return
    if not weights and not excluding:
        raise UnsupportedModel(
            "this model has no floating-point matrices to mark; "
            "release the unquantised weights of a whole model"
        )
    settings = _fitting_settings(longest)
    remedy = f"release it with {settings}" if settings else "no settings fit so small a model"
    if excluding:
        remedy += ", or exclude less"
    raise UnsupportedModel(
        f"this model has {weights:,} weights to mark, and a code of {length:,} positions needs "
        f"{_WEIGHTS_PER_POSITION * length:,}; {remedy}"
    )


def _fitting_settings(longest: int) -> str | None:
    """The most colluders that fit, then the most recipients; under 1,000 only as a last resort."""
    for capacities in ((10**6, 10**5, 10**4, 1000), (100,), (10,)):
        fitting = None
        for colluders in range(3, 33):
            fits = [n for n in capacities if plan_scheme(n, colluders).length <= longest]
            if not fits:
                break
            fitting = f"--colluders {colluders} --capacity {fits[0]}"
        if fitting:
            return fitting
    return None


def _strengths(
    matrices: Mapping[Names, _Matrix], outer: set[Names], length: int
) -> dict[Names, float]:
    """Share the energy so that a strength grows with the square root of its tensor's size.

    Outer matrices are added, largest first, only while the inner ones are too small alone.
    """
    sizes = {names: matrix.nonzero for names, matrix in matrices.items()}
    chosen = [names for names in sizes if names not in outer]
    weights = sum(sizes[names] for names in chosen)
    for names in sorted(outer & sizes.keys(), key=lambda names: (-sizes[names], names)):
        weak = weights * _STRONGEST**2 < _energy(length) / 4 and sizes[names] > weights
        if weak or weights < _WEIGHTS_PER_POSITION * length:
            chosen.append(names)
            weights += sizes[names]
    energy = max(_energy(length), weights * _WEAKEST**2)
    fused = {names for names in chosen if is_fused(matrices[names].shape)}
    parts = {names: sizes[names] / (3 if names in fused else 1) for names in chosen}
    level = energy / sum(sizes[names] * part for names, part in parts.items())
    return {
        names: min(math.sqrt(level * part), _STRONGEST_OUTER if names in outer else _STRONGEST)
        for names, part in parts.items()
    }
