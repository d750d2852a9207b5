"""Whatever was done to a model, `align` gives back its numbers in the base's order."""

import subprocess
import sys
import tracemalloc
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from benchmarks.support import symmetries
from tests.tracing.alignment import networks
from tests.tracing.alignment.networks import (
    KINDS,
    gaussian,
    inner,
    nudged,
    renamed,
    weights,
)
from tracing import attacks
from tracing.alignment import align
from tracing.models import DescribedModel, TensorSpec, describe
from zkcred.arrays import LazyModel
from zkcred.errors import MalformedInput


def assert_restored(base, suspect, copy, names=None, least=1.0):
    """Each number that comes back is the copy's, and at least the share `least` come back."""
    names = names or inner(base)
    aligned = align(base, suspect, names)
    assert list(aligned) == names
    for name in names:
        values = aligned[name]
        found = ~np.isnan(values)
        assert values.shape == base[name].shape
        assert np.array_equal(values[found], copy[name][found]), name
        assert found.mean() >= least, name
    return aligned


def counting(model, fetches):
    def fetch(name):
        fetches[name] += 1
        return model[name]

    return DescribedModel(describe(model), fetch)


def chain(layers, width):
    return {f"layer{i}": gaussian(width, width, seed=i + 100) for i in range(layers)}


def permuted_chain(model):
    rng, suspect = np.random.default_rng(0), {}
    columns = slice(None)
    for name, matrix in model.items():
        rows = rng.permutation(len(matrix))
        suspect[name], columns = matrix[rows][:, columns], rows
    return suspect


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_plain_copy_is_handed_on_after_one_glance_at_each_wanted_tensor(dtype):
    base, fetches = weights("resnet"), Counter()
    copy = dict(attacks.rounded(nudged(base), dtype))
    aligned = align(base, counting(copy, fetches), inner(base))
    assert fetches == dict.fromkeys(inner(base), 1)
    assert aligned.notes == ()
    assert all(aligned[name] is copy[name] for name in inner(base))


def test_alignment_imports_neither_scipy_nor_numba():
    code = "import sys, tracing.alignment; sys.exit(bool({'scipy', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def swapped_names(copy):
    a, b = "layer1.0.conv1.weight", "layer1.1.conv2.weight"
    return {**copy, a: copy[b], b: copy[a]}


def with_axes(*axes):
    return lambda copy: {
        name: array.transpose(axes).copy() if array.ndim == 4 else array.T
        for name, array in copy.items()
    }


