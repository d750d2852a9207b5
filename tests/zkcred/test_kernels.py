import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.zkcred import reference as ref
from zkcred._kernels import network, sparse
from zkcred._kernels.simd import LANES
from zkcred._kernels.sponge import Sponge, hash_rows


@pytest.mark.parametrize("category", [1, 5])
def test_the_sponge_is_turboshake_at_every_length_around_a_block(category):
    p, generator = ref.SETS[category], np.random.default_rng(0)
    salt = generator.integers(2**64, size=p.h // 8, dtype=np.uint64)
    sponge = Sponge(np.empty((25, LANES), np.uint64), salt, 21 if category == 1 else 17)
    for length in range(45):
        left, right = (
            generator.integers(2**64, size=(40, n), dtype=np.uint64) for n in (length, 1)
        )
        indices, out = generator.permutation(40)[: 1 + length % 35], np.zeros((40, 45), np.uint64)
        hash_rows(sponge, np.int64(9), indices, left, right, out)
        for i in range(40):
            expected = ref.xof(p, salt.tobytes(), 9, i, 360, left[i].tobytes() + right[i].tobytes())
            assert out[i].tobytes() == (expected if i in indices else bytes(360))


@pytest.mark.parametrize("length", [32, 96, 1280, 2432])
def test_the_network_sorts(length):
    generator = np.random.default_rng(0)
    values = np.hstack(
        [generator.random((length, 32)), generator.random((length, 224)) < generator.random(224)]
    )
    places = np.arange(length) + np.arange(length) // 32
    rows = np.full((length // 32 * network.PITCH, 256), np.inf)
    rows[places] = values
    for step in network.sorting_network(length):
        block = step[: network.BLOCK] // network.ROW_SCALE
        for i, j in network.PATTERNS[step[network.PATTERN]]:
            x, y = rows[block[i]], rows[block[j]]
            rows[block[i]], rows[block[j]] = np.minimum(x, y), np.maximum(x, y)
    assert (rows[places] == np.sort(values, axis=0)).all()


def decoded(p, data):
    vectors = np.zeros((1, p.m // 64), np.uint64)
    valid = sparse.decode(np.frombuffer(bytearray(data), np.uint8), np.arange(1), p.w, vectors)
    return ref.number(vectors.tobytes()) if valid else None


@given(st.sampled_from(list(ref.SETS.values())), st.randoms(use_true_random=True), st.data())
def test_a_sparse_vector_has_exactly_one_encoding(p, generator, data):
    low = data.draw(st.integers(0, p.m - p.w))  # the ends crowd the ones together
    high = data.draw(st.integers(low + p.w, p.m))
    t = sum(1 << position for position in generator.sample(range(low, high), p.w))
    vectors = np.frombuffer(bytearray(ref.le(t, p.m // 8)), np.uint64)[None]
    out = np.zeros(p.size("sparse"), np.uint8)
    sparse.encode(vectors, np.arange(1), p.w, out)
    assert out.tobytes() == ref.sparse(p, t)
    assert decoded(p, out.tobytes()) == t
    for bit in range(8 * len(out) - 1):
        changed = ref.le(ref.number(out.tobytes()) ^ generator.choice([1, 3]) << bit, len(out))
        if (other := decoded(p, changed)) is not None:
            assert other != t
            assert other.bit_count() == p.w
