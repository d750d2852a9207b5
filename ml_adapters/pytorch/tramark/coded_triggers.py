"""Our triggers for TraMark: their labels spell a client's row, so that a finding is certified."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor, nn

from ml_adapters.pytorch.carriers.trigger import trigger_plan
from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.inputs import prepare
from ml_adapters.pytorch.releases import DEFAULT_MAX_COST, ModuleRelease, release
from ml_adapters.pytorch.students import divergence
from ml_adapters.pytorch.training import Device, Workbench
from ml_adapters.pytorch.tramark.class_triggers import MOST_STEPS, are_learnt
from tracing import Registry, Release
from tracing.carriers import trigger
from tracing.carriers.interface import Embedding, Observed, Row
from tracing.federation.lifecycle import final_capacity, find_release, rounds_name
from tracing.planner import plan_scheme
from tracing.registry.names import clean_name, name_key
from tracing.registry.store import RUNS
from zkcred.arrays import Array, Model, as_array
from zkcred.errors import MalformedInput

_BATCH = 32
_CODED_RATE = 0.5  # Adam's, as a fraction of the RMS of the base's largest tensor
_ANCHOR_WEIGHT = 2.0
_CANDIDATES = 8  # noise inputs tried for each probe that is kept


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
        self.registry, self._name, self._inputs = registry, name, inputs
        self._capacity, self._colluders = registry.choose_capacity(capacity), colluders
        self._scheme = plan_scheme(self._capacity, colluders)
        self._rounds = find_release(registry, rounds_name(name))
        self._max_cost = max_cost
        if find_release(registry, name) or (self._rounds and self._rounds.kinds != ["trigger"]):
            raise MalformedInput(f"the name {name!r} is taken in this registry; choose another")

    @property
    def folder(self) -> Path:
        """Where the run is kept. It begins before its releases, so its name alone tells where."""
        label = f"tramark {name_key(clean_name(self._name))}"
        return self.registry.path / RUNS / blake3(label.encode()).hexdigest()

    @property
    def first_marked_base(self) -> Model | None:
        return self._rounds.base if self._rounds else None

    def check(self, bench: Workbench) -> None:
        self._inputs = prepare(bench, self._inputs, None)[1].inputs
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
            probes = carrier.probes(len(row), Observed.LABELS)
            logits = _teach(bench, region, probes, carrier.targets(row), self._inputs, _rate(base))
            values = carrier.read_answers(as_array(logits.argmax(1)), Observed.LABELS).values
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

        bench.minimise(loss, region, steps=MOST_STEPS, rate=_rate(base), description="Settling")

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
            capacity=final_capacity(self.registry, self._capacity),
            device=device,
        )

    def _release_rounds(self, base: Model, bench: Workbench) -> Release:
        plan = trigger_plan(bench, self._inputs, self._scheme, candidates=_CANDIDATES)
        return self.registry.release(
            base,
            name=rounds_name(self._name),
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
    if are_learnt(logits := bench.run(inputs, model.logits), labels):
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
        steps=MOST_STEPS,
        rate=rate,
        until=lambda step: step % 20 == 19 and are_learnt(bench.run(inputs, model.logits), labels),
        description="Injecting triggers",
    )
    return bench.run(inputs, model.logits)