LAYOUTS = {
    "prefixed": lambda copy: {f"module._orig_mod.{name}": copy[name] for name in copy},
    "renamed": renamed,
    "swapped names": swapped_names,
    "HWIO": with_axes(2, 3, 1, 0),
    "OHWI": with_axes(0, 2, 3, 1),
    "Fortran order": lambda copy: {name: np.asfortranarray(copy[name]) for name in copy},
    "flattened": lambda copy: {name: copy[name].ravel() for name in copy},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_names_and_layouts_are_undone_without_a_copy(layout):
    base = weights("resnet")
    copy = nudged(base)
    suspect = LAYOUTS[layout](copy)
    aligned = assert_restored(base, suspect, copy)
    name = "layer1.0.conv1.weight"
    assert any(np.shares_memory(aligned[name], array) for array in suspect.values())


@pytest.mark.parametrize("layout", ["renamed", "HWIO", "OHWI", "Fortran order"])
@pytest.mark.parametrize("base_layout", ["Fortran order", "HWIO"])
def test_a_permutation_is_undone_between_any_two_layouts(base_layout, layout):
    base = weights("resnet")
    copy, arrange = nudged(base), LAYOUTS[base_layout]
    suspect = LAYOUTS[layout](networks.permuted("resnet", copy))
    assert_restored(arrange(base), suspect, arrange(copy))


@pytest.mark.parametrize("noise", [0.02, 0.6])
@pytest.mark.parametrize("kind", KINDS)
def test_channels_units_heads_and_the_stream_are_put_back(kind, noise):
    base = weights(kind)
    copy = nudged(base, noise)
    aligned = assert_restored(base, renamed(networks.permuted(kind, copy)), copy, least=0.97)
    assert aligned.notes == ("permuted channels", "renamed tensors")


def test_a_permutation_of_one_layer_is_noticed_under_honest_names():
    base = weights("llama")
    copy = nudged(base)
    group = networks.groups("llama", copy)[-1]
    suspect = symmetries.permute(copy, [group], np.random.default_rng(0))
    aligned = assert_restored(base, suspect, copy)
    moved = {name for name in aligned if aligned[name] is not suspect[name]}
    assert moved == {slot.name for slot in group.slots}


@pytest.mark.parametrize("kind", ["resnet", "gpt2"])
def test_wild_scales_and_signs_do_not_hide_a_permutation(kind):
    base, rng = weights(kind), np.random.default_rng(0)
    copy = dict(attacks.rescaled(nudged(base), most=100))
    for name, array in copy.items():
        if array.ndim > 1:
            signs = np.outer(*(rng.choice([-1, 1], length) for length in array.shape[:2]))
            copy[name] = (array.T * signs.T).T.astype(np.float32)
    assert_restored(base, renamed(networks.permuted(kind, copy)), copy, least=0.95)


def test_a_folded_batch_norm_needs_no_copy():
    base = weights("resnet")
    folded = symmetries.fold_batch_norms(nudged(base))
    aligned = align(base, renamed(folded), inner(base))
    assert all(aligned[name] is folded[name] for name in inner(base))


@pytest.mark.parametrize("kind", KINDS)
def test_removed_channels_are_nan_and_nothing_else_is(kind):
    base = weights(kind)
    copy = nudged(base)
    smaller = networks.pruned(kind, networks.permuted(kind, copy))
    aligned = assert_restored(base, renamed(smaller), copy, least=0.6)
    assert all((~np.isnan(aligned[name])).sum() == smaller[name].size for name in aligned)
    assert "removed channels" in aligned.notes


def test_a_pruned_feature_map_is_followed_through_its_flattening():
    base = {"conv": gaussian(24, 3, 3, 3), "layer": gaussian(80, 24 * 9, seed=1)}
    copy, rng = nudged(base), np.random.default_rng(0)
    channels, units = rng.permutation(24)[:18], rng.permutation(80)[:60]
    dense = copy["layer"].reshape(80, 24, 9)[units][:, channels].reshape(60, -1)
    assert_restored(base, {"a": copy["conv"][channels], "b": dense}, copy, least=0.56)


def test_dropped_layers_are_missing_and_a_new_head_is_no_obstacle():
    base = weights("vit")
    copy = nudged(base)
    suspect = {**networks.permuted("vit", copy), "classifier.weight": gaussian(7, 96)}
    suspect = {name: array for name, array in suspect.items() if ".1." not in name}
    aligned = align(base, renamed(suspect), [*inner(base), "classifier.weight"])
    assert list(aligned) == [name for name in inner(base) if ".1." not in name]
    assert all(np.array_equal(aligned[name], copy[name]) for name in aligned)
    assert "missing tensors" in aligned.notes


def test_a_padded_vocabulary_still_leads_the_way():
    base = weights("llama")
    copy = nudged(base, 0.5)
    suspect = networks.permuted("llama", copy)
    words = ["model.embed_tokens.weight", "lm_head.weight"]
    suspect |= {name: np.pad(suspect[name], [(0, 12), (0, 0)]) for name in words}
    assert_restored(base, suspect, copy, [*words, *inner(base)])


@pytest.mark.parametrize("kind", KINDS)
def test_permutations_are_undone_with_no_axis_left_in_order(kind):
    base = weights(kind)
    copy = nudged(base, 0.05)
    suspect = networks.permuted(kind, copy)
    assert_restored(base, renamed({name: suspect[name] for name in inner(base)}), copy)


def fused_attention(state):
    state = dict(state)
    for name in [name for name in state if name.endswith("q_proj.weight")]:
        parts = [state.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        state[name.replace("q_proj", "qkv")] = np.concatenate(parts)
    return state


@pytest.mark.parametrize("kind", ["vit", "llama"])
def test_fused_and_split_attention_matrices_match_each_other(kind):
    base = weights(kind)
    copy = nudged(base)
    suspect = networks.permuted(kind, copy)
    fused = assert_restored(base, renamed(fused_attention(suspect)), copy)
    split = assert_restored(fused_attention(base), renamed(suspect), fused_attention(copy))
    assert "fused or padded tensors" in fused.notes
    assert "split tensors" in split.notes


def test_stacked_experts_match_separate_ones():
    base = {f"layer.expert{i}": gaussian(80, 48, seed=i) for i in range(12)}
    copy = nudged(base)
    stacked_base, stacked = ({"layers": np.stack(list(each.values()))} for each in (base, copy))
    assert_restored(base, {"experts": stacked["layers"][::-1, ::-1]}, copy)
    assert_restored(stacked_base, renamed(copy), stacked)


def test_attention_kernels_with_an_axis_for_heads_are_matched():
    base = weights("vit")
    copy = nudged(base)
    suspect = networks.permuted("vit", copy)
    for name in inner(base):
        if "attention" in name:
            suspect[name] = suspect[name].T.reshape((6, 16, 96) if "o_" in name else (96, 6, 16))
    assert_restored(base, suspect, copy)


def test_tied_tensors_are_both_found_in_their_one_copy():
    base = {"layer": gaussian(60, 40), "layer.tied": gaussian(60, 40)}
    copy = nudged(base)["layer"]
    assert_restored(base, {"only": copy}, {"layer": copy, "layer.tied": copy})
    assert_restored(base, {"only": copy[::-1]}, {"layer.tied": copy}, ["layer.tied"])


def test_batch_norm_scales_follow_their_channels():
    base = weights("resnet")
    names = [name for name in base if base[name].ndim == 1 and name.endswith("weight")]
    copy = nudged(base)
    copy |= {name: base[name] + gaussian(len(base[name]), seed=7) / 10 for name in names}
    assert_restored(base, renamed(networks.permuted("resnet", copy)), copy, names)


def test_scales_that_were_all_one_are_matched_by_name_if_nothing_moved():
    base = {"layer": gaussian(40, 40), "gain": np.ones(40, np.float32)}
    copy = {"layer": nudged(base)["layer"], "gain": 1 + gaussian(40) / 10}
    assert_restored(base, copy, copy, ["layer", "gain"])


def test_scales_that_drifted_are_not_mistaken_for_their_biases():
    shared = gaussian(400, seed=1) / 50
    base = {"layer": gaussian(40, 40), "gain": 1 + shared, "bias": shared + gaussian(400) / 100}
    copy = {
        "layer": base["layer"],
        "gain": base["gain"] + gaussian(400, seed=2) / 3,
        "bias": base["bias"] + gaussian(400, seed=3) / 80,
    }
    assert align(base, copy, ["gain"])["gain"] is copy["gain"]


def test_a_layer_that_drifted_past_recognition_keeps_its_name_if_nothing_moved():
    base = weights("llama")
    copy, name = nudged(base), inner(base)[3]
    copy[name] = nudged(base, 8)[name]
    assert_restored(base, copy, copy)


DECOYS = {
    "noise": lambda base: weights("resnet", seed=5),
    "the base itself": lambda base: base,
    "a relative of the base": lambda base: nudged(base, 0.1, seed=9),
}


@pytest.mark.parametrize("permute", [False, True])
@pytest.mark.parametrize("decoy", DECOYS)
def test_decoys_under_the_right_names_do_not_hide_the_copy(decoy, permute):
    base = weights("resnet")
    copy = nudged(base)
    hidden = renamed(networks.permuted("resnet", copy) if permute else copy)
    assert_restored(base, {**DECOYS[decoy](base), **hidden}, copy)


@pytest.mark.filterwarnings("error")
def test_junk_is_skipped_and_bad_values_are_handed_on():
    base = weights("resnet")
    copy = {name: array.copy() for name, array in nudged(base).items()}
    for name in inner(base):
        copy[name].flat[::97], copy[name].flat[5::101] = np.inf, 3e38
    shape = base["layer1.0.conv1.weight"].shape
    suspect = renamed(networks.permuted("resnet", copy))
    suspect |= {kind: np.ones(shape, kind) for kind in ("bool", "complex64", "uint64")}
    suspect |= {str(value): np.full(shape, value) for value in (0, np.nan, 1e300, 1e-42)}
    suspect |= {"empty": np.ones((0, 32)), "deep": np.ones((2,) * 10), "long": gaussian(2, 32)}

    def fetch(name):
        if name == "broken":
            raise MalformedInput("not an array")
        return suspect[name]

    assert_restored(base, LazyModel(["broken", *suspect], fetch), copy)


def mangled(array, rng):
    """A random run of things that make no sense to do to a tensor."""
    for _ in range(rng.integers(4) * bool(array.ndim)):
        axis = rng.integers(array.ndim)
        length = array.shape[axis]
        turn = np.linalg.qr(rng.normal(size=(length, length))).Q
        array = [
            array.take(rng.permutation(length), axis),
            array.take(rng.integers(length, size=rng.integers(1, 2 * length + 1)), axis),
            array.take(np.arange(rng.integers(length) + 1), axis),
            np.moveaxis(np.nan_to_num(np.moveaxis(array, axis, -1), 1, 0, 0, 0) @ turn, -1, axis),
            np.where(rng.random(array.shape) < rng.random(), rng.choice([0, np.nan, 1e300]), array),
            array * 10.0 ** rng.integers(-40, 16),
            array.T,
        ][rng.integers(7)]
    return array


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
def test_no_mangling_is_an_error(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        widths = rng.choice([1, 2, 3, 8, 16, 24, 64, 200], 3)
        shapes = [
            (*rng.choice(widths, 2), 3, 2)[: rng.choice([0, 1, 2, 2, 2, 3, 4])] for _ in range(6)
        ]
        base = {f"t{i}": rng.normal(size=shape) for i, shape in enumerate(shapes)}
        base = {name: np.asarray(array * (rng.random() > 0.1)) for name, array in base.items()}
        with np.errstate(all="ignore"):
            suspect = renamed({name: mangled(array, rng) for name, array in base.items()})
        aligned = align(base, suspect, list(base)[1:]) or {}
        assert all(aligned[name].shape == base[name].shape for name in aligned)


@pytest.mark.parametrize("rename", [dict, renamed])
@pytest.mark.parametrize("kind", KINDS)
def test_other_weights_of_one_architecture_align_as_they_are(kind, rename):
    base, other = weights(kind), weights(kind, seed=1)
    aligned = align(base, rename(other), inner(base))
    assert all(any(aligned[name] is array for array in other.values()) for name in inner(base))
    assert "permuted channels" not in aligned.notes


@pytest.mark.parametrize(("kind", "other"), [("resnet", "gpt2"), ("gpt2", "vit"), ("vit", "gpt2")])
def test_another_architecture_does_not_align(kind, other):
    assert align(weights(kind), weights(other, seed=1), inner(weights(kind))) is None
    assert align(weights(kind), {}, inner(weights(kind))) is None


@pytest.mark.parametrize("change", [dict, permuted_chain, attacks.shuffled])
def test_work_grows_in_step_with_the_number_of_equal_tensors(change):
    base, fetches = chain(300, 32), Counter()
    copy = nudged(base)
    assert_restored(base, counting(renamed(change(copy)), fetches), copy)
    assert fetches.total() < 20 * len(base)


def test_the_search_of_unrelated_weights_ends_early():
    base, fetches = chain(300, 32), Counter()
    other = {name: gaussian(32, 32, seed=seed) for seed, name in enumerate(base, 1000)}
    align(base, counting(other, fetches), list(base))
    assert fetches.total() < 5 * len(base)


def test_memory_does_not_grow_with_the_model():
    def peak(layers):
        specs = {f"layer{i}": TensorSpec(np.dtype(np.float32), (256, 256)) for i in range(layers)}
        order = np.random.default_rng(0).permutation(256)
        base = DescribedModel(specs, lambda name: gaussian(256, 256, seed=int(name[5:])))
        suspect = DescribedModel(specs, lambda name: base[name][order][:, order])
        tracemalloc.start()
        aligned = align(base, suspect, list(base))
        assert all(np.array_equal(aligned[name], base[name]) for name in base)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(24) - peak(6) < 0.25 * 18 * 4 * 256**2
