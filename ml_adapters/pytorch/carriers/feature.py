"""The feature carrier in a live module: trained against its own logits, or as in ZK-Trace."""

from collections.abc import Iterator

from torch import Tensor

from ml_adapters.pytorch.carriers.mark_training import MarkLoss, hinge_loss
from ml_adapters.pytorch.carriers.recipe import SHORT_CODE_COLLUDERS, Recipe, Tuning
from ml_adapters.pytorch.training import Workbench
from tracing.carriers import feature
from tracing.carriers.interface import Fitted, Plan, Row
from tracing.codes import Scheme
from zkcred.arrays import Model, as_array

_LENGTH = 512
_SPARE_FEATURES = 8  # beyond the classes: the mark lies where the output layer does not look


class FeatureRecipe(Recipe):
    kind, trains = "feature", True

    def objections(self) -> Iterator[str]:
        unmarked = self.setup.base_outputs
        live = (unmarked.features.std(axis=0) > 0).sum()
        if self.setup.model.head is None:
            yield "needs outputs that come from a final torch.nn.Linear"
        elif not self.hinge and live < unmarked.logits.shape[1] + _SPARE_FEATURES:
            yield f"needs at least {_SPARE_FEATURES} more live features than classes"

    def plan(self, tuning: Tuning) -> Plan:
        model, probes = self.setup.model, self.setup.training.inputs[:_LENGTH]

        def fit(base: Model, key: bytes, length: int) -> Fitted:
            features = model.observe(self.setup.bench, probes).features
            output_weight = None if self.hinge else as_array(model.layer.weight)
            return feature.fit(key, probes, features, output_weight)

        # The margin certificate speaks of the paper's symmetric score.
        scheme = Scheme(
            len(probes), SHORT_CODE_COLLUDERS, decoders=(("hard", 1), ("soft", 1), ("symmetric", 1))
        )
        return Plan(self.kind, scheme, fit)

    @staticmethod
    def mark_loss(bench: Workbench, carrier: feature.FeatureCarrier, row: Row) -> MarkLoss:
        probes, base, directions = (
            bench.tensor(carrier.arrays[name]) for name in ("probes", "features", "directions")
        )
        directions *= bench.tensor(2.0 * row - 1)[:, None] / carrier.settings.margin

        def loss(features: Tensor, _: Tensor, batch: Tensor) -> Tensor:
            margins = ((features - base[batch]) * directions[batch]).sum(1)
            if carrier.settings.hinge:
                return hinge_loss(margins)
            # Equal margins make an average of copies read as the average of their rows.
            return (margins - 1).square().mean()

        return MarkLoss(probes, loss)


class HingeFeatureRecipe(FeatureRecipe):
    hinge = True
