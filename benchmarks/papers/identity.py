"""Identity marks in a ten-client federation: attribution, the combined check, and their cost."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import zkcred
from benchmarks.harness import (
    Cell,
    Experiment,
    Plot,
    Row,
    Settings,
    Table,
    main,
    mean_by,
    paired_interval,
)
from benchmarks.support import data, networks
from benchmarks.support.federated import Schedule, Server, federate, load, shards, state_of
from ml_adapters.pytorch.identity import IdentityLoss
from tracing import identity_marks
from tracing.identity_marks import DEFAULT, PAPER, Marking
from zkcred.arrays import Model

CLIENTS = 10
UNMARKED, IMPRINT = "unmarked", "ours, the server's imprint"
METHODS = {
    UNMARKED: DEFAULT,
    "the paper's marking, here": PAPER,
    "ours, the clients' loss": DEFAULT,
    IMPRINT: DEFAULT,
}


class Imprinting(Server):
    def __init__(self, state: Model, keys: Sequence[zkcred.PublicKey]) -> None:
        super().__init__(identity_marks.imprint(state, keys))
        self.keys = keys

    def fold(self, round_: int, replies: Mapping[int, Model], sizes: Mapping[int, int]) -> None:
        super().fold(round_, replies, sizes)
        self.state = identity_marks.imprint(self.state, self.keys)


def accepted(check: Callable[[], None]) -> bool:
    try:
        check()
    except zkcred.InvalidProof:
        return False
    return True


def claims(state: Model, keys: Sequence[zkcred.SecretKey], marking: Marking) -> Row:
    """Who passes the combined check: owners, their impostors, and owners of a changed model."""
    impostor, digest, first = zkcred.SecretKey.generate(), zkcred.digest(state), next(iter(state))
    changed = {**state, first: state[first] * 1.001}
    counts = {"owners pass": 0, "impostors pass": 0, "changed models pass": 0}
    for key in keys:
        proof = identity_marks.prove(key, state, marking)
        bits = identity_marks.read_bits(state, key.public_key, marking)
        forged = zkcred.identity.prove(impostor, digest, bits)
        for name, claim in zip(
            counts, [(proof, state), (forged, state), (proof, changed)], strict=True
        ):
            counts[name] += accepted(
                partial(identity_marks.verify, key.public_key, *claim, marking)
            )
    return counts


def measure(settings: Settings, method: str, seed: int) -> list[Row]:
    dataset, marking = data.load("fashion", settings.data), METHODS[method]
    model = networks.build("many-scales", dataset.shape, dataset.classes, seed)
    keys = [zkcred.SecretKey.generate() for _ in range(CLIENTS)]
    public = {str(client): key.public_key for client, key in enumerate(keys)}
    server = Imprinting(state_of(model), list(public.values()) if method == IMPRINT else [])
    losses = [IdentityLoss(model, key, marking) for key in public.values()]
    penalty = None if method in (UNMARKED, IMPRINT) else lambda client, _: losses[client]()
    schedule = settings.pick(Schedule(60, epochs=0.04), Schedule(100, epochs=1))
    clients = shards(dataset.train, CLIENTS, 2.0, seed)
    for _ in federate(
        model, clients, server, schedule, seed=seed, device=settings.device, penalty=penalty
    ):
        pass
    readings = identity_marks.attribute(server.state, public, marking)
    return [
        {
            "method": method,
            "seed": seed,
            "accuracy": networks.accuracy(load(model, server.state), dataset.test, settings.device),
            "attributed": sum(reading.nearest == name for name, reading in readings.items()),
            "bits right": 1 - sum(r.distance for r in readings.values()) / CLIENTS / marking.length,
        }
        | claims(server.state, keys, marking)
    ]


def cells(settings: Settings) -> dict[str, Cell]:
    seeds = range(1, 1 + settings.pick(3, 10))
    return {
        f"{method}, seed {seed}": partial(measure, settings, method, seed)
        for seed in seeds
        for method in METHODS
    }


def summary(rows: list[Row]) -> list[Row]:
    plain = {row["seed"]: row["accuracy"] for row in rows if row["method"] == UNMARKED}
    means = mean_by(rows, "method")
    for mean in means:
        paired = [row for row in rows if row["method"] == mean["method"] and row["seed"] in plain]
        if paired and mean["method"] != UNMARKED:
            mean["cost, points"] = paired_interval(
                (plain[row["seed"]] for row in paired), (row["accuracy"] for row in paired)
            )
    return means


EXPERIMENT = Experiment(
    "Identity marks on Fashion-MNIST, Dirichlet 2.0",
    cells,
    [
        Table(
            rows=summary,
            plot=Plot("method", "owners pass"),
            note="Counts are out of ten clients. ZK-Trace reports, for a ResNet-18 on CIFAR-10 and "
            "on GNSS recordings, 10 and 9.8 attributed, with 0.94 and 0.96 of the bits right. Its "
            "marking (128 bits, margin 1, not centred) is trained here with our loss's weight.",
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
