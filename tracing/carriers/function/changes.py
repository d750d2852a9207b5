"""The changes to a classifier's output layer that a distilled student is surest to copy."""

from dataclasses import dataclass, replace

import numpy as np

from tracing.carriers.arithmetic import keyed_directions
from zkcred.arrays import Array, Model

TOP_CLASSES = 10  # of each input: the others have next to no weight in any student's loss

_STORED_NAMES = ("classes", "axes", "centre", "mixing")
_TEMPERATURE = 2.0
_DECAY = 0.25
_MOST_CLASS_AXES = 32
_MOST_PRODUCTS = 1536  # of a class axis and a feature axis, since the Gram matrix is their square
_SAMPLE = 8192
_FLAT = 1e-5  # of the largest eigenvalue: along flatter axes a change is huge and does nothing


@dataclass(frozen=True, repr=False)
class Changes:
    """Change j adds classes @ mixing[:, :, j] @ axes.T @ (features - centre) to the logits."""

    classes: Array  # (classes, class axes), orthonormal and centred
    axes: Array  # (features, feature axes), orthogonal
    centre: Array  # zero if the layer has no bias to hold it
    mixing: Array  # (class axes, feature axes, positions)

    @classmethod
    def stored(cls, arrays: Model) -> "Changes":
        return cls(*(arrays[name] for name in _STORED_NAMES))

    def arrays(self) -> dict[str, Array]:
        parts = self.classes, self.axes, self.centre, self.mixing
        return dict(zip(_STORED_NAMES, parts, strict=True))

    @property
    def length(self) -> int:
        return int(self.mixing.shape[2])

    def rotated(self, key: bytes) -> "Changes":
        """Mix the changes by key, so that each is as easy to learn and none is known."""
        return replace(self, mixing=self.mixing @ keyed_directions(key, self.length, self.length))

    def scaled(self, strength: float) -> "Changes":
        return replace(self, mixing=self.mixing * strength)

    def coordinates(self, features: Array) -> Array:
        coordinates: Array = (features - self.centre) @ self.axes
        return coordinates

    def outputs(self, rows: int) -> Array:
        """The class axes for a layer of `rows` outputs: a lone one is the second class's odds."""
        return np.diff(self.classes, axis=0) if rows == 1 else self.classes

    def addition(self, row: Array, rows: int) -> tuple[Array, Array]:
        """What a row adds to the weight and the bias of a layer of `rows` outputs."""
        weight = self.outputs(rows) @ (self.mixing @ (2.0 * row - 1)) @ self.axes.T
        return weight, -weight @ self.centre

    def logits(self, row: Array, features: Array) -> Array:
        """What a row adds to the logits of inputs with these features."""
        weight, bias = self.addition(row, len(self.classes))
        logits: Array = features @ weight.T + bias
        return logits


def top_classes(logits: Array, count: int) -> Array:
    return np.argsort(-logits, axis=1, kind="stable")[:, :count]


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    chances: Array = powers / powers.sum(axis=-1, keepdims=True)
    return chances


def fisher_weighted(chances: Array, columns: Array) -> Array:
    """Apply a root of diag(p) - p p^T to each input's (classes, columns) matrix."""
    weights = chances[:, None, :].astype(columns.dtype)
    weighted: Array = np.sqrt(weights).mT * (columns - weights @ columns)
    return weighted


def find_changes(features: Array, logits: Array, *, most: int, centred: bool) -> Changes:
    """Up to `most` changes of equal Fisher information, whose sum moves the logits by an RMS of 1.

    They are the leading eigenvectors of the Fisher information of the layer, over class axes times
    principal axes of the features. Student networks learn those first.
    """
    features, logits = features[:_SAMPLE].astype(np.float64), logits[:_SAMPLE].astype(np.float64)
    top = top_classes(logits, TOP_CLASSES)
    chances = softmax(np.take_along_axis(logits, top, axis=1) / _TEMPERATURE)
    fisher = np.zeros((logits.shape[1],) * 2)
    each = chances[:, :, None] * (np.eye(top.shape[1]) - chances[:, None, :])
    np.add.at(fisher, (top[:, :, None], top[:, None, :]), each)
    _, classes = _leading(fisher, _MOST_CLASS_AXES)

    centre = features.mean(axis=0) if centred else np.zeros(features.shape[1])
    features -= centre
    variances, axes = _leading(features.T @ features, _MOST_PRODUCTS // max(classes.shape[1], 1))
    axes = axes * variances**-_DECAY
    coordinates = features @ axes

    roots = fisher_weighted(chances, classes[top])
    between, sizes = roots.mT @ roots, (classes.shape[1], axes.shape[1])
    gram = np.zeros(sizes * 2)
    for first, second in zip(*np.tril_indices(sizes[0]), strict=True):  # eigh reads this half only
        gram[first, :, second] = (coordinates.T * between[:, first, second]) @ coordinates
    information, vectors = _leading(gram.reshape((sizes[0] * sizes[1],) * 2), most)
    mixing = (vectors / np.sqrt(information)).reshape(*sizes, len(information))
    energy = np.einsum("cfj,f->", mixing**2, (coordinates**2).mean(axis=0)) / logits.shape[1]
    return Changes(classes, axes, centre, mixing / np.sqrt(energy or 1))


def _leading(matrix: Array, most: int) -> tuple[Array, Array]:
    """The largest eigenvalues of a symmetric matrix, without the flat ones, and their vectors."""
    values, vectors = np.linalg.eigh(matrix)
    kept = np.flatnonzero(values > _FLAT * values.max(initial=0))[::-1][:most]
    return values[kept], vectors[:, kept]
