"""Rules that turn the clients' updates into one step of the base."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import msgspec
import numpy as np

from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput

Updates: TypeAlias = Iterable[tuple[Model, float]]  # each with its weight
Move: TypeAlias = tuple[dict[str, Array], dict[str, Array]]  # the step, and the next moments

# Statistics are measured, not learnt, and an adaptive step could make a variance negative.
_STATISTICS = (
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "moving_mean",
    "moving_variance",
)


class FedAvg(msgspec.Struct, frozen=True, tag="fedavg"):
    """The weighted mean of the updates (McMahan and others, 2017)."""

    def move(self, updates: Updates, moments: Model) -> Move:
        return weighted_mean(updates), {}


class Median(msgspec.Struct, frozen=True, tag="median"):
    """Each coordinate's median, whatever weight a client claims (Yin and others, 2018)."""

    def move(self, updates: Updates, moments: Model) -> Move:
        stacks = defaultdict(list)
        for update, _ in updates:
            for name, change in update.items():
                stacks[name].append(change)
        return {name: np.median(stack, axis=0) for name, stack in stacks.items()}, {}


class FedAdam(msgspec.Struct, frozen=True, tag="fedadam"):
    """Adam on the mean update d (Reddi and others, 2021), from moments of zero.

    m = beta1 m + (1 - beta1) d;  v = beta2 v + (1 - beta2) d^2;  step = rate m / (sqrt(v) + tau).
    """

    rate: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def __post_init__(self) -> None:
        if not (self.rate > 0 and self.tau > 0 and 0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise MalformedInput(
                "FedAdam needs a positive rate and tau, and betas from 0 to below 1"
            )

    def move(self, updates: Updates, moments: Model) -> Move:
        step, moments = weighted_mean(updates), dict(moments)
        for name, mean in step.items():
            if not is_statistic(name):
                first = self.beta1 * moments.get(f"m.{name}", 0) + (1 - self.beta1) * mean
                second = self.beta2 * moments.get(f"v.{name}", 0) + (1 - self.beta2) * mean**2
                moments[f"m.{name}"], moments[f"v.{name}"] = np.asarray(first), np.asarray(second)
                step[name] = self.rate * first / (np.sqrt(second) + self.tau)
        return step, moments


Aggregator: TypeAlias = FedAvg | FedAdam | Median


def is_statistic(name: str) -> bool:
    return name.endswith(_STATISTICS)


def weighted_mean(updates: Updates) -> dict[str, Array]:
    """Average each tensor over the updates that hold it, keeping one update in memory at a time."""
    sums: dict[str, Array] = {}
    totals: dict[str, float] = defaultdict(float)
    for update, weight in updates:
        for name, change in update.items():
            totals[name] += weight
            if name in sums:
                sums[name] += weight * change
            else:
                sums[name] = weight * change
    return {name: total / totals[name] for name, total in sums.items()}


def counted_weights(
    clients: Iterable[str], weights: Mapping[str, float] | None, revoked: Callable[[str], bool]
) -> dict[str, float]:
    """The weight of each client whose reply is folded in."""
    shares = {client: weight_of(client, weights) for client in clients}
    return {client: share for client, share in shares.items() if not revoked(client) and share}


def weight_of(client: str, weights: Mapping[str, float] | None) -> float:
    weight = 1 if weights is None else weights.get(client, math.nan)
    if not 0 <= weight < math.inf:
        raise MalformedInput(f"{client!r} needs a weight that is finite and not negative")
    return float(weight)
