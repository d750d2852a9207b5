"""Every carrier that `release` offers, by the name that its `carriers` option takes."""

from ml_adapters.pytorch.carriers.feature import FeatureRecipe, HingeFeatureRecipe
from ml_adapters.pytorch.carriers.function import FunctionRecipe
from ml_adapters.pytorch.carriers.recipe import Recipe
from ml_adapters.pytorch.carriers.scale import HingeScaleRecipe, ScaleRecipe
from ml_adapters.pytorch.carriers.spread import SpreadRecipe
from ml_adapters.pytorch.carriers.trigger import TriggerRecipe

# In the order of embedding: training comes first, since it moves every weight.
RECIPES: dict[str, type[Recipe]] = {
    "feature": FeatureRecipe,
    "feature-hinge": HingeFeatureRecipe,
    "trigger": TriggerRecipe,
    "scale-hinge": HingeScaleRecipe,
    "scale": ScaleRecipe,
    "spread": SpreadRecipe,
    "function": FunctionRecipe,
}
