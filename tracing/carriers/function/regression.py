"""What the base answers to its probes, and the regression that finds a row in other answers."""

from dataclasses import dataclass

import numpy as np

from tracing.carriers.function.changes import Changes, fisher_weighted, softmax, top_classes
from zkcred.arrays import Array, Model

_STORED_NAMES = ("classes", "logits", "coordinates")
_TEMPERATURE = 1.25  # low suits the weakest students: those taught at T = 1, or by labels
_RIDGE = 1.0
_TRUSTED = 2.0  # times the median distance from the base
_CHUNK = 256  # probes at a time, which bounds memory
_ROUNDING = 1e-9  # of the answers' energy: what is left below that is rounding


@dataclass(frozen=True, repr=False)
class KnownAnswers:
    """For each probe, the base's leading classes and all that is known about them beforehand."""

    classes: Array  # (probes, leading classes)
    logits: Array  # (probes, leading classes, the base and then each reference student)
    coordinates: Array  # (probes, feature axes)

    @classmethod
    def observe(cls, coordinates: Array, logits: Array, leading: int) -> "KnownAnswers":
        """`logits` is (probes, classes, the base and then each reference student)."""
        top = top_classes(logits[:, :, 0], leading)
        kept = np.take_along_axis(logits, top[:, :, None], axis=1)
        return cls(top.astype(np.int32), kept.astype(np.float32), coordinates.astype(np.float32))

    @classmethod
    def stored(cls, arrays: Model, prefix: str, count: int) -> "KnownAnswers":
        return cls(*(arrays[f"{prefix}.{name}"][:count] for name in _STORED_NAMES))

    def arrays(self, prefix: str) -> dict[str, Array]:
        parts = self.classes, self.logits, self.coordinates
        return {f"{prefix}.{name}": part for name, part in zip(_STORED_NAMES, parts, strict=True)}


def probe_weights(known: KnownAnswers, answers: Array) -> Array:
    """A weight for each probe that caps its distance from the base: no lie outweighs the rest."""
    given = np.isfinite(answers)
    used = given.sum(axis=1) >= 2
    pairs = np.stack([np.where(given, answers, 0), known.logits[:, :, 0]], axis=2)[used]
    found, base = np.moveaxis(fisher_weighted(_chances(pairs[:, :, 1], given[used]), pairs), 2, 0)
    slope = np.median(np.vecdot(found, base) / (np.vecdot(base, base) + _ROUNDING))
    distances = np.linalg.norm(found - slope * base, axis=1) + _ROUNDING
    weights = np.zeros(len(answers))
    weights[used] = np.minimum(1, _TRUSTED * np.median(distances) / distances)
    return weights


def _chances(logits: Array, given: Array) -> Array:
    return softmax(np.where(given, logits, -np.inf) / _TEMPERATURE)


def regress(changes: Changes, known: KnownAnswers, answers: Array, weights: Array) -> Array:
    """Estimate the row's signs from `answers`: logits of the `known` classes, not finite at gaps.

    The base's logits, the reference students' and an offset for each class explain what they can,
    for free. Ridge regression on the changes explains the rest. All is weighted by the base's
    Fisher information, so classes that no student would bother with count for little.
    """
    given = np.isfinite(answers)
    used = np.flatnonzero(given.sum(axis=1) >= 2)
    length, class_axes = changes.length, changes.classes.astype(np.float32)
    mixing = changes.mixing.astype(np.float32).swapaxes(0, 1).reshape(len(changes.axes.T), -1)
    columns = length + class_axes.shape[1] + known.logits.shape[2] + 1
    gram = np.zeros((columns, columns))
    for start in range(0, len(used), _CHUNK):
        part = used[start : start + _CHUNK]
        references, axes = known.logits[part], class_axes[known.classes[part]]
        effects = axes @ (known.coordinates[part] @ mixing).reshape(len(part), -1, length)
        answered = np.where(given[part], answers[part], 0)[:, :, None]
        chances = _chances(references[:, :, 0], given[part])
        design = np.concatenate([effects, axes, references, answered], axis=2, dtype=np.float64)
        design = (fisher_weighted(chances, design) * weights[part, None, None]).reshape(-1, columns)
        gram += design.T @ design
    free, rest = slice(length, -1), np.r_[:length, -1]
    shared = gram[free][:, rest]
    left = gram[np.ix_(rest, rest)] - shared.T @ np.linalg.lstsq(gram[free, free], shared)[0]
    if left[-1, -1] <= _ROUNDING * gram[-1, -1]:
        return np.full(length, np.nan)
    return ridge(left[:-1, :-1], left[:-1, -1], _RIDGE)


def ridge(gram: Array, moments: Array, penalty: float) -> Array:
    """Solve with `penalty` times the mean eigenvalue, and scale the solution to an RMS of 1."""
    damping = penalty * gram.trace() / len(gram) * np.eye(len(gram))
    solution = np.linalg.solve(gram + damping, moments)
    size = np.sqrt(np.mean(solution**2))
    return solution / size if size > 0 else np.full(len(gram), np.nan)
