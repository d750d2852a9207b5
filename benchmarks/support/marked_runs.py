"""`tracing.Federation` as a server of the shared training loop, and the runs that it is put to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import tracing
from benchmarks.harness import Settings
from benchmarks.support import data
from benchmarks.support.federated import Schedule, Server, average
from tracing import attacks
from tracing.budget import DEFAULT_TOTAL, BudgetLike
from zkcred.arrays import Array, Model

CLIENTS = 10
SKEW = 2.0
NETWORKS = {"fashion": "cnn", "simulated": "cnn", "jammertest": "mlp"}
SCHEDULE = Schedule(rounds=20, epochs=1)


class MarkedServer(Server):
    """Keeps what each of the `watched` clients was sent, by round, to leak it afterwards.

    With `plain_average`, it makes the mistake of averaging the returned models.
    """

    def __init__(
        self,
        registry: tracing.Registry,
        state: Model,
        clients: int,
        watched: int = 0,
        plain_average: bool = False,
        certify_rounds: bool = False,
    ) -> None:
        super().__init__(state)
        registry.enroll_many(map(name_of, range(clients)))
        self.federation = tracing.Federation.create(
            registry, state, name="run", certify_rounds=certify_rounds
        )
        self.initial, self._plain_average = state, plain_average
        self.sent: list[dict[int, Model]] = [{} for _ in range(watched)]
        self.trained: list[dict[int, Model]] = [{} for _ in range(watched)]

    def send(self, round_: int, client: int) -> Model:
        copy = self.federation.dispatch(name_of(client))
        if client < len(self.sent):
            self.sent[client][round_] = copy
        return copy

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        if self._plain_average:
            self.federation._begin(average(replies, sizes), {})  # `advance` would refuse it
        else:
            self.federation.fold(
                {name_of(client): reply for client, reply in replies.items()},
                {name_of(client): size for client, size in sizes.items()},
            )
        for client in replies.keys() & range(len(self.trained)):
            self.trained[client][round_] = replies[client]

    def leaks(self, trio: Sequence[int], round_: int) -> dict[str, tuple[Sequence[int], Model]]:
        """Each kind of leak, with who is behind it: all of `trio`, or its first alone."""
        own, alone = self.sent[trio[0]], trio[:1]
        copies = [self.sent[client][round_] for client in trio]
        before = round_ - 1 if round_ else 1
        return {
            "a round's copy": (alone, own[round_]),
            "locally trained": (alone, self.trained[trio[0]][round_]),
            "mean over all rounds": (alone, attacks.average(list(own.values()))),
            "knows the initial model": (alone, _shifted(own[round_ or 1], self.initial, own[0])),
            "extrapolated tenfold": (alone, _shifted(own[round_], own[round_], own[before], 10)),
            "average of three": (trio, attacks.average(copies)),
            "mid-range of three": (trio, attacks.mid_range(copies)),
        }


def _shifted(model: Model, plus: Model, minus: Model, times: float = 1) -> dict[str, Array]:
    return {name: model[name] + times * (plus[name] - minus[name]) for name in model}


def name_of(client: int) -> str:
    return f"client-{client}"


def dataset(name: str, settings: Settings) -> data.Dataset:
    return data.simulated() if name == "simulated" else data.load(name, settings.data)


@contextmanager
def scratch_registry(total_budget: BudgetLike = DEFAULT_TOTAL) -> Iterator[tracing.Registry]:
    with TemporaryDirectory() as folder:
        yield tracing.Registry.create(Path(folder, "registry"), total_budget=total_budget)
