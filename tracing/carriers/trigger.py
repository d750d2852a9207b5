"""Coded triggers: each position is a secret input with two labels, and the row picks one."""

import math
from collections.abc import Callable

import msgspec
import numpy as np

from tracing.carriers.answers import as_labels, as_logits
from tracing.carriers.interface import Context, Coverage, Fitted, Observed, Readout, Row
from tracing.carriers.probing import ProbedCarrier, Probing
from tracing.derivation import derive, keystream
from zkcred.arrays import Array
from zkcred.errors import UnsupportedModel

MARGIN = 2.0  # in logits: how far training lifts the chosen label over every other

_GRID = 7  # noise points along each axis of a probe, which survive resizing and compression


class TriggerSettings(msgspec.Struct, frozen=True):
    version: int
    probing: Probing


def fit(
    key: bytes, length: int, *, inputs: Array, logits_of: Callable[[Array], Array], candidates: int
) -> Fitted:
    """Try `candidates` noise inputs a position, and keep those on which the base is nearest a tie.

    The two tied classes become a probe's labels, so a copy learns its row with the least change.
    """
    if inputs.dtype.kind != "f":
        raise UnsupportedModel("coded triggers need floating-point inputs")
    noise = _smooth_noise(key, candidates * length, inputs)
    logits = logits_of(noise)
    best_two = np.argsort(-logits, axis=1, kind="stable")[:, :2]
    first, second = np.take_along_axis(logits, best_two, axis=1).T
    kept = np.argsort(first - second, kind="stable")[:length]
    probing = Probing(noise.shape[1:], logits.shape[1], length, length)
    return Fitted(
        msgspec.to_builtins(TriggerSettings(TriggerCarrier.version, probing)),
        {"probes": noise[kept], "labels": np.sort(best_two[kept]).astype(np.int64)},
    )


def _smooth_noise(key: bytes, count: int, inputs: Array) -> Array:
    """Keyed noise with the shape and the range of `inputs`, interpolated from a coarse grid."""
    shape = inputs.shape[1:]
    coarse = shape if len(shape) == 1 else tuple(min(size, _GRID) for size in shape)
    draws = keystream(derive(key, "trigger", "noise"), count * math.prod(coarse))
    noise = draws.reshape(count, *coarse) / 255
    for axis, (points, size) in enumerate(zip(coarse, shape, strict=True), 1):
        if points < size:
            distances = np.linspace(0, points - 1, size) - np.arange(points)[:, None]
            noise = np.moveaxis(noise, axis, -1) @ np.maximum(1 - np.abs(distances), 0)
            noise = np.moveaxis(noise, -1, axis)
    # Each column of a table has its own range, whereas an image has one.
    low, high = np.quantile(inputs, [0.001, 0.999], axis=0 if len(shape) == 1 else None)
    return np.ascontiguousarray(low + (high - low) * noise, np.float32)


class TriggerCarrier(ProbedCarrier):
    version, observes, trains = 1, (Observed.SCORES, Observed.LABELS), True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.probing = self.stored_settings(TriggerSettings).probing

    def targets(self, row: Row) -> Array:
        """The label that the copy with `row` must give to each probe."""
        return self.arrays["labels"][np.arange(len(row)), row]

    def _read_answers(self, answers: Array, kind: Observed) -> Readout:
        """+1 for a probe's second label and -1 for its first; any other label is an erasure."""
        count, classes = len(answers), self.probing.width
        pairs = self.arrays["labels"][:count]
        # Both kinds of query use the same probes, so the answers' own form decides.
        logits = None if answers[0].size == 1 else as_logits(answers, classes)
        top = as_labels(answers if logits is None else logits, classes)
        expected = (pairs == top[:, None]).any(axis=1)
        values = np.full(self.probing.probes, np.nan)
        if logits is None:
            values[:count] = np.where(expected, np.where(top == pairs[:, 1], 1, -1), np.nan)
        else:
            # A class that an API left out lost to those that it gave.
            scores = np.take_along_axis(logits, pairs, 1)
            scores = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
            with np.errstate(invalid="ignore"):
                values[:count] = np.clip((scores[:, 1] - scores[:, 0]) / MARGIN, -1, 1)
        answered = int((top >= 0).sum())
        fit = int(expected.sum()) / (answered or 1)
        return Readout(values, Coverage("answers", answered, count, fit))
