"""The one federated training loop that every method here runs on.

A method is a `Server`, which chooses what each client is sent and folds the replies, and
perhaps a `penalty` that clients add to their loss. The same seed gives every method the same
clients and batches, so runs can be paired.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.support.data import Split
from benchmarks.support.networks import train
from ml_adapters.gnss.partitions import dirichlet_partition
from zkcred.arrays import Array, Model


@dataclass(frozen=True)
class Schedule:
    """How long clients train, by SGD. `epochs` is per round and may be a fraction."""

    rounds: int
    epochs: float = 1
    batch: int = 64
    rate: float = 0.01
    momentum: float = 0.9
    participation: float = 1


class Server:
    """Plain FedAvg on arrays. Override `send` or `fold` to mark models or to combine otherwise."""

    def __init__(self, state: Model) -> None:
        self.state = state

    def send(self, round_: int, client: int) -> Model:
        return self.state

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        self.state = average(replies, sizes)


def average(models: Mapping[int, Model], sizes: Mapping[int, int]) -> dict[str, Array]:
    """The mean, weighted by sample count, in the models' own dtypes."""
    total = sum(sizes[client] for client in models)
    mean = {}
    for name, like in next(iter(models.values())).items():
        weighted = sum(model[name] * (sizes[client] / total) for client, model in models.items())
        mean[name] = np.asarray(weighted, like.dtype)
    return mean


def shards(split: Split, clients: int, skew: float = math.inf, seed: int = 0) -> list[Split]:
    """Each client's data: IID, or Dirichlet(`skew`) over the labels."""
    return [split[index] for index in dirichlet_partition(split.y, clients, skew, seed)]


def state_of(model: nn.Module) -> dict[str, Array]:
    """A copy of the model's state, as C-ordered arrays."""
    return {name: value.cpu().numpy().copy() for name, value in model.state_dict().items()}


def load(model: nn.Module, state: Model) -> nn.Module:
    model.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return model


def federate(
    model: nn.Module,
    data: Sequence[Split],
    server: Server,
    schedule: Schedule,
    *,
    seed: int = 0,
    device: str = "cpu",
    penalty: Callable[[int, nn.Module], Tensor] | None = None,
    start: int = 0,
) -> Iterator[tuple[int, dict[int, Model]]]:
    """Run rounds `start` onwards, with `model` as every client's scratch module.

    Yields each round's number and replies, once they are folded: `for _ in federate(...): pass`.
    """
    sizes = {client: len(split) for client, split in enumerate(data)}
    for round_ in range(start, schedule.rounds):
        random = np.random.default_rng([seed, round_])
        count = max(1, round(schedule.participation * len(data)))
        replies: dict[int, Model] = {}
        for client in sorted(random.permutation(len(data))[:count].tolist()):
            load(model, server.send(round_, client)).to(device)
            train(
                model,
                data[client],
                epochs=schedule.epochs,
                batch=schedule.batch,
                seed=int(random.integers(2**62)),
                device=device,
                optimizer=torch.optim.SGD(model.parameters(), schedule.rate, schedule.momentum),
                penalty=partial(penalty, client) if penalty else None,
            )
            replies[client] = state_of(model)
        server.fold(round_, replies, sizes)
        yield round_, replies
