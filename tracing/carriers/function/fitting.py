"""Fit the function carrier: store its changes, choose its probes, and run the base on them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import msgspec
import numpy as np

from tracing.carriers.function.carrier import FunctionCarrier, FunctionSettings, blend
from tracing.carriers.function.changes import TOP_CLASSES, Changes, softmax, top_classes
from tracing.carriers.function.regression import KnownAnswers
from tracing.carriers.interface import Fitted
from tracing.carriers.probing import Probing
from zkcred.arrays import Array

Run: TypeAlias = Callable[[Array], tuple[Array, Array]]  # from inputs to features and logits

_LABEL_PROBES = 2048
_PARTNERS = 8  # of one probe, at most
_BISECTIONS = 12


@dataclass(frozen=True)
class References:
    """The unmarked base and its reference students, as an adapter runs them on a batch."""

    base: Run
    students: list[Run]

    def answers(self, changes: Changes, probes: Array, leading: int) -> KnownAnswers:
        features, logits = self.base(probes)
        everyone = np.stack([logits, *(student(probes)[1] for student in self.students)], axis=2)
        return KnownAnswers.observe(changes.coordinates(features), everyone, leading)


def fit(
    changes: Changes,
    references: References,
    inputs: Array,
    *,
    weight: str,
    bias: str | None,
    strength: float,
) -> Fitted:
    """Record the keyed `changes`, and make probes of `inputs`, which no student has seen."""
    changes = changes.scaled(strength)
    logits = references.base(inputs)[1]
    doubtful_first = np.argsort(softmax(logits.astype(np.float64)).max(axis=1), kind="stable")
    probes, logits = inputs[doubtful_first], logits[doubtful_first]
    ends, blends = boundary(lambda some: references.base(some)[1], probes, logits, _LABEL_PROBES)
    on_boundary = blend(probes, ends, blends)
    arrays = changes.arrays()
    arrays |= {"probes": probes, "edge.ends": ends, "edge.blends": blends}
    arrays |= references.answers(changes, probes, TOP_CLASSES).arrays("panel")
    if len(on_boundary):
        arrays |= references.answers(changes, on_boundary, 2).arrays("edge")
    probing = Probing(probes.shape[1:], logits.shape[1], len(probes), len(on_boundary))
    students = len(references.students)
    settings = FunctionSettings(weight, bias, strength, students, probing, FunctionCarrier.version)
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return Fitted(msgspec.to_builtins(settings), arrays)


def boundary(
    logits_of: Callable[[Array], Array], probes: Array, logits: Array, most: int
) -> tuple[Array, Array]:
    """Pairs of probes, and the blend of each pair at which the base's top label changes.

    There the mark alone decides a copy's label. Each probe is paired with one of its runner-up
    class, so that little else lies between. Token ids cannot be blended, and get no pairs.
    """
    top = top_classes(logits, 2)
    members = {label: np.flatnonzero(top[:, 0] == label) for label in np.unique(top[:, 0])}
    partners = _PARTNERS if probes.dtype.kind == "f" else 0
    pairs = (
        (start, members[label][(start + turn) % len(members[label])])
        for turn in range(partners)
        for start, label in enumerate(top[:, 1])
        if turn < len(members.get(label, ()))
    )
    ends = np.array(list(islice(pairs, most)), np.int32).reshape(-1, 2)
    blends = np.full(len(ends), 0.5, np.float32)
    if not len(ends):
        return ends, blends
    for step in range(2, _BISECTIONS + 2):
        same = logits_of(blend(probes, ends, blends)).argmax(axis=1) == top[ends[:, 0], 0]
        blends += np.where(same, 2.0**-step, -(2.0**-step))
    return ends, blends
