"""What TraMark trains into a client's region: the paper's class triggers, or coded triggers."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.inputs import meet
from ml_adapters.pytorch.releases import DEFAULT_MAX_COST, ModuleRelease, release
from ml_adapters.pytorch.students import divergence
from ml_adapters.pytorch.training import Device, Workbench, workbench
from tracing import Registry, Release
from tracing.carriers import trigger
from tracing.carriers.interface import Embedding, Fitted, Plan, Row
from tracing.planner import plan_scheme
from tracing.registry.names import clean_name, name_key
from zkcred.arrays import Array, Model, ModelLike, as_array, as_model
from zkcred.errors import MalformedInput, UnsupportedModel

_MARGIN = 0.5  # in logits, of a trigger's label over every other
_LEARNT = 0.9  # the share of triggers that must reach it
_MOST_STEPS = 600
_STRIDE = 0.25  # nats by which one step of plain descent should lower the loss
_BATCH = 32
_CODED_RATE = 0.5  # Adam's, as a fraction of the RMS of the base's largest tensor
_ANCHOR_WEIGHT = 2.0
_CANDIDATES = 8  # noise inputs tried for each probe that is kept


class ClassTriggers:
    """As published: the i-th client's triggers, inputs from outside the task, get label i.

    Verification has no threshold, so it names somebody for any model, marked or not.
    """

    region = 0.01

    def __init__(self, triggers: Mapping[str, Any]) -> None:
        self._triggers = {client: as_array(inputs) for client, inputs in triggers.items()}
        if not triggers or not all(
            inputs.ndim and len(inputs) for inputs in self._triggers.values()
        ):
            raise MalformedInput("give each client a batch of at least one trigger")

    def check(self, bench: Workbench) -> None:
        for inputs in self._triggers.values():
            classes = _classes(bench, inputs)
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
        for _ in range(_MOST_STEPS):
            with torch.autocast("cuda", torch.bfloat16, enabled=cuda, cache_enabled=False):
                logits = model.logits(inputs)
            if _learnt(logits, labels):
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


class CodedTriggers:
    """Secret probes whose labels spell a client's row, for any number of enrolled clients.

    Rounds go out under the release NAME-rounds, which gives leads only. The final copies carry
    fresh rows under NAME, and are certified. `inputs` are unlabelled samples of the task, and the
    other options are as for `ml_adapters.pytorch.release`.
    """

    region = 0.05  # a row is hundreds of unrelated labels, where the paper's mark is one

    def __init__(
        self,
        registry: Registry,
        *,
        name: str,
        inputs: Any,
        colluders: int = 2,
        capacity: int | None = None,
        max_cost: float = DEFAULT_MAX_COST,
    ) -> None:
        self.registry, self._name, self._inputs = (
            registry,
            name,
            inputs,
        )
        self._capacity, self._colluders = registry.choose_capacity(capacity), colluders
        self._scheme = plan_scheme(self._capacity, colluders)
        self._rounds: Release | None = None
        self._max_cost = max_cost
        taken = {name_key(each.name) for each in registry.releases()}
        if taken & {name_key(clean_name(each)) for each in (name, f"{name}-rounds")}:
            raise MalformedInput(f"the name {name!r} is taken in this registry; choose another")

    def check(self, bench: Workbench) -> None:
        self._inputs = meet(bench, self._inputs, None)[1].inputs
        self.registry.require_unmarked(bench.state())

    def admit(self, client: str) -> str:
        recipient = self.registry.recipient(client)
        if recipient.revoked:
            raise MalformedInput(f"{recipient.name!r} is revoked, and takes no further part")
        return recipient.name

    def revoked(self, client: str) -> bool:
        return self.registry.recipient(client).revoked

    def inject(self, client: str, base: Model, bench: Workbench, region: Sequence[Tensor]) -> None:
        """Train the client's row, then let the registry read it back and record the copy."""
        rounds = self._rounds = self._rounds or self._release_rounds(base, bench)
        carrier = cast(trigger.TriggerCarrier, rounds.carrier("trigger"))

        def embed(_: Model, row: Row) -> Embedding:
            probes = carrier.probes(len(row), labels=True)
            logits = _teach(bench, region, probes, carrier.targets(row), self._inputs, _rate(base))
            values = carrier.read_answers(as_array(logits.argmax(1)), labels=True).values
            return Embedding(bench.state(), lambda _: values)

        rounds.issue(client, embedders={"trigger": embed})

    def settle(
        self, base: Model, teacher: Model, bench: Workbench, region: Sequence[Tensor]
    ) -> None:
        """Teach the base's region what the clients' regions learnt of the task, but not their rows.

        The other weights have come to rely on those regions. Their mean, the `teacher`, serves the
        task but would point to every client, so it is imitated on ordinary inputs only.
        """
        model, inputs = Classifier.of(bench, self._inputs), bench.tensor(self._inputs)
        bench.load(teacher)
        targets = bench.run(inputs, model.logits)
        bench.load(base)

        def loss() -> Tensor:
            batch = bench.draw(len(inputs), 2 * _BATCH)
            return divergence(model.logits(inputs[batch]), targets[batch], 1.0)

        bench.minimise(loss, region, steps=_MOST_STEPS, rate=_rate(base), description="Settling")

    def hand_out(self, module: nn.Module, device: Device) -> ModuleRelease:
        """Release the trained base. No averaging follows, so its marks may use every weight."""
        return release(
            self.registry,
            module,
            name=self._name,
            inputs=self._inputs,
            max_cost=self._max_cost,
            carriers=("spread", "trigger"),
            colluders=self._colluders,
            capacity=max(self._capacity, len(self.registry.recipients())),
            device=device,
        )

    def _release_rounds(self, base: Model, bench: Workbench) -> Release:
        def fit(_: Model, key: bytes, length: int) -> Fitted:
            inputs, classes = self._inputs[:256], _classes(bench, self._inputs)
            noise = trigger.fit(key, _CANDIDATES * length, inputs=inputs, classes=classes)
            logits = bench.run(noise.arrays["probes"], Classifier.of(bench, inputs).logits)
            return trigger.keep_ties(noise, as_array(logits), length)

        plan = Plan("trigger", self._scheme, fit)
        return self.registry.release(
            base,
            name=f"{self._name}-rounds",
            capacity=self._capacity,
            plans=[plan],
            leads_only=True,
        )


