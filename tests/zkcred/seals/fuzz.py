"""Fuzz the parsers of requests, packages, their indexes and public evidence, from a seed.

    python -m tests.zkcred.seals.fuzz 2000      that many changes of each
    python -m tests.zkcred.seals.fuzz --sweep   change every byte of public evidence

A changed request is signed again and a changed package gets a right digest, half of the time, or
the first check would stop them all. The failure class must be the reference's.
"""

import io
import random
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from tests.zkcred.seals import reference as ref
from tests.zkcred.seals.parties import (
    SHORTEST,
    all_parts,
    evidence,
    honest,
    pending,
    signed,
    written,
)
from tests.zkcred.subjects import reason, secret_key
from tracing.formats import Layout, write_model
from tracing.formats.layout import Shard
from tracing.formats.sealed_model import index_part, read_index
from tracing.models import TensorSpec
from zkcred import ZkcredError, seals

_ODD = [None, -1, 0, 1, 2**63, "", "object", "V4", "float128", "../x", "w", b"x", [], [2**40], {}]


def changed(data, rng, edges):
    """One splice, most often near an edge between fields."""
    at = rng.choice(edges) + rng.randint(-4, 12) if rng.random() < 0.8 else rng.randrange(len(data))
    at, size = min(max(at, 0), len(data)), rng.choice([1, 1, 2, 4, 33])
    insert = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size])
    removed = rng.choice([size, size, size, size, 0, size + 1, len(data)])
    return data[:at] + insert + data[at + removed :]


def requests(rng):
    body = ref.parse_request(bytes(honest())).body
    edges = [0, 40, 44, 46, 151, 183, 183 + 33 * rng.randrange(252), len(body) - 96, len(body) - 32]
    data = signed(changed(body, rng, edges))
    if rng.random() < 0.5:
        data = changed(bytes(honest()), rng, edges)
    failure = reason(seals.SealRequest.from_bytes, data)
    assert failure == ref.failure(ref.verify_request.__wrapped__, data)
    return failure


@cache
def small_package():
    return written(honest(), [b"common", SHORTEST, b""])


def packages(rng):
    table = len(small_package()) - 68 - 3 * 44
    edges = [0, 8, 40, ref.PARTS, *range(table, table + 4 * 44, 44), table + 8, table + 52]
    data = changed(small_package(), rng, edges)
    if rng.random() < 0.5:
        data = ref.with_digest(data)
    with tempfile.TemporaryDirectory() as folder:
        failure = reason(all_parts, data, secret_key(), honest(), pending(folder, honest()))
    key = bytes([1]) + bytes(32)
    assert failure == ref.failure(ref.open_package, data, key, bytes(honest()), {honest().id: None})
    assert (failure is None) == (data == small_package())
    return failure


def evidences(rng):
    data = changed(evidence(), rng, [0, 8, 12, 16, 56, len(evidence()) - 32, len(evidence())])
    failure = reason(seals.verify_public_evidence, data, secret_key().public_key)
    assert failure == ref.failure(ref.judge, data, bytes(secret_key().public_key))
    assert (failure is None) == (data == evidence())
    return failure


class PlainParts:
    """What `open_package` would return for an operator who wrote these parts."""

    def __init__(self, *parts):
        self.read, self.sizes = parts.__getitem__, [len(part) for part in parts]

    def is_sealed(self, part):
        return part > 0


def with_odd_value(node, rng):
    if not isinstance(node, dict | list) or not node or rng.random() < 0.15:
        return rng.choice(_ODD)
    place = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node, dict) and rng.random() < 0.2:
        node[rng.choice(["", "w", "other", "../x", "a/b", "\0"])] = node.pop(place)
    else:
        node[place] = with_odd_value(node[place], rng)
    return node


def indexes(rng):
    """Whatever index an operator writes, the recipient gets a model or one of our errors."""
    spec, tensors = (
        TensorSpec(np.dtype("f4"), (2,)),
        {"v": ("float32", (2,)), "w": ("float32", (2,))},
    )
    kind = rng.choice(["safetensors", "npz", "torch"])
    members = {"data/a": b""}
    if kind == "npz":
        np.save(text := io.BytesIO(), np.array(["a"]))
        members = {"labels.npy": text.getvalue()}
    layout = Layout(format=kind, suffix="", tensors=tensors, ties={"w": "v"}, side_files=members)
    if rng.random() < 0.5:
        files = {"shards": {"model": Shard("", layout)}, "variants": {"half": Shard("", layout)}}
        layout = Layout(format="folder", suffix="", tensors=tensors, **files)
    index = index_part({"v": spec, "w": spec}, {"v": 1, "w": 1}, layout)
    if rng.random() < 0.3:
        index = changed(index, rng, [rng.randrange(len(index))])
    else:
        index = msgspec.msgpack.encode(with_odd_value(msgspec.msgpack.decode(index), rng))
    with tempfile.TemporaryDirectory() as folder, suppress(ZkcredError, OSError):
        model, layout, _ = read_index(PlainParts(index, bytes(8)), Path(__file__))
        write_model(model, layout, Path(folder, "copy"))
        assert [path.name for path in Path(folder).iterdir()] == ["copy"]
        return None
    return "refused"


PARSERS = [requests, packages, evidences, indexes]


def sweep():
    data, key = evidence(), secret_key().public_key
    failures = Counter()
    for at in range(len(data)):
        altered = bytearray(data)
        altered[at] ^= 1 << at % 8
        failures[reason(seals.verify_public_evidence, altered, key)] += 1
    assert None not in failures
    print(f"refused a change of each of {len(data):,} bytes: {dict(failures)}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--sweep"]:
        sweep()
    else:
        for parser in PARSERS:
            outcomes = Counter(parser(random.Random(seed)) for seed in range(int(sys.argv[1])))
            print(parser.__name__, dict(outcomes), flush=True)
