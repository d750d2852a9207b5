"""The scale carrier in a live module: computed in closed form, or trained as in ZK-Trace."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ml_adapters.pytorch.carriers.mark_training import MarkLoss, hinge_loss
from ml_adapters.pytorch.carriers.recipe import SHORT_CODE_COLLUDERS, Recipe, Tuning
from ml_adapters.pytorch.classifier import norm_layers
from ml_adapters.pytorch.training import Workbench
from tracing.carriers import scale
from tracing.carriers.interface import Fitted, Plan, Row
from tracing.codes import default_scheme
from zkcred.arrays import Model

_LENGTH = 512
_FEWEST_SCALES = 128  # one for each position of the shortest code that resists colluders


class ScaleRecipe(Recipe):
    kind, needs_no_data = "scale", True

    def objections(self) -> Iterator[str]:
        if self._count() < _FEWEST_SCALES:
            yield f"needs {_FEWEST_SCALES} BatchNorm scales, and there are {self._count()}"

    def plan(self, tuning: Tuning) -> Plan:
        def fit(base: Model, key: bytes, length: int) -> Fitted:
            names = list(norm_layers(self.setup.bench.module))
            return scale.fit(base, length, names, hinge=self.hinge, strength=tuning.strength)

        scheme = default_scheme(min(_LENGTH, self._count()), SHORT_CODE_COLLUDERS)
        return Plan(self.kind, scheme, fit)

    @staticmethod
    def mark_loss(bench: Workbench, carrier: scale.ScaleCarrier, row: Row) -> MarkLoss:
        layers: list[Tensor] = [bench.module.get_parameter(name) for name in carrier.settings.names]
        base, signs = bench.tensor(carrier.base_scales), bench.tensor(2.0 * row - 1)
        directions = bench.tensor(carrier.directions / carrier.units)

        def loss(*_: Tensor) -> Tensor:
            return hinge_loss(signs * (directions * (torch.cat(layers) - base)).sum(1))

        return MarkLoss(None, loss)

    def _count(self) -> int:
        layers = norm_layers(self.setup.bench.module).values()
        return sum(layer.weight.numel() for layer in layers if layer.weight.any())


class HingeScaleRecipe(ScaleRecipe):
    trains, hinge, needs_no_data = True, True, False
