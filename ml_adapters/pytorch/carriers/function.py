"""The function carrier in a live module: its students, and the strength that it can afford."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from torch import nn

from ml_adapters.pytorch.carriers.recipe import TRIAL_KEY, Recipe, Tuning
from ml_adapters.pytorch.classifier import Outputs
from ml_adapters.pytorch.cost import CostMeter, largest
from ml_adapters.pytorch.students import reference_students
from tracing.carriers.function import fitting
from tracing.carriers.function.changes import Changes, find_changes
from tracing.carriers.interface import Fitted, Plan
from tracing.codes import Code, linear_scheme
from zkcred.arrays import Array, Model
from zkcred.errors import UnsupportedModel

_LENGTH = 256
_FEWEST_POSITIONS = 64
_STRONGEST = 0.3  # of the RMS logit: more would distort probabilities, whatever it costs
_FAINTEST = 0.002
_STUDENT_SLACK = 1.25  # a student doubts more than the base does, even of new inputs


class FunctionRecipe(Recipe):
    kind = "function"

    def objections(self) -> Iterator[str]:
        model = self.setup.model
        if model.head is None:
            yield "needs outputs that come from a final torch.nn.Linear"
            return
        weight = model.layer.weight
        uses = sum(p is weight for _, p in model.module.named_parameters(remove_duplicate=False))
        if not isinstance(weight, nn.Parameter) or uses > 1:
            yield "needs a head whose weight is neither tied nor parametrised"
        if self._changes.length < _FEWEST_POSITIONS:
            yield (
                f"needs {_FEWEST_POSITIONS} independent ways to change the head, and finds "
                f"{self._changes.length}: the head is too narrow, or the inputs too alike"
            )

    def plan(self, tuning: Tuning) -> Plan:
        scheme = linear_scheme(self._changes.length)
        return Plan(self.kind, scheme, partial(self._fit, tuning.trials))

    @cached_property
    def _changes(self) -> Changes:
        model = self.setup.model
        features, logits = model.observe(self.setup.bench, self.setup.training.inputs)
        return find_changes(features, logits, most=_LENGTH, centred=model.layer.bias is not None)

    def _fit(self, trials: Sequence[Outputs], base: Model, key: bytes, length: int) -> Fitted:
        setup, bench, model = self.setup, self.setup.bench, self.setup.model
        inputs = bench.tensor(setup.training.inputs)
        students = reference_students(bench, model, inputs, setup.request.students)
        references = fitting.References(
            partial(model.observe, bench), [partial(each.observe, bench) for each in students]
        )
        changes = self._changes.rotated(key)
        imitations = [student(setup.held_out.inputs)[1] for student in references.students]
        return fitting.fit(
            changes,
            references,
            setup.held_out.inputs,
            weight=model.tensor_name("weight"),
            bias=None if model.layer.bias is None else model.tensor_name("bias"),
            strength=self._greatest_strength(changes, trials, imitations),
        )

    def _greatest_strength(
        self, changes: Changes, trials: Sequence[Outputs], imitations: Sequence[Array]
    ) -> float:
        """The most that keeps every trial within the cost. `imitations` are students' logits."""
        logits, max_cost = self.setup.base_outputs.logits, self.setup.request.max_cost
        rows = Code(linear_scheme(changes.length), TRIAL_KEY).rows(range(len(trials)))
        # What the earlier carriers add to the logits, and what this one adds at a strength of 1.
        moves = [
            (trial.logits - logits, changes.logits(row, trial.features))
            for trial, row in zip(trials, rows, strict=True)
        ]
        views = _views(logits, imitations)

        def affordable(strength: float) -> bool:
            return all(
                meter.cost(view + earlier + strength * own) <= max_cost * slack
                for (view, meter), slack in zip(views, (1, _STUDENT_SLACK), strict=False)
                for earlier, own in moves
            )

        strength = largest(affordable, _STRONGEST * _size(logits))
        if strength < _FAINTEST * _size(logits):
            raise UnsupportedModel(f"no readable mark fits in a max_cost of {max_cost:g}; raise it")
        return strength


def _views(logits: Array, imitations: Sequence[Array]) -> list[tuple[Array, CostMeter]]:
    """The logits on which the cost is measured: the base's, and its best student's.

    A base is too sure of inputs that it was trained on, where no mark would seem to cost anything.
    The student has not seen them, so at the base's scale it stands in for the base on new inputs.
    """
    views, agreement = [logits], 0.0
    if imitations:
        agreements = [np.mean(each.argmax(axis=1) == logits.argmax(axis=1)) for each in imitations]
        best, agreement = imitations[int(np.argmax(agreements))], float(max(agreements))
        views.append(best * _size(logits) / _size(best))
    return [(view, CostMeter.from_confidence(view, agreement)) for view in views]


def _size(logits: Array) -> float:
    return float(np.sqrt(logits.var(axis=1).mean())) or 1.0
