"""Issue from a release whose carriers train each copy, and withhold one that costs too much."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ml_adapters.pytorch.carriers.catalogue import RECIPES
from ml_adapters.pytorch.carriers.mark_training import MarkLoss, train_marks
from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.cost import CostMeter
from ml_adapters.pytorch.inputs import Examples
from ml_adapters.pytorch.training import Workbench
from tracing.carriers.interface import Carrier, Embedder, Embedding, Readout, Row, Values
from tracing.carriers.probing import ProbedCarrier
from tracing.records.keyed_release import KeyedRelease
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput, UnsupportedModel


def mark_loss(bench: Workbench, release: KeyedRelease, kind: str, row: Row) -> MarkLoss:
    return RECIPES[kind].mark_loss(bench, release.carrier(kind), row)


def read_copy(bench: Workbench, model: Classifier, carrier: Carrier, copy: Model) -> Readout | None:
    """Read one of our own copies: from its answers if the carrier has probes, else its weights."""
    if not isinstance(carrier, ProbedCarrier):
        return carrier.read(copy)
    bench.load(copy)
    return carrier.read_model(partial(model.outputs, bench))


@dataclass(frozen=True, repr=False)
class Trainer:
    model: Classifier  # a private copy of the base
    training: Examples
    held_out: Array
    meter: CostMeter
    max_cost: float

    @classmethod
    def of(
        cls,
        release: KeyedRelease,
        bench: Workbench,
        model: Classifier,
        examples: Examples,
        max_cost: float,
    ) -> "Trainer | None":
        """None if no carrier trains. The bench holds the release's base."""
        if not release.trained_kinds():
            return None
        training, held_out = examples.split()
        logits = model.observe(bench, held_out.inputs).logits
        if not any(carrier.settings.get("hinge") for carrier in release.terms.carriers):
            training, meter = Examples(training.inputs, None), CostMeter.from_confidence(logits)
        elif held_out.labels is None:
            raise MalformedInput(f"{release.name} trains on the task, so it needs `labels`")
        else:
            meter = CostMeter.from_labels(logits, held_out.labels)
        return cls(model, training, held_out.inputs, meter, max_cost)

    def embedders(self, release: KeyedRelease, bench: Workbench) -> dict[str, Embedder]:
        """For one copy, made on `bench`. Each collects its mark, and the last trains them all."""
        kinds, model = release.trained_kinds(), replace(self.model, module=bench.module)
        marks: list[MarkLoss] = []

        def embed(kind: str, base: Model, row: Row) -> Embedding:
            marks.append(mark_loss(bench, release, kind, row))
            if kind != kinds[-1]:
                return Embedding(base, partial(check, kind))
            bench.load(base)
            labels = None if self.training.labels is None else bench.tensor(self.training.labels)
            train_marks(bench, model, marks, bench.tensor(self.training.inputs), labels)
            return Embedding(bench.state(), partial(check, kind))

        def check(kind: str, copy: Model) -> Values:
            if kind == kinds[0]:
                bench.load(copy)
                self._require_affordable(model.observe(bench, self.held_out).logits)
            readout = read_copy(bench, model, release.carrier(kind), copy)
            return readout.values if readout else np.full(release.code(kind).scheme.length, np.nan)

        return {kind: partial(embed, kind) for kind in kinds}

    def _require_affordable(self, logits: Array) -> None:
        if (cost := self.meter.cost(logits)) > self.max_cost:
            raise UnsupportedModel(
                f"training the mark cost up to {cost:.2g} of the model's accuracy, and max_cost is "
                f"{self.max_cost:g}, so the copy was withheld; call open_release with more inputs "
                "or a larger max_cost"
            )
