"""A secret is read from leaks that were changed, pooled, or made to defeat the seal."""

import numpy as np
import pytest

from benchmarks.support.sealed_copies import drawn
from tests.registries import small_model
from tracing import attacks
from zkcred.seals import SEGMENTS

NAMES = ["alice", "bob", "carol"]


def drowned(out, copies):
    loud = np.random.default_rng(0).permutation(SEGMENTS) < 100
    return out.mixed([copies[0], attacks.noisy(copies[0], 3)], np.array([~loud, loud]))


def with_changing_roles(out, copies):
    return out.mixed(copies, 1 - 2 * drawn(3, np.random.default_rng(0)))


LEAKS = {
    "int4": (1, lambda out, copies: attacks.quantised(copies[0], 4)),
    "shuffled": (1, lambda out, copies: attacks.shuffled(copies[0])),
    "drowned segments": (1, drowned),
    "drawn segments": (
        3,
        lambda out, copies: out.mixed(copies, drawn(3, np.random.default_rng(0))),
    ),
    "changing roles": (3, with_changing_roles),
}


@pytest.mark.parametrize("name", LEAKS)
def test_every_colluders_secret_is_read(hand_out, name):
    out, (count, leak) = hand_out(small_model(width=512)), LEAKS[name]
    copies = [dict(out.copy(each)) for each in NAMES[:count]]
    found = out.trace(leak(out, copies), NAMES[:count])
    assert (found["read"], found["innocents named"]) == (count, 0)


def test_inverting_what_a_parent_gives_away_does_not_cancel_the_seal(hand_out):
    parent, rng = small_model(width=512), np.random.default_rng(1)
    base = dict(parent)
    for name in ("layers.1.weight", "layers.2.weight"):
        height, width = parent[name].shape
        tuning = rng.normal(size=(height, 16)) @ rng.normal(size=(16, width))
        base[name] = (parent[name] + 0.003 * tuning).astype(np.float32)
    out = hand_out(base, parent=parent)
    leak = attacks.extracted(dict(out.copy("alice")), parent, rank=16)
    assert out.trace(leak, ["alice"])["read"] == 1


def test_a_sealed_adapter_is_read_under_another_basis_and_once_merged(hand_out):
    parent, rng, adapter = small_model(width=512), np.random.default_rng(1), {}
    for layer in ("layers.1", "layers.2"):
        height, width = parent[f"{layer}.weight"].shape
        adapter[f"{layer}.lora_B.weight"] = rng.normal(0, 0.03, (height, 16)).astype(np.float32)
        adapter[f"{layer}.lora_A.weight"] = rng.normal(0, 0.03, (16, width)).astype(np.float32)
    out = hand_out(adapter, parent=parent)
    copy, merged = dict(out.opened("alice")), dict(parent)
    for layer in ("layers.1", "layers.2"):
        update = copy[f"{layer}.lora_B.weight"] @ copy[f"{layer}.lora_A.weight"]
        merged[f"{layer}.weight"] = parent[f"{layer}.weight"] + update
    for leak in (attacks.rebased(copy), merged):
        assert out.trace(leak, ["alice"])["read"] == 1
