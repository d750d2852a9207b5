"""Decoys, junk and unrelated weights neither hide a copy nor break the alignment."""

import numpy as np
import pytest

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
from tracing.alignment import align
from zkcred.arrays import LazyModel
from zkcred.errors import MalformedInput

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
    steps = rng.integers(4)
    for _ in range(steps if array.ndim else 0):
        axis = rng.integers(array.ndim)
        length = array.shape[axis]
        rotation = np.linalg.qr(rng.normal(size=(length, length))).Q
        array = [
            array.take(rng.permutation(length), axis),
            array.take(rng.integers(length, size=rng.integers(1, 2 * length + 1)), axis),
            array.take(np.arange(rng.integers(length) + 1), axis),
            np.moveaxis(
                np.nan_to_num(np.moveaxis(array, axis, -1), 1, 0, 0, 0) @ rotation, -1, axis
            ),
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
