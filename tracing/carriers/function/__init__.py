"""The function carrier: a keyed change to a classifier's head, which its students inherit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TypeAlias

import msgspec
import numpy as np

from tracing.carriers.function.changes import TOP_CLASSES, Changes, softmax, top_classes
from tracing.carriers.function.panel import Panel, regress, ridge, trust
from tracing.carriers.interface import Context, Coverage, Embedding, Fitted, Readout, Row, Values
from tracing.carriers.probing import Probing, agreement, as_labels, as_logits, replaced
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput

Run: TypeAlias = Callable[[Array], tuple[Array, Array]]  # from inputs to features and logits

_LABEL_PROBES = 2048
_PARTNERS = 8  # of one probe, at most
_BISECTIONS = 12
_SAME_HEAD = 0.5  # of an issued head's cosine with the base's: a head with less is not read
_HEAD_RIDGE = 1e-4


class Settings(msgspec.Struct, frozen=True):
    weight: str
    bias: str | None
    strength: float  # the RMS change of a logit
    students: int
    probing: Probing
    version: int = 1


@dataclass(frozen=True)
class Observer:
    """The unmarked base and its reference students, as an adapter runs them on a batch."""

    base: Run
    students: list[Run]

    def panel(self, changes: Changes, probes: Array, leading: int) -> Panel:
        features, logits = self.base(probes)
        everyone = np.stack([logits, *(student(probes)[1] for student in self.students)], axis=2)
        return Panel.observe(changes.coordinates(features), everyone, leading)


def fit(
    changes: Changes,
    observer: Observer,
    inputs: Array,
    *,
    weight: str,
    bias: str | None,
    strength: float,
) -> Fitted:
    """Record keyed `changes` to the head, and make probes of `inputs` that no student has seen."""
    changes = changes.scaled(strength)
    logits = observer.base(inputs)[1]
    doubtful_first = np.argsort(softmax(logits.astype(np.float64)).max(axis=1), kind="stable")
    probes, logits = inputs[doubtful_first], logits[doubtful_first]
    ends, blends = _boundary(observer, probes, logits)
    edge = _blend(probes, ends, blends)
    arrays = changes.arrays()
    arrays |= {"probes": probes, "edge.ends": ends, "edge.blends": blends}
    arrays |= observer.panel(changes, probes, TOP_CLASSES).arrays("panel")
    if len(edge):
        arrays |= observer.panel(changes, edge, 2).arrays("edge")
    probing = Probing(probes.shape[1:], logits.shape[1], len(probes), len(edge))
    settings = Settings(weight, bias, strength, len(observer.students), probing)
    return Fitted(
        msgspec.to_builtins(settings), {name: np.ascontiguousarray(a) for name, a in arrays.items()}
    )


def _boundary(observer: Observer, probes: Array, logits: Array) -> tuple[Array, Array]:
    """Pairs of probes, and the blend of each pair at which the base's top label changes.

    There the mark alone decides a copy's label. Each probe is paired with one of its runner-up
    class, so that little else lies between. Token ids cannot be blended, and get no pairs.
    """
    top = top_classes(logits, 2)
    members = {label: np.flatnonzero(top[:, 0] == label) for label in np.unique(top[:, 0])}
    pairs = (
        (start, members[label][(start + turn) % len(members[label])])
        for turn in range(_PARTNERS if probes.dtype.kind == "f" else 0)
        for start, label in enumerate(top[:, 1])
        if turn < len(members.get(label, ()))
    )
    ends = np.array(list(islice(pairs, _LABEL_PROBES)), np.int32).reshape(-1, 2)
    blends = np.full(len(ends), 0.5, np.float32)
    for step in range(2, _BISECTIONS + 2 if len(ends) else 0):
        same = observer.base(_blend(probes, ends, blends))[1].argmax(axis=1) == top[ends[:, 0], 0]
        blends += np.where(same, 2.0**-step, -(2.0**-step))
    return ends, blends


def _blend(probes: Array, ends: Array, blends: Array) -> Array:
    first, second = probes[ends[:, 0]], probes[ends[:, 1]]
    blended: Array = first + blends.reshape(-1, *[1] * (probes.ndim - 1)) * (second - first)
    return blended


class FunctionCarrier:
    def __init__(self, context: Context) -> None:
        self._base, self._arrays = context.base, context.fitted.arrays
        self.settings = msgspec.convert(context.fitted.settings, Settings)
        self.probing = self.settings.probing

    @cached_property
    def _changes(self) -> Changes:
        return Changes.stored(self._arrays)

    @cached_property
    def _design(self) -> Array:
        """Each position's change to the head's weight, as a column, in orthonormal coordinates."""
        norms = np.linalg.norm(self._changes.axes, axis=0)
        design: Array = (self._changes.mixing * norms[:, None]).reshape(-1, self._changes.length)
        return design

    def embed(self, model: Model, row: Row) -> Embedding:
        weight, bias = self.settings.weight, self.settings.bias
        before = model[weight]
        additions = zip((weight, bias), self._changes.head(row, len(before)), strict=True)
        head = {
            name: (model[name].astype(np.float64) + addition).astype(model[name].dtype)
            for name, addition in additions
            if name is not None
        }
        return Embedding(replaced(model, head), lambda copy: self._read_head(copy[weight], before))

    def read(self, suspect: Model) -> Readout | None:
        """Read the head's weights, if the suspect still has that head."""
        from tracing.alignment import align

        name = self.settings.weight
        aligned = align(self._base, suspect, [name])
        if aligned is None or name not in aligned:
            return None
        head, base = aligned[name].astype(np.float64), self._base[name].astype(np.float64)
        kept = np.isfinite(head) & (head != 0)
        # A loud mark is much of a copy's head, so the copy itself is the measure of a good fit.
        likeness = np.sqrt(np.sum(base**2) / (np.sum(base**2) + np.sum(self._design**2)))
        fit = min(1.0, agreement(head[kept], base[kept]) / float(likeness))
        if fit < _SAME_HEAD:
            return None
        head /= head[kept] @ base[kept] / (base[kept] @ base[kept])
        values = self._read_head(np.where(kept, head, base), base)
        return Readout(values, Coverage("weights", int(kept.sum()), base.size, fit, aligned.notes))

    def _read_head(self, head: Array, before: Array) -> Values:
        """Least squares in the space of weights, where rounding and noise are white."""
        changes = self._changes
        moved = head.astype(np.float64) - before.astype(np.float64)
        seen = (
            changes.outputs(len(head)).T
            @ moved
            @ (changes.axes / np.linalg.norm(changes.axes, axis=0))
        )
        return ridge(self._design.T @ self._design, self._design.T @ seen.ravel(), _HEAD_RIDGE)

    def probes(self, count: int, labels: bool) -> Array:
        self.probing.require(count, labels)
        probes = self._arrays["probes"]
        if not labels:
            return np.array(probes[:count])
        return _blend(
            probes, self._arrays["edge.ends"][:count], self._arrays["edge.blends"][:count]
        )

    def read_answers(self, answers: Array, labels: bool) -> Readout:
        count, classes = len(answers), self.probing.width
        self.probing.require(count, labels)
        panel = Panel.stored(self._arrays, "edge" if labels else "panel", count)
        if labels:
            top = as_labels(answers, classes)
            won = panel.classes == top[:, None]
            logits = np.where(won.any(axis=1, keepdims=True), won, np.nan)
            read = int((top >= 0).sum())
            fit, weights = int(won.sum()) / (read or 1), np.ones(count)
        else:
            logits = np.take_along_axis(as_logits(answers, classes), panel.classes, axis=1)
            given = np.isfinite(logits)
            if not (read := int((given.sum(axis=1) >= 2).sum())):
                raise MalformedInput(
                    "no answer scores more than one class; for top labels, ask for probes with "
                    "--labels"
                )
            weights, gaps = trust(panel, logits), given[:, 1:] & given[:, :1]
            found, expected = np.where(given, logits, 0), panel.logits[:, :, 0]
            fit = agreement(*((each[:, :1] - each[:, 1:])[gaps] for each in (found, expected)))
        return Readout(
            regress(self._changes, panel, logits, weights), Coverage("answers", read, count, fit)
        )