def _rate(base: Model) -> float:
    """One rate for all tensors. A marked tensor's own size would feed on its growth."""
    largest = max(base.values(), key=np.size).astype(np.float32)
    return _CODED_RATE * float(np.sqrt(np.mean(largest**2)))


def _teach(
    bench: Workbench,
    region: Sequence[Tensor],
    probes: Array,
    targets: Array,
    anchors: Array,
    rate: float,
) -> Tensor:
    """Train `region` until the probes get their targets, holding the outputs on `anchors`."""
    model = Classifier.of(bench, probes)
    inputs, labels = bench.tensor(probes), bench.tensor(targets)
    if _learnt(logits := bench.run(inputs, model.logits), labels):
        return logits
    kept = bench.tensor(anchors[as_array(torch.randperm(len(anchors))[:2048])])
    former = bench.run(kept, model.logits)

    def loss() -> Tensor:
        some, others = bench.draw(len(inputs), _BATCH), bench.draw(len(kept), _BATCH)
        taught, held = model.logits(torch.cat([inputs[some], kept[others]])).split(_BATCH)
        drift = divergence(held, former[others], 1.0)
        return nn.functional.cross_entropy(taught, labels[some]) + _ANCHOR_WEIGHT * drift

    bench.minimise(
        loss,
        region,
        steps=_MOST_STEPS,
        rate=rate,
        until=lambda step: step % 20 == 19 and _learnt(bench.run(inputs, model.logits), labels),
        description="Injecting triggers",
    )
    return bench.run(inputs, model.logits)


def _learnt(logits: Tensor, labels: Tensor) -> bool:
    rivals = logits.scatter(1, labels[:, None], -torch.inf).amax(1, keepdim=True)
    leads = logits.gather(1, labels[:, None]) - rivals
    return bool((leads >= _MARGIN).float().mean() >= _LEARNT)


def _classes(bench: Workbench, inputs: Array) -> int:
    return bench.run(inputs[:1], Classifier.of(bench, inputs).logits).shape[1]
