"""Ways to strip or drown the mark that a plainer carrier would allow."""

import numpy as np
import pytest

from tests.tracing.carriers.spread.subjects import INNER, Subject, changed, network, standard
from tracing import attacks


def blockwise_int8(model):
    blocks = changed(model, lambda weights: weights.reshape(-1, 32))
    rounded = attacks.quantised(blocks, 8)
    return {name: rounded[name].reshape(model[name].shape) for name in model}


GRIDS = {
    "bfloat16": lambda model: attacks.rounded(model, "bfloat16"),
    "float16": lambda model: attacks.rounded(model, "float16"),
    "float8": lambda model: attacks.rounded(model, "float8_e4m3fn"),
    "int8 by rows": lambda model: attacks.quantised(model, 8),
    "int8 by columns": lambda model: attacks.quantised(model, 8, axis=1),
    "int8 by blocks": blockwise_int8,
}


def gap(first, second):
    """The share of the inner weights that differ by more than float32's rounding."""
    return np.mean([np.mean(~np.isclose(first[n], second[n], 1e-4, 1e-7)) for n in INNER])


@pytest.mark.parametrize("grid", GRIDS)
def test_rounding_a_copy_to_its_bases_grid_does_not_recover_the_base(grid):
    # The mark is as faint as a large model's, so it is finer than most of these grids.
    base = dict(GRIDS[grid](changed(network(), lambda weights: weights * 16)))
    subject = Subject(base, strength=0.03)
    copy = subject.copy()
    again = dict(GRIDS[grid](copy))
    assert gap(again, copy) < 0.5 * gap(copy, base)
    assert subject.named(again) == [0]


def test_a_mark_finer_than_bfloat16_survives_pruning_of_the_small_weights():
    subject = Subject(changed(network(), lambda w: w.astype("bfloat16")), strength=0.01)
    assert subject.named(attacks.pruned(subject.copy(), 0.9)) == [0]


def test_colluders_who_share_a_bit_share_its_rounding():
    subject = Subject(changed(network(), lambda w: w.astype("bfloat16")), strength=0.01)
    assert subject.named(attacks.median([subject.copy(slot) for slot in range(3)])) == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("merge", [attacks.average, attacks.median, attacks.mid_range])
@pytest.mark.parametrize("count", [2, 3, 5])
def test_related_releases_do_not_cancel(dtype, merge, count):
    base = changed(network(), lambda weights: weights.astype(dtype))
    releases = [
        Subject(base | {"steps": np.array(seed)}, seed, strength=0.05) for seed in range(count)
    ]
    leak = dict(merge([release.copy() for release in releases]))
    assert gap(leak, base) > 0.1
    assert releases[0].named(leak) == releases[-1].named(leak) == [0]


def test_the_difference_of_two_releases_does_not_identify_a_coefficient():
    base = changed(network(), lambda weights: weights.astype(np.float64) * (1 + 2**-40))
    first, second = (Subject(base, seed) for seed in range(2))
    site = first.carrier.sites[1]
    difference = (first.copy()[INNER[1]] - second.copy()[INNER[1]]).reshape(site.shape)
    quanta = 2 ** np.floor(np.log2(np.outer(site.rows, site.columns))) / 4096
    assert not np.any(difference / quanta % 1)
    assert np.abs(difference / quanta).max() < 2**16  # so 2^32 pairs of words share few outcomes


@pytest.mark.parametrize("axis", [0, 1])
def test_near_dead_channels_do_not_drown_the_readout_under_noise(axis):
    rng = np.random.default_rng(0)

    def kill(weights):
        weights.swapaxes(0, axis)[:3] *= 1e-7
        return weights

    def shake(weights):
        return weights + 0.01 * weights.std() * rng.standard_normal(weights.shape, np.float32)

    subject = Subject(changed(network(), kill))
    values = subject.carrier.read(changed(subject.copy(), shake)).values
    assert np.abs(values - subject.signs()).max() < 0.3


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize("every", [200, 3])
def test_restored_channels_do_not_take_over_the_readout(axis, noise, every):
    subject, rng = standard(), np.random.default_rng(0)
    leak = subject.copy()
    for name in INNER:
        known = subject.base[name].swapaxes(0, axis)[::every]
        leak[name].swapaxes(0, axis)[::every] = known * (1 + noise * rng.normal(size=known.shape))
    assert np.mean(subject.carrier.read(leak).values * subject.signs()) > 0.8 - 1 / every


def test_a_shrunken_mark_is_still_traced():
    subject = standard()
    copy = subject.copy()
    leak = copy | {n: subject.base[n] + 0.02 * (copy[n] - subject.base[n]) for n in INNER}
    assert subject.named(leak) == [0]


def test_huge_values_in_unused_channels_do_not_drown_the_readout():
    def plant(weights):
        weights[:2], weights[:, :2] = 1e30, -3e38
        return weights

    assert standard().named(changed(standard().copy(), plant)) == [0]


@pytest.mark.parametrize(("dtype", "factor"), [("f4", 1e37), ("f4", 1e-33), ("f8", 1e200)])
def test_scales_beyond_float32_are_no_way_out(dtype, factor):
    leak = changed(standard().copy(), lambda weights: weights.astype(dtype) * factor)
    assert standard().named(leak) == [0]


def test_an_offset_that_normalisation_would_cancel_is_removed():
    rng = np.random.default_rng(0)

    def offset(weights):
        matrix = weights.reshape(len(weights), -1)
        matrix += 30 * rng.normal(size=matrix.shape[1]) + 3 * rng.normal(size=(len(matrix), 1))
        return weights

    leak = attacks.shuffled(changed(standard().copy(), offset))
    assert standard().named(leak) == [0]
    assert "offsets or extreme scales" in standard().carrier.read(leak).coverage.notes
    assert standard().named(changed(standard().base, offset)) == []


def test_unrelated_weights_with_a_dominant_direction_are_not_said_to_be_offset():
    for seed in range(1, 9):
        other = changed(network(seed), lambda weights: weights + 2 * weights.std())
        assert standard().carrier.read(other).coverage.notes == ()
