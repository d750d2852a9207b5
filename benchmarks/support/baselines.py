"""Our own small reimplementations of the methods that ZK-Trace and TraMark compare with.

None is its authors' code or tuning. Each says what it `simplifies`, and what its `metric` is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.support import networks
from benchmarks.support.data import Split
from benchmarks.support.federated import state_of
from benchmarks.support.study import CLIENTS, Method, Study, balanced
from ml_adapters.pytorch.classifier import Classifier, norm_layers
from zkcred.arrays import Model

_HINGE_WEIGHT = 5.0  # with a margin of 0.5, a client covers about one margin in a round
_MARGIN = 0.5
_TRIGGERS = 100
_MOST_STEPS = 100
_DIFFERENCE_SET = (1, 5, 11, 24, 25, 27)  # its shifts modulo 31 are a (31, 6, 1) design


def scales_of(module: nn.Module) -> Tensor:
    return torch.cat([layer.weight for layer in norm_layers(module).values()])


@dataclass(frozen=True)
class Signs:
    """Random bits, each the sign of the BatchNorm scales along a random unit direction."""

    directions: Tensor  # already multiplied by the signs that they should give

    def margins(self, module: nn.Module) -> Tensor:
        return self.directions @ scales_of(module)

    def hinge(self, module: nn.Module) -> Tensor:
        return (_MARGIN - self.margins(module)).relu().sum()

    def agreement(self, module: nn.Module) -> float:
        return float((self.margins(module) > 0).float().mean())


class Baseline(Method):
    simplifies: str
    metric: str | None = None

    def __init__(self, study: Study, clients: int = CLIENTS) -> None:
        super().__init__(study, clients)
        self._random = np.random.default_rng([study.seed, *self.label.encode()])
        self._draw()

    def _draw(self) -> None:
        """Choose the method's secrets."""

    def _normal(self, *shape: int) -> Tensor:
        values = self._random.standard_normal(shape, np.float32)
        return torch.as_tensor(values, device=self.study.device)

    def _signs(self, bits: int) -> Signs:
        size = len(scales_of(self.study.module(self.state)))
        return Signs(self._normal(bits, size) / size**0.5)

    def _patterns(self, labels: Tensor) -> Tensor:
        """Noise, over which all inputs of one label share a pattern of 8 by 8 blocks."""
        channels, *sides = self.study.data.shape
        blocks = self._normal(int(labels.max()) + 1, channels, 8, 8)[labels]
        return nn.functional.interpolate(blocks, sides) + self._normal(
            len(labels), channels, *sides
        )


def _descend(module: nn.Module, loss: Callable[[], Tensor | None], rate: float) -> Model:
    """Plain descent until `loss` gives None. BatchNorm's statistics stay as they are."""
    optimizer = torch.optim.SGD(module.eval().parameters(), rate)
    for _ in range(_MOST_STEPS):
        if (value := loss()) is None:
            break
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    return state_of(module)


class FedIPR(Baseline):
    """Li, Fan, Gu, Li and Yang, 2023: each client trains its own bits into the scales."""

    label = "FedIPR"
    simplifies = "64 bits for each client, and none of its backdoor triggers"
    metric = "share of the clients' bits that are right"

    def _draw(self) -> None:
        self._marks = [self._signs(64) for _ in range(self.clients)]

    def penalty(self, client: int, module: nn.Module) -> Tensor:
        return _HINGE_WEIGHT * self._marks[client].hinge(module)

    def mark(self, suspect: Model) -> float:
        module = self.study.module(suspect)
        return float(np.mean([mark.agreement(module) for mark in self._marks]))


class FedZKP(FedIPR):
    """Yang and others, 2023: all clients train one word into the scales."""

    label = "FedZKP"
    simplifies = "256 random bits stand for the hash of the credentials, and no proof is run"
    metric = "share of the group's bits that are right"

    def _draw(self) -> None:
        self._marks = [self._signs(256)] * self.clients


class Waffle(Baseline):
    """Tekgul, Xia, Marchal and Asokan, 2021: the server retrains each aggregate on triggers."""

    label = "WAFFLE"
    simplifies = "patterns are random blocks, training is in full batches, and BatchNorm is frozen"
    metric = "accuracy on the triggers"

    def _draw(self) -> None:
        self._labels = torch.arange(_TRIGGERS, device=self.study.device) % self.study.data.classes
        self._triggers = self._patterns(self._labels)

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        super().fold(round_, replies, sizes)
        module = self.study.module(self.state)

        def loss() -> Tensor | None:
            logits = module(self._triggers)
            learnt = (logits.argmax(1) == self._labels).float().mean() >= 0.98
            return None if learnt else nn.functional.cross_entropy(logits, self._labels)

        self.state = _descend(module, loss, 1e-3)

    def mark(self, suspect: Model) -> float:
        triggers = Split(self._triggers.cpu().numpy(), self._labels.cpu().numpy())
        return networks.accuracy(self.study.module(suspect), triggers, self.study.device) / 100


