"""The spread carrier in a live module: the default mark, kept off a marked output layer."""

import glob
from collections.abc import Iterator

from ml_adapters.pytorch.carriers.recipe import TRIAL_KEY, Recipe, Tuning
from tracing.carriers.catalogue import spread_plan
from tracing.carriers.interface import Plan
from tracing.planner import plan_scheme
from zkcred.errors import UnsupportedModel


class SpreadRecipe(Recipe):
    kind, needs_no_data = "spread", True

    def objections(self) -> Iterator[str]:
        plan = self.plan(Tuning())
        try:
            plan.fit(self.setup.base, TRIAL_KEY, plan.scheme.length)
        except UnsupportedModel as error:
            yield f"finds that {error}"

    def plan(self, tuning: Tuning) -> Plan:
        request, model = self.setup.request, self.setup.model
        exclude = list(request.exclude)
        if "function" in request.carriers and model.head is not None:
            exclude.append(glob.escape(model.tensor_name("weight")))
        scheme = plan_scheme(request.capacity, request.colluders)
        return spread_plan(scheme, exclude, tuning.strength, request.parent)
