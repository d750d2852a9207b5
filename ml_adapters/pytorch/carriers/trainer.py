"""Issue from a release whose carriers train each copy, and withhold one that costs too much."""

from dataclasses import dataclass, replace
from functools import partial

from ml_adapters.pytorch.carriers.trained import Mark, is_trained, mark_of, read_back, train_marks
from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.cost import Yardstick
from ml_adapters.pytorch.inputs import Examples
from ml_adapters.pytorch.training import Workbench
from tracing.carriers.interface import Embedder, Embedding, Row, Values
from tracing.records.keyed_release import KeyedRelease
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput, UnsupportedModel


def trained_kinds(release: KeyedRelease) -> list[str]:
    return [kind for kind in release.kinds if is_trained(release.carrier(kind))]


@dataclass(frozen=True, repr=False)
class Trainer:
    model: Classifier  # a private copy of the base
    practice: Examples
    held_out: Array
    yardstick: Yardstick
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
        if not trained_kinds(release):
            return None
        practice, held_out = examples.split()
        logits = model.observe(bench, held_out.inputs)[1]
        if not any(carrier.settings.get("hinge") for carrier in release.terms.carriers):
            practice, yardstick = Examples(practice.inputs, None), Yardstick.believing(logits)
        elif held_out.labels is None:
            raise MalformedInput(f"{release.name} trains on the task, so it needs `labels`")
        else:
            yardstick = Yardstick.knowing(logits, held_out.labels)
        return cls(model, practice, held_out.inputs, yardstick, max_cost)

    def embedders(self, release: KeyedRelease, bench: Workbench) -> dict[str, Embedder]:
        """For one copy, made on `bench`. Each collects its mark, and the last trains them all."""
        kinds, model = trained_kinds(release), replace(self.model, module=bench.module)
        marks: list[Mark] = []

        def embed(kind: str, base: Model, row: Row) -> Embedding:
            marks.append(mark_of(bench, release.carrier(kind), row))
            if kind != kinds[-1]:
                return Embedding(base, partial(check, kind))
            bench.load(base)
            labels = None if self.practice.labels is None else bench.tensor(self.practice.labels)
            train_marks(bench, model, marks, bench.tensor(self.practice.inputs), labels)
            return Embedding(bench.state(), partial(check, kind))

        def check(kind: str, copy: Model) -> Values:
            if kind == kinds[0]:
                bench.load(copy)
                self._require_affordable(model.observe(bench, self.held_out)[1])
            return read_back(bench, model, release.carrier(kind), copy)

        return {kind: partial(embed, kind) for kind in kinds}

    def _require_affordable(self, logits: Array) -> None:
        if (cost := self.yardstick.cost(logits)) > self.max_cost:
            raise UnsupportedModel(
                f"training the mark cost up to {cost:.2g} of the model's accuracy, and max_cost is "
                f"{self.max_cost:g}, so the copy was withheld; call open_release with more inputs "
                "or a larger max_cost"
            )
