"""ZK-Trace's insiders, who know a trained carrier's directions and their own row.

The paper's directions are public. Ours are keyed, so these attacks need the operator's release:
they show what a leak of the carrier's key would allow.
"""

from typing import Any, Literal

import torch
from torch import nn

from ml_adapters.pytorch.carriers.mark_training import STEPS, train_marks
from ml_adapters.pytorch.carriers.trainer import mark_loss
from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.training import Device, workbench
from tracing import Release
from tracing.carriers.interface import Row
from zkcred.arrays import as_array
from zkcred.errors import UnsupportedModel

_FLIPPED = {"negate": 1.0, "randomise": 0.5, "both": 0.75}  # "both" treats half the row each way


def rewrite_row(
    release: Release,
    name: str,
    copy: nn.Module,
    inputs: Any,
    *,
    strategy: Literal["negate", "randomise", "both"] = "negate",
    radius: float | None = None,
    steps: int = STEPS,
    device: Device = None,
    seed: int = 0,
) -> nn.Module:
    """Train `name`'s copy towards another row, on the scale, feature and trigger carriers.

    With a `radius` this is projected gradient descent on the bits: no weight moves further than
    that many times its tensor's RMS.
    """
    kinds = [kind for kind in release.kinds if kind in ("scale", "feature", "trigger")]
    if not kinds:
        raise UnsupportedModel(f"{release.name} has no scale, feature or trigger carrier")
    slot = release.admit(name).slot
    with workbench(copy, device=device, seed=seed) as bench:

        def wanted(kind: str) -> Row:
            row = release.code(kind).row(slot)
            return row ^ as_array(torch.rand(len(row)) < _FLIPPED[strategy])

        marks = [mark_loss(bench, release, kind, wanted(kind)) for kind in kinds]
        starts = [(weight, weight.detach().clone()) for weight in bench.module.parameters()]

        def project(_: int = 0) -> bool:
            if radius is not None:
                for weight, start in starts:
                    reach = start.square().mean().sqrt() * radius
                    weight.data.clamp_(start - reach, start + reach)
            return False

        model = Classifier.of(bench, inputs)
        train_marks(bench, model, marks, bench.tensor(inputs), None, steps, until=project)
        project()
        return bench.module