class FedTracker(Waffle):
    """Shao and others, 2025: triggers for the group, and 128 bits in each client's scales."""

    label = "FedTracker"
    simplifies = "WAFFLE's triggers, with no gradient projection; random codes, with no search"

    def _draw(self) -> None:
        super()._draw()
        self._marks = [self._signs(128) for _ in range(self.clients)]

    def send(self, round_: int, client: int) -> Model:
        return self.copy(client)

    def copy(self, client: int) -> Model:
        module = self.study.module(self.state)
        return _descend(module, lambda: self._marks[client].hinge(module) or None, 0.1)

    @torch.no_grad()
    def named(self, suspect: Model) -> set[int]:
        """The best clipped-margin similarity. It has no threshold, so it always names someone."""
        module = self.study.module(suspect)
        scores = [mark.margins(module).clamp(max=_MARGIN).sum() for mark in self._marks]
        return {int(torch.stack(scores).argmax())}


class Duw(Baseline):
    """Yu and others, 2023: a secret decoder maps a copy's features on triggers to its client."""

    label = "DUW"
    simplifies = (
        "a client's key is a faint pattern over shared noise, with no trained encoder, and "
        "injection trains only the last BatchNorm layer"
    )

    def _draw(self) -> None:
        self._owners = torch.arange(self.clients, device=self.study.device).repeat_interleave(16)
        shared = self._normal(16, *self.study.data.shape).repeat(self.clients, 1, 1, 1)
        self._triggers = shared + 0.05 * self._patterns(self._owners)
        width = self._classifier(self.state).layer.in_features
        self._decoder = self._normal(width, 10 * self.clients) / width**0.5

    def _classifier(self, state: Model) -> Classifier:
        module = self.study.module(state)
        return Classifier(module, list(dict(module.named_modules()))[-1])

    def send(self, round_: int, client: int) -> Model:
        return self.copy(client)

    def copy(self, client: int) -> Model:
        model, own = self._classifier(self.state), self._owners == client
        # With the first layers free too, injection cost our small networks half their accuracy.
        model.module.requires_grad_(False)
        list(norm_layers(model.module).values())[-1].requires_grad_()

        def loss() -> Tensor | None:
            logits = model.both(self._triggers[own])[0] @ self._decoder
            value = nn.functional.cross_entropy(logits, self._owners[own])
            return value if value > 0.1 else None

        return _descend(model.module, loss, 1)

    @torch.no_grad()
    def named(self, suspect: Model) -> set[int]:
        """The client with the most triggers decoded to it, if that is most of them."""
        decoded = (self._classifier(suspect).both(self._triggers)[0] @ self._decoder).argmax(1)
        rates = (decoded == self._owners).float().view(self.clients, -1).mean(1)
        return {int(rates.argmax())} if rates.max() > 0.5 else set()


class DeepMarks(Baseline):
    """Chen and others, 2019: each copy is fine-tuned towards a word of a (31, 6, 1) AND code."""

    label = "DeepMarks"
    simplifies = "the word lies in the BatchNorm scales, as in ZK-Trace's comparison"

    def _draw(self) -> None:
        self._directions = self._signs(31).directions
        self._blocks = [{(p + c) % 31 for p in _DIFFERENCE_SET} for c in range(self.clients)]

    def copy(self, client: int) -> Model:
        word = torch.ones(31, device=self.study.device)
        word[list(self._blocks[client])] = -1
        module = self.study.module(self.state)
        networks.train(
            module,
            balanced(self.study.data.train, 2000, self._random),
            epochs=2,
            device=self.study.device,
            optimizer=torch.optim.SGD(module.parameters(), 1e-3, 0.9),
            penalty=lambda _: 10 * (self._directions @ scales_of(module) - word).square().sum(),
        )
        return state_of(module)

    @torch.no_grad()
    def named(self, suspect: Model) -> set[int]:
        """All whose words fit the one that is read, provided that together they explain it."""
        values = self._directions @ scales_of(self.study.module(suspect))
        zeros = set((values < 0.85).nonzero().ravel().tolist())
        fitting = {client for client, block in enumerate(self._blocks) if block <= zeros}
        return fitting if set().union(*(self._blocks[c] for c in fitting)) == zeros else set()


BASELINES: tuple[type[Baseline], ...] = (FedIPR, FedZKP, FedTracker, Waffle, Duw, DeepMarks)
