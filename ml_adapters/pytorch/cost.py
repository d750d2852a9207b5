"""The accuracy that a copy loses, estimated on held-out inputs that have no labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracing.carriers.function.changes import softmax
from zkcred.arrays import Array

_BISECTIONS = 20


@dataclass(frozen=True, repr=False)
class CostMeter:
    """Measures copies against a model's top labels, given each class's chance of being true."""

    top: Array
    chances: Array

    @classmethod
    def from_confidence(cls, logits: Array, accuracy: float = 0) -> "CostMeter":
        """Take the model's probabilities as true, sharpened until they claim at least `accuracy`.

        That is exact for a calibrated model, and overstates the loss of an overconfident one.
        """
        logits = logits.astype(np.float64)
        softness = largest(lambda t: softmax(logits / t).max(axis=1).mean() >= accuracy, 1.0)
        return cls(logits.argmax(axis=1), softmax(logits / max(softness, 2.0**-_BISECTIONS)))

    @classmethod
    def from_labels(cls, logits: Array, labels: Array) -> "CostMeter":
        return cls(logits.argmax(axis=1), 1.0 * (labels[:, None] == np.arange(logits.shape[1])))

    def cost(self, logits: Array) -> float:
        """The expected share of inputs that these logits get wrong, less the model's own.

        Two standard errors are added, since other inputs would give another figure.
        """
        inputs = np.arange(len(logits))
        losses = self.chances[inputs, self.top] - self.chances[inputs, logits.argmax(axis=1)]
        return float(losses.mean() + 2 * losses.std() / np.sqrt(len(losses)))


def largest(allowed: Callable[[float], bool], most: float) -> float:
    """Bisect for the largest value up to `most` that is allowed; 0 if none is found."""
    if allowed(most):
        return most
    low, high = 0.0, most
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if allowed(middle) else (low, middle)
    return low
