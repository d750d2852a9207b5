"""The scale carrier: each position is a keyed direction among all BatchNorm scales.

It comes from the ZK-Trace paper (spec/trained-carriers.md).
"""

from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np

from tracing.carriers.arithmetic import agreement, keyed_directions, replaced
from tracing.carriers.interface import Carrier, Context, Coverage, Embedding, Fitted, Readout, Row
from tracing.models import describe
from zkcred.arrays import Array, Model
from zkcred.errors import UnsupportedModel

STRENGTH = 0.04
PAPER_STRENGTH = 0.33  # projections of +-1 on 512 directions among 4,800 scales, as in ResNet-18

_LEAST_COSINE = 0.5  # between the suspect's scales and the base's, for them to be read
_OUTLIER = 5.0  # times the mark's RMS: a scale that moved further was reset or pruned


class ScaleSettings(msgspec.Struct, frozen=True):
    names: tuple[str, ...]
    strength: float  # the RMS change of a scale, over the RMS scale of its layer
    hinge: bool  # whether copies are trained with the paper's hinge loss, not set by a formula
    version: int


def fit(
    base: Model, length: int, names: Sequence[str], *, hinge: bool = False, strength: float = 1
) -> Fitted:
    """Mark the scales `names`, `strength` times as much as usual, or with `hinge` as the paper."""
    names = [name for name in names if base[name].any()]
    if (count := sum(base[name].size for name in names)) < length:
        raise UnsupportedModel(f"{length} positions need as many BatchNorm scales, not {count}")
    change = PAPER_STRENGTH if hinge else STRENGTH * strength
    settings = ScaleSettings(tuple(names), change, hinge, ScaleCarrier.version)
    return Fitted(msgspec.to_builtins(settings))


class ScaleCarrier(Carrier):
    """Position j reads directions[j] @ ((scales - base's scales) / units): +-1 in a copy."""

    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = self.stored_settings(ScaleSettings)
        self.trains = self.settings.hinge
        layers = [context.base[name].astype(np.float64) for name in self.settings.names]
        self.base_scales: Array = np.concatenate(layers)
        self._sizes = [layer.size for layer in layers]
        # The unit of each scale is such that a mark moves its layer by `strength`, as an RMS.
        level = self.settings.strength * np.sqrt(self.base_scales.size / context.length)
        self.units: Array = np.repeat([level * np.sqrt(np.mean(x**2)) for x in layers], self._sizes)

    @cached_property
    def directions(self) -> Array:
        return keyed_directions(self.context.key, self.context.length, self.base_scales.size)

    def embed(self, model: Model, row: Row) -> Embedding:
        """Add the least change that makes each projection +1 or -1, as its bit says."""
        if self.trains:
            return super().embed(model, row)  # which refuses: only an adapter can train
        scales = self._scales_of(model)
        shortfall = 2.0 * row - 1 - self._project(scales)
        scales += self.units * (shortfall @ self.directions)
        parts = np.split(scales, np.cumsum(self._sizes)[:-1])
        layers = zip(self.settings.names, parts, strict=True)
        marked = {name: layer.astype(model[name].dtype) for name, layer in layers}
        return Embedding(replaced(model, marked), lambda copy: self._project(self._scales_of(copy)))

    def read(self, suspect: Model) -> Readout | None:
        from tracing.alignment import align

        aligned = align(self.context.base, suspect, self.settings.names)
        if aligned is None:
            return None
        scales = self._scales_of(aligned)
        moved = np.abs(scales - self.base_scales) / self.units
        marks_rms = np.sqrt(self.context.length / self.base_scales.size)
        # A missing scale is NaN, and so is not kept either.
        kept = (scales != 0) & (moved <= _OUTLIER * max(marks_rms, _robust_deviation(moved)))
        cosine = agreement(scales[kept], self.base_scales[kept])
        if cosine < _LEAST_COSINE:
            return None
        values = self._project(np.where(kept, scales, self.base_scales))
        if not values.any():  # the base's own scales say nothing of any bit
            values = np.full_like(values, np.nan)
        coverage = Coverage("scales", int(kept.sum()), kept.size, cosine, aligned.notes)
        related = aligned.related or not self._is_other(suspect)
        return Readout(values, coverage, related=related, sources=aligned.sources)

    def _is_other(self, suspect: Model) -> bool:
        """Whether its matrices are another model's. Scales are alike in most models."""
        from tracing.alignment import align

        base = self.context.base
        matrices = [name for name, spec in describe(base).items() if len(spec.shape) > 1]
        aligned = align(base, suspect, matrices)
        return aligned is not None and not aligned.related

    def _scales_of(self, model: Model) -> Array:
        layers = zip(self.settings.names, self._sizes, strict=True)
        found = [model[name] if name in model else np.full(size, np.nan) for name, size in layers]
        return np.concatenate([layer.astype(np.float64) for layer in found])

    def _project(self, scales: Array) -> Array:
        values: Array = self.directions @ ((scales - self.base_scales) / self.units)
        return values


def _robust_deviation(distances: Array) -> float:
    """For normal noise, 1.5 times the median distance is the standard deviation."""
    finite = distances[np.isfinite(distances)]
    return 1.5 * float(np.median(finite)) if finite.size else 0.0
