"""Coded triggers: each position is a secret input with two labels, and the row picks one."""

import math

import msgspec
import numpy as np

from tracing.carriers.interface import Context, Coverage, Embedding, Fitted, Readout, Row
from tracing.carriers.probing import Probing, as_labels, as_logits, needs_training
from tracing.derivation import derive, keystream
from zkcred.arrays import Array, Model
from zkcred.errors import UnsupportedModel

MARGIN = 2.0  # in logits: how far training lifts the chosen label over every other

_GRID = 7  # noise points along each axis of a probe, which survive resizing and compression


def fit(key: bytes, length: int, *, inputs: Array, classes: int) -> Fitted:
    """Make `length` smooth-noise probes with two keyed labels each, in the range of `inputs`."""
    if classes < 2 or inputs.dtype.kind != "f":
        raise UnsupportedModel("coded triggers need floating-point inputs and at least two classes")
    shape = inputs.shape[1:]
    coarse = shape if len(shape) == 1 else tuple(min(size, _GRID) for size in shape)
    draws = keystream(derive(key, "trigger", "noise"), length * math.prod(coarse))
    noise = draws.reshape(length, *coarse) / 255
    for axis, (points, size) in enumerate(zip(coarse, shape, strict=True), 1):
        if points < size:
            distances = np.linspace(0, points - 1, size) - np.arange(points)[:, None]
            noise = np.moveaxis(noise, axis, -1) @ np.maximum(1 - np.abs(distances), 0)
            noise = np.moveaxis(noise, -1, axis)
    # Each column of a table has its own range, whereas an image has one.
    low, high = np.quantile(inputs, [0.001, 0.999], axis=0 if len(shape) == 1 else None)
    picks = keystream(derive(key, "trigger", "labels"), 16 * length).view("<u8").reshape(-1, 2)
    first = picks[:, 0] % classes
    second = (first + 1 + picks[:, 1] % (classes - 1)) % classes
    return _fitted(low + (high - low) * noise, np.stack([first, second], axis=1), classes)


def keep_ties(candidates: Fitted, logits: Array, length: int) -> Fitted:
    """Keep the probes on which the base, which gave `logits`, is nearest to a tie.

    The two tied classes become a probe's labels, so a copy learns its row with the least change.
    """
    ranked = np.argsort(-logits, axis=1, kind="stable")[:, :2]
    first, second = np.take_along_axis(logits, ranked, axis=1).T
    kept = np.argsort(first - second, kind="stable")[:length]
    return _fitted(candidates.arrays["probes"][kept], np.sort(ranked[kept]), logits.shape[1])


def _fitted(probes: Array, labels: Array, classes: int) -> Fitted:
    probing = Probing(probes.shape[1:], classes, len(probes), len(probes))
    return Fitted(
        {"version": 1, "probing": msgspec.to_builtins(probing)},
        {"probes": np.ascontiguousarray(probes, np.float32), "labels": labels.astype(np.int64)},
    )


class TriggerCarrier:
    def __init__(self, context: Context) -> None:
        self._arrays = context.fitted.arrays
        self.probing = msgspec.convert(context.fitted.settings["probing"], Probing)

    def targets(self, row: Row) -> Array:
        """The label that the copy with `row` must give to each probe."""
        targets: Array = self._arrays["labels"][np.arange(len(row)), row]
        return targets

    def embed(self, model: Model, row: Row) -> Embedding:
        needs_training("trigger")

    def read(self, suspect: Model) -> None:
        return None

    def probes(self, count: int, labels: bool) -> Array:
        self.probing.require(count, labels)
        return np.array(self._arrays["probes"][:count])

    def read_answers(self, answers: Array, labels: bool) -> Readout:
        """+1 for a probe's second label and -1 for its first; any other label is an erasure."""
        count, classes = len(answers), self.probing.width
        self.probing.require(count, labels)
        pairs = self._arrays["labels"][:count]
        # Both kinds of query use the same probes, so the answers' own form decides.
        logits = None if answers[0].size == 1 else as_logits(answers, classes)
        top = as_labels(answers if logits is None else logits, classes)
        expected = (pairs == top[:, None]).any(axis=1)
        values = np.full(self.probing.probes, np.nan)
        if logits is None:
            values[:count] = np.where(expected, np.where(top == pairs[:, 1], 1, -1), np.nan)
        else:
            # A class that an API left out lost to those that it gave.
            scores = np.nan_to_num(
                np.take_along_axis(logits, pairs, 1), nan=-np.inf, neginf=-np.inf
            )
            with np.errstate(invalid="ignore"):
                values[:count] = np.clip((scores[:, 1] - scores[:, 0]) / MARGIN, -1, 1)
        answered = int((top >= 0).sum())
        return Readout(
            values, Coverage("answers", answered, count, int(expected.sum()) / (answered or 1))
        )
