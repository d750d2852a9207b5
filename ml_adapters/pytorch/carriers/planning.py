"""Turn the names of carriers into plans for one module, or give every reason why it is unfit."""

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

_TRIALS = 8
_WEIGHT_MARKS_SHARE = 1 / 3  # of the cost, if other carriers need the rest
_FAINTEST = 0.25  # of their usual strength


def check_request(request: Request) -> None:
    """Refuse options that no module could satisfy."""
    recipes = [RECIPES[name] for name in request.carriers if name in RECIPES]
    kinds = {recipe.kind for recipe in recipes}
    if not kinds or len(kinds) < len(request.carriers):
        raise MalformedInput(
            f"`carriers` takes one or more of {', '.join(RECIPES)}, and each in one form only"
        )
    if "function" in kinds and any(recipe.trains for recipe in recipes):
        raise MalformedInput(
            "the function carrier is read against the base's features, which training moves; "
            "stack it on spread or scale only"
        )
    if type(request.students) is not int or request.students < 0:
        raise MalformedInput(f"`students` is a whole number from 0, not {request.students!r}")


def make_plans(setup: Setup) -> list[Plan]:
    recipes = {
        name: make(setup) for name, make in RECIPES.items() if name in setup.request.carriers
    }
    if reasons := _objections(setup, recipes):
        raise UnsupportedModel(f"this module cannot be released: {'; '.join(reasons)}")
    tuning = _tune(setup, [recipe for recipe in recipes.values() if recipe.needs_no_data])
    return [recipe.plan(tuning) for recipe in recipes.values()]


def _objections(setup: Setup, recipes: dict[str, Recipe]) -> list[str]:
    if not all(np.isfinite(values).all() for values in setup.unmarked):
        return ["its outputs are not finite on these inputs"]
    reasons = []
    for name, recipe in recipes.items():
        if recipe.hinge and setup.training.labels is None:
            reasons.append(f"the {name} carrier trains on the task, so it needs `labels`")
        reasons += [f"the {name} carrier {reason}" for reason in recipe.objections()]
    return reasons


def _tune(setup: Setup, recipes: Sequence[Recipe]) -> Tuning:
    """Turn the marks that need no data down, until they leave the others a share of the cost."""
    if not recipes:
        return Tuning(trials=[setup.unmarked] * _TRIALS)
    max_cost, alone = setup.request.max_cost, len(recipes) == len(setup.request.carriers)
    allowed = max_cost if alone else max_cost * _WEIGHT_MARKS_SHARE
    meter, strength = CostMeter.from_confidence(setup.unmarked.logits), 1.0
    while True:
        trials = _trial_copies(setup, [recipe.plan(Tuning(strength)) for recipe in recipes])
        cost = max(meter.cost(trial.logits) for trial in trials)
        if cost <= allowed or (strength == _FAINTEST and cost <= max_cost):
            return Tuning(strength, trials)
        if strength == _FAINTEST:
            raise UnsupportedModel(
                f"even at their faintest, the marks in the weights cost {cost:.2g} of this "
                f"model's accuracy, and max_cost is {max_cost:g}; raise it"
            )
        # The cost grows with the square of the strength.
        strength = max(_FAINTEST, 0.9 * strength * math.sqrt(allowed / cost))


def _trial_copies(setup: Setup, plans: Sequence[Plan]) -> list[Outputs]:
    release, trials = KeyedRelease.in_memory(setup.base, plans, TRIAL_KEY, _TRIALS), []
    with workbench(setup.bench.module) as bench:
        model = replace(setup.model, module=bench.module)
        for slot in range(_TRIALS):
            bench.load(release.mark(slot)[0])
            trials.append(model.observe(bench, setup.held_out.inputs))
    return trials
