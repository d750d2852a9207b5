"""The function carrier: write a row into the output layer, and read it there or from answers."""

from functools import cached_property

import msgspec
import numpy as np

from tracing.carriers.answers import as_labels, as_logits
from tracing.carriers.arithmetic import agreement, replaced
from tracing.carriers.function.changes import Changes
from tracing.carriers.function.regression import KnownAnswers, probe_weights, regress, ridge
from tracing.carriers.interface import Context, Coverage, Embedding, Observed, Readout, Row, Values
from tracing.carriers.probing import ProbedCarrier, Probing
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput

_LEAST_FIT = 0.5  # an output layer that fits the base's less well has been replaced
_LAYER_RIDGE = 1e-4


class FunctionSettings(msgspec.Struct, frozen=True):
    weight: str
    bias: str | None
    strength: float  # the RMS change of a logit
    students: int
    probing: Probing
    version: int


def blend(probes: Array, ends: Array, blends: Array) -> Array:
    """For each pair of probes in `ends`, the input that lies `blends` of the way along it."""
    first, second = probes[ends[:, 0]], probes[ends[:, 1]]
    blended: Array = first + blends.reshape(-1, *[1] * (probes.ndim - 1)) * (second - first)
    return blended


class FunctionCarrier(ProbedCarrier):
    version, observes = 1, (Observed.SCORES, Observed.LABELS, Observed.WEIGHTS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = self.stored_settings(FunctionSettings)
        self.probing = self.settings.probing

    @cached_property
    def _changes(self) -> Changes:
        return Changes.stored(self.arrays)

    @cached_property
    def _design(self) -> Array:
        """Each position's change to the layer's weight, as a column, in orthonormal coordinates."""
        norms = np.linalg.norm(self._changes.axes, axis=0)
        design: Array = (self._changes.mixing * norms[:, None]).reshape(-1, self._changes.length)
        return design

    def embed(self, model: Model, row: Row) -> Embedding:
        weight, bias = self.settings.weight, self.settings.bias
        before = model[weight]
        additions = zip((weight, bias), self._changes.addition(row, len(before)), strict=True)
        layer = {
            name: (model[name].astype(np.float64) + addition).astype(model[name].dtype)
            for name, addition in additions
            if name is not None
        }
        return Embedding(
            replaced(model, layer), lambda copy: self._read_layer(copy[weight], before)
        )

    def read(self, suspect: Model) -> Readout | None:
        """Read the output layer's weights, if the suspect still has that layer."""
        from tracing.alignment import align

        name = self.settings.weight
        aligned = align(self.context.base, suspect, [name])
        if aligned is None or name not in aligned:
            return None
        layer, base = aligned[name].astype(np.float64), self.context.base[name].astype(np.float64)
        kept = np.isfinite(layer) & (layer != 0)
        # A strong mark is much of a copy's layer, so even a copy has only this cosine.
        copys_cosine = np.sqrt(np.sum(base**2) / (np.sum(base**2) + np.sum(self._design**2)))
        fit = min(1.0, agreement(layer[kept], base[kept]) / float(copys_cosine))
        if fit < _LEAST_FIT:
            return None
        layer /= layer[kept] @ base[kept] / (base[kept] @ base[kept])
        values = self._read_layer(np.where(kept, layer, base), base)
        coverage = Coverage("weights", int(kept.sum()), base.size, fit, aligned.notes)
        return Readout(values, coverage, sources=aligned.sources)

    def _read_layer(self, layer: Array, before: Array) -> Values:
        """Least squares in the space of weights, where rounding and noise are white."""
        changes = self._changes
        moved = layer.astype(np.float64) - before.astype(np.float64)
        unit_axes = changes.axes / np.linalg.norm(changes.axes, axis=0)
        seen = changes.outputs(len(layer)).T @ moved @ unit_axes
        return ridge(self._design.T @ self._design, self._design.T @ seen.ravel(), _LAYER_RIDGE)

    def _first_probes(self, count: int, kind: Observed) -> Array:
        """A top label shows the mark only on the base's decision boundary."""
        if kind != Observed.LABELS:
            return super()._first_probes(count, kind)
        ends, blends = self.arrays["edge.ends"][:count], self.arrays["edge.blends"][:count]
        return blend(self.arrays["probes"], ends, blends)

    def _read_answers(self, answers: Array, kind: Observed) -> Readout:
        return self._read_labels(answers) if kind == Observed.LABELS else self._read_scores(answers)

    def _read_labels(self, answers: Array) -> Readout:
        """The winner of a probe's two tied classes counts as 1. Any other label is a gap."""
        count, top = len(answers), as_labels(answers, self.probing.width)
        known = KnownAnswers.stored(self.arrays, "edge", count)
        won = known.classes == top[:, None]
        logits = np.where(won.any(axis=1, keepdims=True), won, np.nan)
        read = int((top >= 0).sum())
        coverage = Coverage("answers", read, count, int(won.sum()) / (read or 1))
        return Readout(regress(self._changes, known, logits, np.ones(count)), coverage)

    def _read_scores(self, answers: Array) -> Readout:
        known = KnownAnswers.stored(self.arrays, "panel", len(answers))
        logits = np.take_along_axis(as_logits(answers, self.probing.width), known.classes, axis=1)
        given = np.isfinite(logits)
        read = int((given.sum(axis=1) >= 2).sum())
        if not read:
            raise MalformedInput(
                "no answer scores more than one class; for top labels, ask for probes with --labels"
            )
        # Logits may be shifted freely, so the fit compares the top class's margins over the rest.
        both_given = given[:, 1:] & given[:, :1]
        found, expected = np.where(given, logits, 0), known.logits[:, :, 0]
        fit = agreement(*((each[:, :1] - each[:, 1:])[both_given] for each in (found, expected)))
        values = regress(self._changes, known, logits, probe_weights(known, logits))
        return Readout(values, Coverage("answers", read, len(answers), fit))
