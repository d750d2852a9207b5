"""Turn the names of carriers into plans for one module, or give every reason why it is unfit.

The *cost* of a mark is the accuracy that a copy is estimated to lose. *Weight marks* are those that
need no data: spread and scale.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ml_adapters.pytorch.carriers.catalogue import RECIPES
from ml_adapters.pytorch.carriers.recipe import TRIAL_KEY, Recipe, Request, Setup, Tuning
from ml_adapters.pytorch.classifier import Outputs
from ml_adapters.pytorch.cost import CostMeter
from ml_adapters.pytorch.training import workbench
from tracing.carriers.interface import Plan
from tracing.records.keyed_release import KeyedRelease
from zkcred.errors import MalformedInput, UnsupportedModel

_TRIAL_COPIES = 8
_WEIGHT_MARKS_SHARE = 1 / 3  # of the cost, if other carriers need the rest
_LEAST_STRENGTH = 0.25  # of the weight marks, whose usual strength is 1
_SAFETY = 0.9  # aim a little below the allowed cost, so that the next trial is likely to pass


def check_request(request: Request) -> None:
    """Refuse options that no module could satisfy."""
    if not request.carriers or not set(request.carriers) <= RECIPES.keys():
        raise MalformedInput(f"`carriers` takes one or more of {', '.join(RECIPES)}")
    recipes = [RECIPES[name] for name in request.carriers]
    kinds = {recipe.kind for recipe in recipes}
    if len(kinds) < len(recipes):
        raise MalformedInput(
            "`carriers` takes each carrier in one form only, such as scale or scale-hinge"
        )
    if "function" in kinds and any(recipe.trains for recipe in recipes):
        raise MalformedInput(
            "the function carrier is compared with the base's features, which training moves; "
            "combine it with spread or scale only"
        )
    if type(request.students) is not int or request.students < 0:
        raise MalformedInput(f"`students` is a whole number from 0, not {request.students!r}")


def make_plans(setup: Setup) -> list[Plan]:
    # The catalogue's order is the order in which the marks are embedded.
    chosen = [name for name in RECIPES if name in setup.request.carriers]
    recipes = {name: RECIPES[name](setup) for name in chosen}
    if reasons := _objections(setup, recipes):
        raise UnsupportedModel(f"this module cannot be released: {'; '.join(reasons)}")
    tuning = _tune(setup, [recipe for recipe in recipes.values() if recipe.needs_no_data])
    return [recipe.plan(tuning) for recipe in recipes.values()]


def _objections(setup: Setup, recipes: dict[str, Recipe]) -> list[str]:
    if not all(np.isfinite(values).all() for values in setup.base_outputs):
        return ["its outputs are not finite on these inputs"]
    reasons = []
    for name, recipe in recipes.items():
        if recipe.hinge and setup.training.labels is None:
            reasons.append(f"the {name} carrier trains on the task, so it needs `labels`")
        reasons += [f"the {name} carrier {reason}" for reason in recipe.objections()]
    return reasons


def _tune(setup: Setup, recipes: Sequence[Recipe]) -> Tuning:
    """Weaken the weight marks until they leave the other carriers a share of the cost."""
    if not recipes:  # without weight marks, each trial copy is the base
        return Tuning(trials=[setup.base_outputs] * _TRIAL_COPIES)
    max_cost = setup.request.max_cost
    other_carriers = len(recipes) < len(setup.request.carriers)
    allowed = max_cost * _WEIGHT_MARKS_SHARE if other_carriers else max_cost
    meter, strength = CostMeter.from_confidence(setup.base_outputs.logits), 1.0
    while True:
        trials = _trial_copies(setup, [recipe.plan(Tuning(strength)) for recipe in recipes])
        cost = max(meter.cost(trial.logits) for trial in trials)
        if cost <= allowed or (strength == _LEAST_STRENGTH and cost <= max_cost):
            return Tuning(strength, trials)
        if strength == _LEAST_STRENGTH:
            raise UnsupportedModel(
                f"even at their faintest, the marks in the weights cost {cost:.2g} of this "
                f"model's accuracy, and max_cost is {max_cost:g}; raise it"
            )
        # The cost grows with the square of the strength.
        strength = max(_LEAST_STRENGTH, _SAFETY * strength * math.sqrt(allowed / cost))


def _trial_copies(setup: Setup, plans: Sequence[Plan]) -> list[Outputs]:
    release = KeyedRelease.in_memory(setup.base, plans, TRIAL_KEY, _TRIAL_COPIES)
    trials = []
    with workbench(setup.bench.module) as bench:
        classifier = replace(setup.model, module=bench.module)
        for slot in range(_TRIAL_COPIES):
            copy, _ = release.mark(slot)
            bench.load(copy)
            trials.append(classifier.observe(bench, setup.held_out.inputs))
    return trials
