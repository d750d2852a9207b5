"""Turn the names of carriers into plans for one module, or give every reason why it is unfit."""

import glob
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import nn

from ml_adapters.pytorch.carriers.function import Trial, fit_function
from ml_adapters.pytorch.carriers.trained import norm_layers
from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.cost import Yardstick
from ml_adapters.pytorch.inputs import Examples
from ml_adapters.pytorch.training import Workbench, workbench
from tracing.carriers import feature, scale, spread, trigger
from tracing.carriers.catalogue import open_carrier
from tracing.carriers.function.changes import Changes, find_changes
from tracing.carriers.interface import Context, Fitted, Plan, Row
from tracing.codes import Scheme, default_scheme, linear_scheme
from tracing.derivation import KEY_BYTES, derive, keystream
from tracing.planner import plan_scheme
from zkcred.arrays import Array, Model, as_array
from zkcred.errors import MalformedInput, UnsupportedModel

# In the order of embedding: training comes first, since it moves every weight.
CARRIERS = ("feature", "feature-hinge", "trigger", "scale-hinge", "scale", "spread", "function")
TRAINED = CARRIERS[:4]

_LENGTHS = {"function": 256, "feature": 512, "scale": 512, "trigger": 256}
_SHORTEST = 64  # fair bits; biased ones say less, so codes for colluders need twice as many
_COLLUDERS = 3  # all that codes this short can resist, whatever the spread carrier is planned for
_CANDIDATES = 4  # triggers drawn for each that is kept
_TRIALS = 8
_WEIGHT_MARKS_SHARE = 1 / 3  # of the cost, if other carriers need the rest
_QUIETEST = 0.25
_TRIAL_KEY = bytes(KEY_BYTES)  # trial copies never leave memory


@dataclass(frozen=True)
class Request:
    """What the operator asked of `release`."""

    carriers: Sequence[str]
    max_cost: float
    students: int
    capacity: int
    colluders: int
    exclude: Sequence[str]

    def __post_init__(self) -> None:
        kinds = [name.removesuffix("-hinge") for name in self.carriers]
        if not kinds or len(set(kinds)) < len(kinds) or not set(self.carriers) <= set(CARRIERS):
            raise MalformedInput(
                f"`carriers` takes one or more of {', '.join(CARRIERS)}, and each in one form only"
            )
        if "function" in self.carriers and set(self.carriers) & set(TRAINED):
            raise MalformedInput(
                "the function carrier is read against the base's features, which training moves; "
                "stack it on spread or scale only"
            )
        if type(self.students) is not int or self.students < 0:
            raise MalformedInput(f"`students` is a whole number from 0, not {self.students!r}")


