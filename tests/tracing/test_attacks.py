from collections import Counter

import ml_dtypes
import numpy as np
import pytest

import zkcred
from tracing import attacks
from tracing.models import DescribedModel, describe


def model(seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)
    scales = np.exp(rng.normal(size=(40, 1, 1)))
    return {
        "kernel": (rng.normal(size=(40, 50, 9)) * scales).astype(dtype),
        "bias": rng.normal(size=40).astype(dtype),
        "empty": np.zeros((0, 3), dtype),
        "steps": np.array(7),
    }


def kernels(copies):
    return np.stack([copy["kernel"] for copy in copies])


@pytest.mark.parametrize("attack", attacks.data_free(3) + attacks.severe(1), ids=lambda a: a.name)
def test_an_attack_is_lazy_repeatable_and_leaves_its_inputs_alone(attack):
    copies, fetched = [model(seed, ml_dtypes.bfloat16) for seed in range(attack.colluders)], []

    def watched(copy):
        return DescribedModel(describe(copy), lambda name: fetched.append(name) or copy[name])

    leak = attack.leak([watched(copy) for copy in copies])
    assert not fetched
    assert Counter(describe(dict(leak)).values()) == Counter(describe(copies[0]).values())
    assert zkcred.digest(leak) == zkcred.digest(attack.leak(copies))
    assert zkcred.digest(copies[0]) == zkcred.digest(model(0, ml_dtypes.bfloat16))


def test_rounding_keeps_the_dtype_but_not_the_bits():
    rounded = attacks.rounded(model(), "float16")["kernel"]
    assert rounded.dtype == np.float32
    assert np.array_equal(rounded, model()["kernel"].astype(np.float16))


@pytest.mark.parametrize("axis", [0, 1])
def test_int4_leaves_fifteen_levels_in_a_channel_and_the_nearest_one(axis):
    before = model()["kernel"].swapaxes(0, axis)
    after = attacks.quantised(model(), 4, axis)["kernel"].swapaxes(0, axis)
    for old, new in zip(before, after, strict=True):
        assert len(np.unique(new)) <= 15
        assert np.abs(new - old).max() <= 1.001 * np.abs(old).max() / 14


def test_pruning_zeroes_the_smallest_weights_or_channels():
    before = model()["kernel"]
    after = attacks.pruned(model(), 0.9)["kernel"]
    assert np.mean(after == 0) == 0.9
    assert np.abs(before[after == 0]).max() < np.abs(after[after != 0]).min()
    gone = ~attacks.channels_pruned(model(), 0.3)["kernel"].any((1, 2))
    norms = np.abs(before).sum((1, 2))
    assert gone.sum() == 12
    assert norms[gone].max() < norms[~gone].min()


def test_noise_follows_each_channels_size():
    before = model()["kernel"]
    noise = attacks.noisy(model(), 0.3)["kernel"] - before
    assert noise.std((1, 2)) / before.std((1, 2)) == pytest.approx(0.3, abs=0.04)


def test_rescaling_is_one_factor_for_each_row_and_column():
    factors = (attacks.rescaled(model())["kernel"] / model()["kernel"]).mean(2)
    assert np.allclose(factors, np.outer(factors[:, 0], factors[0]) / factors[0, 0], 1e-4)
    assert min(factors[0].std(), factors[:, 0].std()) > 0.1


def test_shuffling_keeps_a_channel_with_its_bias():
    before, after = model(), attacks.shuffled(model())
    kernel, bias = (next(t for t in after.values() if t.ndim == ndim) for ndim in (3, 1))
    assert not after.keys() & before.keys()
    assert not np.array_equal(bias, before["bias"])
    peaks = before["kernel"].max((1, 2))[before["bias"].argsort()]
    assert np.array_equal(kernel.max((1, 2))[bias.argsort()], peaks)


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_merges_agree_with_numpy(count):
    copies = [model(seed) for seed in range(count)]
    stack = kernels(copies)
    assert np.allclose(attacks.average(copies)["kernel"], stack.mean(0), atol=1e-5)
    assert np.allclose(attacks.median(copies)["kernel"], np.median(stack, 0))
    assert np.allclose(attacks.mid_range(copies)["kernel"], (stack.min(0) + stack.max(0)) / 2)


def test_merging_leaves_what_all_copies_share():
    shared = {"mask": np.where(np.tri(4), 0, -np.inf), **model()}
    for merge in (attacks.average, attacks.median, attacks.mid_range, attacks.minority):
        assert zkcred.digest(merge([shared] * 3)) == zkcred.digest(shared)


def test_the_minority_takes_the_rarer_value():
    votes = np.array([[1, 1, 2, 2], [1, 2, 2, 1], [1, 1, 2, 1], [1, 1, 1, 2]], np.float32)
    assert attacks.minority([{"w": vote} for vote in votes])["w"].tolist() == [1, 2, 1, 2]


def test_mixes_draw_from_every_copy():
    copies = [model(seed) for seed in range(4)]
    shares = (kernels(copies) == attacks.random_mix(copies)["kernel"]).mean((1, 2, 3))
    assert shares == pytest.approx(0.25, abs=0.02)
    constants = [{str(name): np.full(3, float(k)) for name in range(40)} for k in range(4)]
    assert {tuple(t) for t in attacks.spliced(constants).values()} == {(k,) * 3 for k in range(4)}
