"""Whatever was done to a model, `align` gives back its numbers in the base's order."""

import numpy as np
import pytest

from benchmarks.support import symmetries
from tests.tracing.alignment import networks
from tests.tracing.alignment.networks import (
    KINDS,
    assert_restored,
    gaussian,
    inner,
    nudged,
    renamed,
    weights,
)
from tracing import attacks
from tracing.alignment import align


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
def test_channels_units_attention_heads_and_the_stream_are_put_back(kind, noise):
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


def test_dropped_layers_are_missing_and_a_new_output_layer_is_no_obstacle():
    base = weights("vit")
    copy = nudged(base)
    suspect = {**networks.permuted("vit", copy), "classifier.weight": gaussian(7, 96)}
    suspect = {name: array for name, array in suspect.items() if ".1." not in name}
    aligned = align(base, renamed(suspect), [*inner(base), "classifier.weight"])
    assert list(aligned) == [name for name in inner(base) if ".1." not in name]
    assert all(np.array_equal(aligned[name], copy[name]) for name in aligned)
    assert "missing tensors" in aligned.notes


def test_a_padded_vocabulary_still_gives_the_first_order():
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


def test_a_few_misplaced_channels_do_not_cost_a_drifted_layer_its_name():
    base = weights("llama")
    copy, (damaged, drifted) = nudged(base), inner(base)[3:5]
    copy[drifted] = nudged(base, 8)[drifted]
    copy[damaged] = nudged(base, 0.7)[damaged][np.r_[1, 0, 2:96]]
    aligned = align(base, copy, inner(base))
    assert aligned[damaged] is not copy[damaged]
    assert aligned[drifted] is copy[drifted]


def test_a_name_counts_for_nothing_once_channels_were_permuted():
    base = weights("llama")
    copy, name = nudged(base), inner(base)[3]
    copy[name] = nudged(base, 8)[name]
    assert name not in align(base, networks.permuted("llama", copy), inner(base))


def test_a_layer_that_drifted_past_recognition_keeps_its_name_if_nothing_moved():
    base = weights("llama")
    copy, name = nudged(base), inner(base)[3]
    copy[name] = nudged(base, 8)[name]
    assert_restored(base, copy, copy)
