"""Fit the function carrier to a live module: its students, and the strength that it affords."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.cost import Yardstick, largest
from ml_adapters.pytorch.students import reference_students
from ml_adapters.pytorch.training import Workbench
from tracing.carriers import function
from tracing.carriers.function.changes import Changes
from tracing.carriers.interface import Fitted, Row
from zkcred.arrays import Array
from zkcred.errors import UnsupportedModel

_LOUDEST = 0.3  # of the RMS logit: past it the mark would distort probabilities, whatever it costs
_FAINTEST = 0.002
_STUDENT_SLACK = 1.25  # a student doubts more than the base does, even of new inputs


@dataclass(frozen=True, repr=False)
class Trial:
    """A copy with a made-up row on the earlier carriers, as it answers the held-out inputs."""

    features: Array
    logits: Array


def fit_function(
    bench: Workbench,
    model: Classifier,
    changes: Changes,
    *,
    practice: Array,
    held_out: Array,
    trials: Sequence[tuple[Trial, Row]],
    students: int,
    max_cost: float,
) -> Fitted:
    """Distil `students` on `practice`, and take the greatest strength that every trial affords."""
    references = reference_students(bench, model, bench.tensor(practice), students)
    observer = function.Observer(
        partial(model.observe, bench),
        [partial(each.observe, bench) for each in references],
    )
    logits = observer.base(held_out)[1]
    size = _size(logits)
    views = _views(logits, [student(held_out)[1] for student in observer.students])
    # What the earlier carriers add to the logits, and what this one adds at a strength of 1.
    moves = [(trial.logits - logits, changes.logits(row, trial.features)) for trial, row in trials]

    def affordable(strength: float) -> bool:
        return all(
            yardstick.cost(view + earlier + strength * own) <= max_cost * slack
            for (view, yardstick), slack in zip(views, (1, _STUDENT_SLACK), strict=False)
            for earlier, own in moves
        )

    strength = largest(affordable, _LOUDEST * size)
    if strength < _FAINTEST * size:
        raise UnsupportedModel(f"no readable mark fits in a max_cost of {max_cost:g}; raise it")
    bias = None if model.layer.bias is None else model.tensor_name("bias")
    return function.fit(
        changes,
        observer,
        held_out,
        weight=model.tensor_name("weight"),
        bias=bias,
        strength=strength,
    )


def _views(logits: Array, imitations: Sequence[Array]) -> list[tuple[Array, Yardstick]]:
    """The logits on which the cost is measured: the base's, and its best student's.

    A base is too sure of inputs that it was trained on, where no mark would seem to cost anything.
    The student has not seen them, so at the base's scale it stands in for the base on new inputs.
    """
    views, agreement = [logits], 0.0
    if imitations:
        agreements = [np.mean(each.argmax(axis=1) == logits.argmax(axis=1)) for each in imitations]
        best, agreement = imitations[int(np.argmax(agreements))], float(max(agreements))
        views.append(best * _size(logits) / _size(best))
    return [(view, Yardstick.believing(view, agreement)) for view in views]


def _size(logits: Array) -> float:
    return float(np.sqrt(logits.var(axis=1).mean())) or 1.0