@dataclass(frozen=True, repr=False)
class Planner:
    """The bench holds the base. Nothing is trained before the registry calls a plan's `fit`."""

    bench: Workbench
    model: Classifier
    base: Model
    practice: Examples
    held_out: Examples
    request: Request

    def plans(self) -> list[Plan]:
        makers: dict[str, Callable[[], Plan]] = {
            "feature": partial(self._feature, hinge=False),
            "feature-hinge": partial(self._feature, hinge=True),
            "trigger": self._trigger,
            "scale-hinge": partial(self._scale, hinge=True),
            "scale": lambda: self._weight_marks[0]["scale"],
            "spread": lambda: self._weight_marks[0]["spread"],
            "function": self._function,
        }
        self._require_fit()
        return [make() for name, make in makers.items() if name in self.request.carriers]

    def _require_fit(self) -> None:
        reasons = []
        for name in self.request.carriers:
            reasons += [f"the {name} carrier {reason}" for reason in self._objections(name)]
        if not self._finite:
            reasons.append("its outputs are not finite on these inputs")
        if reasons:
            raise UnsupportedModel(f"this module cannot be released: {'; '.join(reasons)}")

    def _objections(self, name: str) -> list[str]:
        kind, found = name.removesuffix("-hinge"), []
        features, logits = self._seen
        if kind != name and self.practice.labels is None:
            found.append("trains on the task, so it needs `labels`")
        if kind == "spread":
            plan = self._spread(1)
            try:
                plan.fit(self.base, _TRIAL_KEY, plan.scheme.length)
            except UnsupportedModel as error:
                found.append(f"finds that {error}")
        if kind == "trigger" and self.practice.inputs.dtype.kind != "f":
            found.append("needs floating-point inputs")
        if kind == "scale" and self._scales < 2 * _SHORTEST:
            found.append(f"needs {2 * _SHORTEST} BatchNorm scales, and there are {self._scales}")
        if kind in ("function", "feature") and self.model.head is None:
            found.append("needs outputs that come from a final torch.nn.Linear")
        elif kind == "function":
            found += self._head_objections()
        elif name == "feature" and (features.std(axis=0) > 0).sum() < logits.shape[1] + 8:
            found.append("needs at least 8 more live features than classes")
        return found

    def _head_objections(self) -> list[str]:
        weight, found = self.model.layer.weight, []
        owners = [p for _, p in self.bench.module.named_parameters(remove_duplicate=False)]
        if not isinstance(weight, nn.Parameter) or sum(p is weight for p in owners) > 1:
            found.append("needs a head whose weight is neither tied nor parametrised")
        if self._finite and self._changes.length < _SHORTEST:
            found.append(
                f"needs {_SHORTEST} independent ways to change the head, and finds "
                f"{self._changes.length}: the head is too narrow, or the inputs too alike"
            )
        return found

    @cached_property
    def _seen(self) -> tuple[Array, Array]:
        """The base's features and logits on the held-out inputs."""
        return self.model.observe(self.bench, self.held_out.inputs)

    @property
    def _finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self._seen)

    @cached_property
    def _changes(self) -> Changes:
        features, logits = self.model.observe(self.bench, self.practice.inputs)
        centred = self.model.layer.bias is not None
        return find_changes(features, logits, most=_LENGTHS["function"], centred=centred)

    @property
    def _scales(self) -> int:
        layers = norm_layers(self.bench.module).values()
        return sum(layer.weight.numel() for layer in layers if layer.weight.any())

    def _spread(self, loudness: float) -> Plan:
        exclude = list(self.request.exclude)
        if "function" in self.request.carriers and self.model.head is not None:
            exclude.append(glob.escape(self.model.tensor_name("weight")))
        scheme = plan_scheme(self.request.capacity, self.request.colluders)
        return Plan("spread", scheme, partial(spread.fit, exclude=exclude, loudness=loudness))

    def _scale(self, loudness: float = 1, *, hinge: bool) -> Plan:
        names = list(norm_layers(self.bench.module))
        return Plan(
            "scale",
            default_scheme(min(_LENGTHS["scale"], self._scales), _COLLUDERS),
            lambda base, _, length: scale.fit(base, length, names, hinge=hinge, loudness=loudness),
        )

    def _feature(self, *, hinge: bool) -> Plan:
        length = min(_LENGTHS["feature"], len(self.practice.inputs))
        probes = self.practice.inputs[:length]
        head = None if hinge else as_array(self.model.layer.weight)
        return Plan(
            "feature",
            # The margin certificate speaks of the paper's symmetric score.
            Scheme(length, _COLLUDERS, decoders=(("hard", 1), ("soft", 1), ("symmetric", 1))),
            lambda _, key, __: feature.fit(
                key, probes, self.model.observe(self.bench, probes)[0], head
            ),
        )

    def _trigger(self) -> Plan:
        def fit(_: Model, key: bytes, length: int) -> Fitted:
            inputs, classes = self.practice.inputs[:256], self._seen[1].shape[1]
            candidates = trigger.fit(key, _CANDIDATES * length, inputs=inputs, classes=classes)
            logits = self.model.observe(self.bench, candidates.arrays["probes"])[1]
            return trigger.keep_ties(candidates, logits, length)

        return Plan("trigger", default_scheme(_LENGTHS["trigger"], _COLLUDERS), fit)

    def _function(self) -> Plan:
        def fit(_: Model, key: bytes, length: int) -> Fitted:
            trials = self._weight_marks[1]
            return fit_function(
                self.bench,
                self.model,
                self._changes.rotated(key),
                practice=self.practice.inputs,
                held_out=self.held_out.inputs,
                trials=[(each, _trial_row("function", n, length)) for n, each in enumerate(trials)],
                students=self.request.students,
                max_cost=self.request.max_cost,
            )

        return Plan("function", linear_scheme(self._changes.length), fit)

    @cached_property
    def _weight_marks(self) -> tuple[dict[str, Plan], list[Trial]]:
        """The carriers that need no data, turned down until they leave the others their share."""
        makers: dict[str, Callable[[float], Plan]] = {
            "scale": partial(self._scale, hinge=False),
            "spread": self._spread,
        }
        makers = {name: make for name, make in makers.items() if name in self.request.carriers}
        if not makers:
            return {}, [Trial(*self._seen)] * _TRIALS
        alone = len(makers) == len(self.request.carriers)
        allowed = self.request.max_cost * (1 if alone else _WEIGHT_MARKS_SHARE)
        yardstick, loudness = Yardstick.believing(self._seen[1]), 1.0
        while True:
            plans = {name: make(loudness) for name, make in makers.items()}
            trials = self._trials(list(plans.values()))
            cost = max(yardstick.cost(trial.logits) for trial in trials)
            if cost <= allowed or (loudness == _QUIETEST and cost <= self.request.max_cost):
                return plans, trials
            if loudness == _QUIETEST:
                raise UnsupportedModel(
                    f"even at their faintest, the marks in the weights cost {cost:.2g} of this "
                    f"model's accuracy, and max_cost is {self.request.max_cost:g}; raise it"
                )
            loudness = max(
                _QUIETEST, 0.9 * loudness * math.sqrt(allowed / cost)
            )  # cost is quadratic

    def _trials(self, plans: Sequence[Plan]) -> list[Trial]:
        carriers = {}
        for plan in plans:
            length = plan.scheme.length
            context = Context(
                self.base, _TRIAL_KEY, length, plan.fit(self.base, _TRIAL_KEY, length)
            )
            carriers[plan.kind] = open_carrier(plan.kind, context), length
        trials = []
        with workbench(self.bench.module) as bench:
            model = Classifier(bench.module, self.model.head, self.model.probabilities)
            for number in range(_TRIALS):
                copy = self.base
                for kind, (carrier, length) in carriers.items():
                    copy = carrier.embed(copy, _trial_row(kind, number, length)).model
                bench.load(copy)
                trials.append(Trial(*model.observe(bench, self.held_out.inputs)))
        return trials


def _trial_row(kind: str, number: int, length: int) -> Row:
    return keystream(derive(_TRIAL_KEY, kind, number), length) & np.uint8(1)
