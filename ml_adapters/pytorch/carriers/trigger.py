"""Coded triggers in a live module: choose the secret inputs, and train their labels in."""

from collections.abc import Iterator

from torch import Tensor

from ml_adapters.pytorch.carriers.mark_training import MarkLoss
from ml_adapters.pytorch.carriers.recipe import SHORT_CODE_COLLUDERS, Recipe, Tuning
from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.training import Workbench
from tracing.carriers import trigger
from tracing.carriers.interface import Fitted, Plan, Row
from tracing.codes import Scheme, default_scheme
from zkcred.arrays import Array, Model

_LENGTH = 256
_SAMPLE = 256  # inputs that set the range of the noise
_WEIGHT = 0.08  # in the loss


class TriggerRecipe(Recipe):
    kind, trains = "trigger", True

    def objections(self) -> Iterator[str]:
        if self.setup.training.inputs.dtype.kind != "f":
            yield "needs floating-point inputs"

    def plan(self, tuning: Tuning) -> Plan:
        scheme = default_scheme(_LENGTH, SHORT_CODE_COLLUDERS)
        return trigger_plan(self.setup.bench, self.setup.training.inputs, scheme, candidates=4)

    @staticmethod
    def mark_loss(bench: Workbench, carrier: trigger.TriggerCarrier, row: Row) -> MarkLoss:
        chosen, other = (bench.tensor(carrier.targets(bits))[:, None] for bits in (row, 1 - row))

        def loss(_: Tensor, logits: Tensor, batch: Tensor) -> Tensor:
            behind = trigger.MARGIN + logits - logits.gather(1, chosen[batch])
            # A probe's other label stays second, so an average of copies gives one of the two.
            strays = logits - logits.gather(1, other[batch])
            shortfall = (behind.relu() + strays.relu()).scatter(1, chosen[batch], 0)
            return _WEIGHT * shortfall.sum(1).mean()

        return MarkLoss(bench.tensor(carrier.arrays["probes"]), loss)


def trigger_plan(bench: Workbench, inputs: Array, scheme: Scheme, *, candidates: int) -> Plan:
    """Triggers for the bench's module. `candidates` are tried for each one that is kept."""

    def logits_of(noise: Array) -> Array:
        return Classifier.of(bench, inputs).observe(bench, noise).logits

    def fit(base: Model, key: bytes, length: int) -> Fitted:
        sample = inputs[:_SAMPLE]
        return trigger.fit(key, length, inputs=sample, logits_of=logits_of, candidates=candidates)

    return Plan("trigger", scheme, fit)
