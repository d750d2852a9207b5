"""The loop that trains marks into a copy, while the copy keeps its task."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.students import BATCH, divergence
from ml_adapters.pytorch.training import Workbench

STEPS = 400

_RATE = 0.02
_PROBE_BATCH = 64
_ANCHOR_TEMPERATURE = 2.0
_SHIFT = 2  # pixels
_PAPER_WEIGHT = 6.0  # ZK-Trace's lambda


@dataclass(frozen=True)
class MarkLoss:
    """One carrier's part of the loss, given the features and logits of `probes[batch]`."""

    probes: Tensor | None
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]


def hinge_loss(margins: Tensor) -> Tensor:
    """ZK-Trace's (lambda / n) sum_j max(0, mu - (2 x_j - 1) m_j), with m in units of mu."""
    return _PAPER_WEIGHT * (1 - margins).relu().mean()


def train_marks(
    bench: Workbench,
    model: Classifier,
    marks: Sequence[MarkLoss],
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
        outputs = model.both(torch.cat([anchors, *probes]))
        features, logits = (part.split([BATCH, *map(len, picks)]) for part in outputs)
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
