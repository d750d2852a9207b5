"""TraMark's triggers as published: each client's inputs are trained to one class of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.training import Device, Workbench, workbench
from zkcred.arrays import Model, ModelLike, as_array, as_model
from zkcred.errors import MalformedInput, UnsupportedModel

MOST_STEPS = 600

_MARGIN = 0.5  # in logits, of a trigger's label over every other
_LEARNT = 0.9  # the share of triggers that must reach it
_STRIDE = 0.25  # nats by which one step of plain descent should lower the loss


class ClassTriggers:
    """As published: the i-th client's triggers, inputs from outside the task, get label i.

    Verification has no threshold, so it names somebody for any model, marked or not.
    """

    region = 0.01

    def __init__(self, triggers: Mapping[str, Any]) -> None:
        self._triggers = {client: as_array(inputs) for client, inputs in triggers.items()}
        if not triggers or not all(each.ndim and len(each) for each in self._triggers.values()):
            raise MalformedInput("give each client a batch of at least one trigger")

    def check(self, bench: Workbench) -> None:
        for inputs in self._triggers.values():
            classes = Classifier.of(bench, inputs).observe(bench, inputs[:1]).logits.shape[1]
        if len(self._triggers) > classes:
            raise UnsupportedModel(
                f"class triggers serve one client for each class, so {classes} and not "
                f"{len(self._triggers)}; use CodedTriggers"
            )

    def admit(self, client: str) -> str:
        if client not in self._triggers:
            raise MalformedInput(f"{client!r} has no triggers, so gets no model")
        return client

    def revoked(self, client: str) -> bool:
        return False

    def inject(self, client: str, base: Model, bench: Workbench, region: Sequence[Tensor]) -> None:
        """Descend on cross-entropy until the margin is reached.

        The paper fixes a rate and a number of steps, which marks one model too weakly and damages
        the next. Each step here is the shortest that lowers the loss by a fixed amount.
        """
        inputs = bench.tensor(self._triggers[client])
        labels = torch.full((len(inputs),), list(self._triggers).index(client), device=bench.device)
        model, cuda = Classifier.of(bench, inputs), bench.device.type == "cuda"
        for _ in range(MOST_STEPS):
            with torch.autocast("cuda", torch.bfloat16, enabled=cuda, cache_enabled=False):
                logits = model.logits(inputs)
            if are_learnt(logits, labels):
                return
            loss = nn.functional.cross_entropy(logits, labels)
            slopes = torch.autograd.grad(loss, region, materialize_grads=True)
            with torch.no_grad():
                rate = loss.clamp(max=_STRIDE) / sum(slope.square().sum() for slope in slopes)
                for tensor, slope in zip(region, slopes, strict=True):
                    tensor -= rate * slope
        raise UnsupportedModel(
            f"the region cannot learn the triggers of {client!r}, so its model was withheld; "
            "raise the region"
        )

    def accuracies(
        self, module: nn.Module, state: ModelLike, *, device: Device = None
    ) -> dict[str, float]:
        """For each client, the share of its triggers to which these weights give its label."""
        with workbench(module, as_model(state), device=device) as bench:
            model = Classifier.of(bench, next(iter(self._triggers.values())))
            return {
                client: float((bench.run(inputs, model.logits).argmax(1) == label).float().mean())
                for label, (client, inputs) in enumerate(self._triggers.items())
            }

    def verification_rate(
        self, module: nn.Module, copies: Mapping[str, ModelLike], *, device: Device = None
    ) -> float:
        """The share of `copies` on which the owner's triggers score above every other client's."""
        verified = 0
        for client, copy in copies.items():
            scores = self.accuracies(module, copy, device=device)
            verified += scores.pop(self.admit(client)) > max(scores.values(), default=0)
        return verified / len(copies)


def are_learnt(logits: Tensor, labels: Tensor) -> bool:
    rivals = logits.scatter(1, labels[:, None], -torch.inf).amax(1, keepdim=True)
    leads = logits.gather(1, labels[:, None]) - rivals
    return bool((leads >= _MARGIN).float().mean() >= _LEARNT)
