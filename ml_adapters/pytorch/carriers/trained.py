"""Training a row into a copy: the feature carrier, coded triggers, and the paper's hinge losses."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.students import BATCH, divergence
from ml_adapters.pytorch.training import Workbench
from tracing.carriers import trigger
from tracing.carriers.feature import FeatureCarrier
from tracing.carriers.interface import Carrier, Row, Values
from tracing.carriers.scale import ScaleCarrier
from tracing.carriers.trigger import TriggerCarrier
from zkcred.arrays import Model

STEPS = 400

_RATE = 0.02
_PROBE_BATCH = 64
_PAPER_WEIGHT = 6.0  # its lambda
_FEATURE_WEIGHT = 1.0
_TRIGGER_WEIGHT = 0.08
_ANCHOR_TEMPERATURE = 2.0
_SHIFT = 2  # pixels


@dataclass(frozen=True)
class Mark:
    """One carrier's part of the loss, given the features and logits of `probes[batch]`."""

    probes: Tensor | None
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]


def norm_layers(module: nn.Module) -> dict[str, Any]:
    """The BatchNorm layers that have scales, by the name of those in the state dict."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return {
        f"{name}.weight": layer
        for name, layer in module.named_modules()
        if isinstance(layer, kinds) and layer.affine
    }


def is_trained(carrier: Carrier) -> bool:
    if isinstance(carrier, ScaleCarrier):
        return carrier.settings.hinge
    return isinstance(carrier, FeatureCarrier | TriggerCarrier)


def read_back(bench: Workbench, model: Classifier, carrier: Carrier, copy: Model) -> Values:
    """Read a trained carrier from `copy`, which the bench holds."""
    if isinstance(carrier, ScaleCarrier):
        return carrier.read_back(copy)
    assert isinstance(carrier, FeatureCarrier | TriggerCarrier)
    labels = isinstance(carrier, TriggerCarrier)
    features, logits = model.observe(bench, carrier.probes(carrier.probing.probes, labels))
    return carrier.read_answers(logits if labels else features, labels).values


def mark_of(bench: Workbench, carrier: Carrier, row: Row) -> Mark:
    """The loss that draws the bench's module towards `row` on a trained carrier."""
    if isinstance(carrier, TriggerCarrier):
        return _trigger_mark(bench, carrier, row)
    signs = bench.tensor(2.0 * row - 1)
    if isinstance(carrier, FeatureCarrier):
        return _feature_mark(bench, carrier, signs)
    assert isinstance(carrier, ScaleCarrier)
    return _scale_mark(bench, carrier, signs)


def _hinge(margins: Tensor) -> Tensor:
    """ZK-Trace's (lambda / n) sum_j max(0, mu - (2 x_j - 1) m_j), with m in units of mu."""
    return _PAPER_WEIGHT * (1 - margins).relu().mean()


def _scale_mark(bench: Workbench, carrier: ScaleCarrier, signs: Tensor) -> Mark:
    layers: list[Tensor] = [bench.module.get_parameter(name) for name in carrier.settings.names]
    base, directions = (
        bench.tensor(carrier.scales),
        bench.tensor(carrier.directions / carrier.units),
    )
    return Mark(None, lambda *_: _hinge(signs * (directions * (torch.cat(layers) - base)).sum(1)))


def _feature_mark(bench: Workbench, carrier: FeatureCarrier, signs: Tensor) -> Mark:
    probes, base, directions = (
        bench.tensor(carrier.arrays[name]) for name in ("probes", "features", "directions")
    )
    directions *= signs[:, None] / carrier.settings.margin

    def loss(features: Tensor, _: Tensor, batch: Tensor) -> Tensor:
        margins = ((features - base[batch]) * directions[batch]).sum(1)
        if carrier.settings.hinge:
            return _hinge(margins)
        # Equal margins make an average of copies read as the average of their rows.
        return _FEATURE_WEIGHT * (margins - 1).square().mean()

    return Mark(probes, loss)


def _trigger_mark(bench: Workbench, carrier: TriggerCarrier, row: Row) -> Mark:
    chosen, other = (bench.tensor(carrier.targets(bits))[:, None] for bits in (row, 1 - row))

    def loss(_: Tensor, logits: Tensor, batch: Tensor) -> Tensor:
        behind = trigger.MARGIN + logits - logits.gather(1, chosen[batch])
        # A probe's other label stays second, so an average of copies still answers with one of two.
        strays = logits - logits.gather(1, other[batch])
        shortfall = (behind.relu() + strays.relu()).scatter(1, chosen[batch], 0)
        return _TRIGGER_WEIGHT * shortfall.sum(1).mean()

    return Mark(bench.tensor(carrier.probes(len(row), labels=True)), loss)


def train_marks(
    bench: Workbench,
    model: Classifier,
    marks: Sequence[Mark],
    inputs: Tensor,
    labels: Tensor | None,
    steps: int = STEPS,
    until: Callable[[int], bool] | None = None,
) -> None:
    """Train all `marks` at once, so that none undoes another, while the model keeps its task.

    With `labels`, the task is the paper's cross-entropy. Without, the head is frozen and the model
    is held to its own former logits, on varied `inputs` so that it cannot learn those by heart.
    The module stays in eval mode: probes must not move BatchNorm's statistics.
    """
    former = replace(model, module=copy.deepcopy(model.module))
    frozen = set(model.layer.parameters()) if labels is None and model.head else set()

    def loss() -> Tensor:
        batch = bench.draw(len(inputs), BATCH)
        anchors = inputs[batch] if labels is not None else _varied(inputs[batch])
        picks = [
            batch[:0] if mark.probes is None else bench.draw(len(mark.probes), _PROBE_BATCH)
            for mark in marks
        ]
        probes = [
            m.probes[pick] for m, pick in zip(marks, picks, strict=True) if m.probes is not None
        ]
        features, logits = (
            part.split([BATCH, *map(len, picks)])
            for part in model.both(torch.cat([anchors, *probes]))
        )
        if labels is not None:
            total = nn.functional.cross_entropy(logits[0], labels[batch])
        else:
            with torch.no_grad():
                targets = former.logits(anchors)
            total = divergence(logits[0], targets, _ANCHOR_TEMPERATURE)
        for mark, *seen in zip(marks, features[1:], logits[1:], picks, strict=True):
            total = total + mark.loss(*seen)
        return total

    trained = [parameter for parameter in model.module.parameters() if parameter not in frozen]
    bench.minimise(
        loss,
        trained,
        steps=steps,
        rate=_RATE,
        relative=True,
        until=until,
        description="Training the mark",
    )


def _varied(batch: Tensor) -> Tensor:
    """Move each input part of the way to its neighbour; shift images, and mirror half of them.

    None of this need keep an input's class, since the targets are the model's own logits.
    """
    if not batch.is_floating_point():
        return batch
    if batch.ndim == 4:
        half, shifts = len(batch) // 2, torch.randint(-_SHIFT, _SHIFT + 1, (2,)).tolist()
        batch = torch.cat([batch[:half], batch[half:].flip(3)]).roll(shifts, (2, 3))
    shares = torch.rand(len(batch), *[1] * (batch.ndim - 1), device=batch.device) ** 2 / 2
    return batch.lerp(batch.roll(1, 0), shares)
