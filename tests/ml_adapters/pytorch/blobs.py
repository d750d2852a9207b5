"""A ten-class task of overlapping blobs, and small networks that learn it in a moment."""

import copy
from functools import cache

import numpy as np
import torch
from torch import nn

from ml_adapters import pytorch
from tests.registries import seeded_registry

WIDTH = 16
PEOPLE = ["alice", "bob", "carol"]


def sample(count, seed):
    centres = np.random.default_rng(0).normal(size=(10, WIDTH)) * 0.9
    rng = np.random.default_rng(seed)
    labels = rng.integers(10, size=count)
    return (centres[labels] + rng.normal(size=(count, WIDTH))).astype(np.float32), labels


OPERATOR, OPERATOR_LABELS = sample(3000, 1)
ATTACKER, ATTACKER_LABELS = sample(3000, 2)


def network(*widths, norm=False, outputs=10, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = []
        for before, after in zip((WIDTH, *widths), widths, strict=False):
            layers += [nn.Linear(before, after), *[nn.BatchNorm1d(after)] * norm, nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


@cache
def _trained(seed, outputs):
    x, y = map(torch.as_tensor, sample(19_200, 100 + seed))
    model = network(160, 128, norm=True, outputs=outputs, seed=seed)
    adam = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 150)
    for inputs, labels in zip(x.split(128), y.split(128), strict=True):
        adam.zero_grad()
        if outputs == 1:
            loss = nn.functional.binary_cross_entropy_with_logits(model(inputs)[:, 0], labels % 2.0)
        else:
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        adam.step()
        schedule.step()
    return model.eval()


def base(seed=0, outputs=10):
    return copy.deepcopy(_trained(seed, outputs))


def holding(*states, like=None):
    """A network with the weights of one copy, or the average of several."""
    model = base() if like is None else copy.deepcopy(like)
    model.load_state_dict({k: sum(state[k] for state in states) / len(states) for k in states[0]})
    return model


@torch.no_grad()
def logits(model, inputs):
    return model(torch.as_tensor(inputs)).numpy()


def accuracy(model):
    x, y = sample(100_000, 3)  # enough to measure a cost of a tenth of a point
    return float(np.mean(logits(model, x).argmax(1) == y))


def released(folder, module=None, **options):
    """A registry of three people, and its release "v1"."""
    registry = seeded_registry(folder / "registry")
    registry.enroll_many(PEOPLE)
    options = {"inputs": OPERATOR, "capacity": 10, "colluders": 3} | options
    return registry, pytorch.release(registry, module or base(), name="v1", **options)
