"""Alignment's work and memory stay in proportion, and a plain copy costs next to nothing."""

import subprocess
import sys
import tracemalloc
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from tests.tracing.alignment.networks import (
    assert_restored,
    gaussian,
    inner,
    nudged,
    renamed,
    weights,
)
from tracing import attacks
from tracing.alignment import align
from tracing.models import DescribedModel, TensorSpec, describe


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
def test_a_plain_copy_is_handed_on_after_one_fetch_of_each_wanted_tensor(dtype):
    base, fetches = weights("resnet"), Counter()
    copy = dict(attacks.rounded(nudged(base), dtype))
    aligned = align(base, counting(copy, fetches), inner(base))
    assert fetches == dict.fromkeys(inner(base), 1)
    assert aligned.notes == ()
    assert all(aligned[name] is copy[name] for name in inner(base))


def test_alignment_imports_neither_scipy_nor_numba():
    code = "import sys, tracing.alignment; sys.exit(bool({'scipy', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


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
