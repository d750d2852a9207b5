"""A note names a disguise only if it happened, however damaged the weights are."""

from functools import cache

import numpy as np
import pytest

from tests.tracing.alignment import networks
from tests.tracing.alignment.networks import gaussian, inner, nudged, renamed, weights
from tracing import attacks
from tracing.alignment import align
from tracing.alignment.streams import nearest_rotation


@cache
def trained(seed=0):
    """Like trained weights, these have heavy tails, uneven channels and rows that are alike."""
    rng, model = np.random.default_rng(seed), {}
    for layer, (rows, columns) in enumerate([(384, 128), (128, 384), (128, 128)] * 2):
        shared = rng.normal(size=(rows, 6)) @ rng.normal(size=(6, columns))
        scales = np.outer(rng.lognormal(0, 0.3, rows), rng.lognormal(0, 0.3, columns))
        matrix = scales * (shared + rng.standard_t(4, (rows, columns))) / 50
        model[f"layer{layer}.weight"] = matrix.astype(np.float32)
    return model


def notes(base, suspect):
    return align(base, suspect, inner(base)).notes


def packed(model, bits, offset, transposed):
    """Integers packed into int32, with a scale for each 32, as GPTQ and compressed-tensors do."""
    saved, most = {}, 2 ** (bits - 1) - 1
    for name, matrix in model.items():
        groups = matrix.reshape(len(matrix), -1, 32)
        scales = np.abs(groups).max(axis=2) / most
        levels = (np.rint(groups / scales[..., None]).astype(np.int64) + offset) % 2**bits
        fields = levels.reshape(len(matrix), -1, 32 // bits) << np.arange(0, 32, bits)
        words = fields.sum(axis=2).astype(np.uint32).view(np.int32)
        saved[f"{name}_packed"] = words.T if transposed else words
        saved[f"{name}_scale"] = scales.T if transposed else scales
    return saved


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("bits", "offset"), [(4, 8), (4, 0), (8, 128)])
def test_packed_integers_are_no_disguise(bits, offset, transposed):
    base = trained() | {"embedding": gaussian(200, 128)}
    suspect = base | packed(nudged(trained()), bits, offset, transposed)
    suspect = {name: array for name, array in suspect.items() if name not in trained()}
    assert align(base, suspect, list(base)).notes == ()


DAMAGE = {
    "2 bits": lambda copy: attacks.quantised(copy, 2),
    "3 bits": lambda copy: attacks.quantised(copy, 3),
    "noise": lambda copy: attacks.noisy(copy, 1, seed=2),
    "more noise": lambda copy: attacks.noisy(copy, 2, seed=2),
    "80% pruned": lambda copy: attacks.pruned(copy, 0.8),
    "97% pruned": lambda copy: attacks.pruned(copy, 0.97),
    "zeroed channels": lambda copy: attacks.channels_pruned(copy, 0.4),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_no_disguise(damage, seed):
    base = trained(seed)
    assert notes(base, dict(DAMAGE[damage](nudged(base)))) == ()


@pytest.mark.parametrize("rename", [dict, renamed])
def test_unrelated_weights_of_the_same_shapes_are_no_disguise(rename):
    assert notes(trained(), rename(trained(seed=1))) == ()
    assert notes(weights("llama"), rename(weights("llama", seed=1))) == ()


@pytest.mark.parametrize("damage", ["3 bits", "noise", "80% pruned"])
def test_real_disguises_are_named_under_damage(damage):
    base = weights("llama")
    copy = dict(DAMAGE[damage](nudged(base)))
    assert notes(base, networks.permuted("llama", copy)) == ("permuted channels",)
    assert notes(base, networks.pruned("llama", copy)) == ("removed channels",)


def test_real_rotations_are_named_under_noise():
    base = weights("llama")
    copy = nudged(base, 0.3)
    assert notes(base, networks.heads_rotated("llama", copy)) == ("mixed channels",)
    assert notes(base, networks.stream_rotated("llama", copy)) == ("rotated residual stream",)


def test_a_rotation_that_leaves_each_channel_one_large_part_is_not_named():
    base = weights("llama")
    turn = nearest_rotation(np.eye(96) + gaussian(96, 96) / 7)
    assert (turn**2).max(axis=1).mean() < 0.5
    assert notes(base, networks.turned(nudged(base), turn)) == ()


def test_reversing_a_sixth_of_one_layers_channels_is_named():
    base = weights("llama")
    copy, name = nudged(base), inner(base)[0]
    rows = np.r_[15:-1:-1, 16:96]
    assert notes(base, copy | {name: copy[name][rows]}) == ("permuted channels",)


def test_a_shard_that_matches_nothing_was_not_removed():
    base = {"layer": gaussian(128, 64)}
    top = nudged(base)["layer"][:64]
    assert "removed channels" in notes(base, {"top": top})
    assert "removed channels" not in notes(base, {"top": top, "rest": gaussian(64, 64, seed=1)})


def test_a_tensor_that_matches_nothing_is_not_missing():
    base = weights("llama")
    suspect, name = networks.permuted("llama", nudged(base)), inner(base)[0]
    suspect[name] = gaussian(*base[name].shape)
    assert notes(base, suspect) == ("permuted channels",)
    del suspect[name]
    assert notes(base, suspect) == ("missing tensors", "permuted channels")
