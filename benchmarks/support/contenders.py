"""ZK-Trace's method and our default, as the product runs them, in the form that a study takes."""

from collections.abc import Mapping
from functools import cached_property

from torch import Tensor, nn

import zkcred
from benchmarks.support.parties import BUDGET, fresh_registry
from benchmarks.support.study import CLIENTS, Method, Study
from ml_adapters import pytorch
from ml_adapters.pytorch.classifier import Classifier, norm_layers
from ml_adapters.pytorch.identity import IdentityLoss
from ml_adapters.pytorch.training import workbench
from tracing import identity_marks
from tracing.budget import DEFAULT_BUDGET
from tracing.carriers import feature, scale
from tracing.carriers.interface import Plan
from tracing.codes import paper_scheme
from tracing.records.finding import Accused
from zkcred.arrays import Model, as_model
from zkcred.errors import UnsupportedModel

PAPER_NOTE = (
    "ZK-Trace here is our implementation of its code, carriers, hinge losses and candidate "
    "threshold, at a capacity of 10 and a budget of 1e-3. Unlike the paper, it reads its carriers "
    "against the base. Our default has a capacity of 1,000 and a budget of 1e-6."
)
IDENTITY_NOTE = (
    "Identity losses are weighted so that a client covers about one margin in a round. Our "
    "networks' scales lie near 1 and the paper's near 0.1, so its margin of 1 has more to overcome."
)

_ANY_COST = 0.99  # the paper withholds no copy for what it costs


class Contender(Method):
    """Identity marks in the shared model, and a registry that issues and traces its copies."""

    marking = identity_marks.DEFAULT
    budget = DEFAULT_BUDGET

    def __init__(self, study: Study, clients: int = CLIENTS) -> None:
        super().__init__(study, clients)
        self.registry, self.names = study.enter_context(fresh_registry(clients))
        self.keys = {name: zkcred.SecretKey.generate().public_key for name in self.names}
        self._losses: dict[int, IdentityLoss] = {}

    def penalty(self, client: int, module: nn.Module) -> Tensor:
        if client not in self._losses:
            weight = self.marking.margin / identity_marks.DEFAULT.margin
            key = self.keys[self.names[client]]
            self._losses[client] = IdentityLoss(module, key, self.marking, weight=weight)
        return self._losses[client]()

    def identities(self, suspect: Model) -> tuple[float, float]:
        """The share of clients that are attributed, and of their bits that are right."""
        readings = identity_marks.attribute(suspect, self.keys, self.marking)
        attributed = sum(reading.nearest == name for name, reading in readings.items())
        wrong = sum(reading.distance for reading in readings.values()) / self.marking.length
        return attributed / self.clients, 1 - wrong / self.clients

    def mark(self, suspect: Model) -> float:
        return self.identities(suspect)[0]

    @cached_property
    def release(self) -> pytorch.ModuleRelease:
        return pytorch.ModuleRelease(self.registry.release(self.state, name="v1"))

    def copy(self, client: int) -> Model:
        return as_model(self.release.issue(self.names[client]))

    def accused(self, suspect: Model) -> tuple[Accused, ...]:
        """Who is certified, on either tail: nobody, if no carrier can read the suspect."""
        module = self.study.module(suspect)
        try:
            return pytorch.trace(self.registry, module, budget=self.budget).accused
        except UnsupportedModel:
            return ()

    def named(self, suspect: Model) -> set[int]:
        return {self.names.index(entry.name) for entry in self.accused(suspect)}


class OursByLoss(Contender):
    label = "ours, the clients' loss alone"


class Ours(Contender):
    """The server imprints the identity marks after each round; copies carry the spread mark."""

    label = "our default"
    penalty = Method.penalty

    def __init__(self, study: Study, clients: int = CLIENTS) -> None:
        super().__init__(study, clients)
        self.state = identity_marks.imprint(self.state, list(self.keys.values()))

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        super().fold(round_, replies, sizes)
        self.state = identity_marks.imprint(self.state, list(self.keys.values()))


class Paper(Contender):
    """Each copy is trained towards its row: 512 bits in the scales, and 2,048 in the features."""

    label = "ZK-Trace here"
    marking = identity_marks.PAPER
    budget = BUDGET
    kinds: tuple[str, ...] = ("feature", "scale")

    @cached_property
    def release(self) -> pytorch.ModuleRelease:
        module, pool = self.study.module(self.state), self.study.pool
        probes = self.study.data.train.x[:2048]
        with workbench(module) as bench:
            features = Classifier.of(bench, probes).observe(bench, probes)[0]
        names = list(norm_layers(module))
        plans = [
            Plan(
                "feature",
                paper_scheme(len(probes), 3),
                lambda _, key, __: feature.fit(key, probes, features, None),
            ),
            Plan(
                "scale",
                paper_scheme(512, 2),
                lambda base, _, length: scale.fit(base, length, names, hinge=True),
            ),
        ]
        chosen = [plan for plan in plans if plan.kind in self.kinds]
        self.registry.release(self.state, name="v1", capacity=self.clients, plans=chosen)
        return pytorch.open_release(
            self.registry, module, name="v1", inputs=pool.x, labels=pool.y, max_cost=_ANY_COST
        )


class PaperWeights(Paper):
    label = "ZK-Trace here, weight carrier"
    kinds = ("scale",)


class PaperFeatures(Paper):
    label = "ZK-Trace here, feature carrier"
    kinds = ("feature",)
