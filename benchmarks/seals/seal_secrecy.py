"""Can an operator guess the bits of recipients' secrets from all that it has?

Secrets are cut to 20 bits, so that 10,000 requests are quick. With fewer they would repeat, and a
guesser would recognise their commitments. No guesser searches for a commitment's logarithm, which
only the full length prevents. Each is fitted to half of the requests, whose secrets it is told, and
tested on the rest. A package adds nothing, since the operator computes it from the request and its
own keys. The control blinds all bits of a request with one scalar, which makes points repeat.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from zkcred import SecretKey
from zkcred.arrays import Array
from zkcred.seals import SealRequest
from zkcred.seals import request as requests

BITS = 20


def observed(count: int, faulty: bool) -> tuple[Array, Array]:
    """For each request: the bits of its body, and those of its secret."""
    key, honest, seen, secrets = SecretKey.generate(), requests.commit_to_bits, [], []
    with ExitStack() as stack:
        records = stack.enter_context(TemporaryDirectory())
        stack.enter_context(mock.patch.object(requests, "SECRET_BITS", BITS))
        stack.enter_context(mock.patch.object(requests, "record_request"))  # it waits for the disk
        if faulty:
            stack.enter_context(
                mock.patch.object(requests, "commit_to_bits", lambda s, x: honest(s, x[:1] * BITS))
            )
        for _ in range(count):
            request = SealRequest.make(key, registry="00" * 32, release="v1", records=records)
            fields = request._fields
            message = (
                fields.points + fields.scalars + fields.nonce + request.commitment + request.id
            )
            seen.append(np.frombuffer(message + fields.signature[:80], np.uint8))
            secrets.append(requests.own_secrets(key, request)[0])
    return np.array(seen), np.array(secrets)[:, None] >> np.arange(BITS) & 1


def guesses(known: Array, told: Array, unknown: Array) -> Iterator[tuple[str, Array]]:
    """Each guesser's scores for the `unknown` requests, from `known` ones and their secrets."""
    first, second = (2.0 * np.unpackbits(each, axis=1) - 1 for each in (known, unknown))
    signs = 2.0 * told - 1
    ridge = first.T @ first + len(first) * np.eye(first.shape[1])
    yield "least squares on every bit", second @ np.linalg.solve(ridge, first.T @ signs)
    links = first.T @ signs
    best = np.abs(links).argmax(axis=0)
    yield "the most telling single bit", second[:, best] * links[best, np.arange(BITS)]
    points = unknown[:, : 33 * BITS].reshape(-1, BITS, 33)
    yield "equal points", np.where((points == points[:, :1]).all(axis=2), 1, -1)


def measure(count: int, faulty: bool) -> list[Row]:
    seen, secrets = observed(count, faulty)
    right: dict[str, list[Array]] = {}
    halves = np.arange(count) % 2 == 0
    for test in (halves, ~halves):
        for name, scores in guesses(seen[~test], secrets[~test], seen[test]):
            truth = secrets[test]
            if name == "equal points":  # it is told the first bit, and guesses the others
                scores, truth = scores[:, 1:], truth[:, 1:] == truth[:, :1]
            right.setdefault(name, []).append((scores > 0) == truth)
    rows = []
    for name, hits in right.items():
        share, bits = float(np.concatenate(hits).mean()), np.concatenate(hits).size
        rows.append(
            {
                "requests": f"{count:,} {'faulty' if faulty else 'real'}",
                "guesser": name,
                "right, %": f"{100 * share:.2f}",
                "standard errors from chance": (share - 0.5) * 2 * bits**0.5,
            }
        )
    return rows


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {"real": partial(measure, 10_000, False), "control": partial(measure, 200, True)}


EXPERIMENT = Experiment("An operator's guesses at a secret", cells, [Table()])

if __name__ == "__main__":
    main(EXPERIMENT)
