import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from blake3 import blake3
from scipy import stats

import zkcred
from tests.tracing.carriers.spread.subjects import INNER, Subject, changed, network, standard
from tracing.carriers.interface import Context, Fitted
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.carriers.spread.floats import narrow, widen
from tracing.carriers.spread.marking import mark
from tracing.carriers.spread.sites import Grid, Site
from tracing.derivation import derive
from tracing.models import DescribedModel, describe
from zkcred.errors import MalformedInput

f32 = np.float32


def specified_weight(w, index, amplitude, grid, key, row):
    """One weight of a copy, from spec/spread.md alone."""
    n = len(row)
    word = int.from_bytes(
        blake3(key=derive(key, "spread", "words")).digest(2, seek=2 * index), "little"
    )
    shift = blake3(key=derive(key, "spread", "shifts")).digest(8, seek=8 * (index // n))
    sign = f32(1 if row[(index + int.from_bytes(shift, "little")) % n] else -1)
    t = (f32(word) - f32(32767.5)) / f32(32768)
    g = t * (f32(1.1465) + f32(0.5083) * (t * t) + f32(0.0568) / (f32(1.0353) - t * t))
    target = w + amplitude * g * sign

    def binade(x):
        return 2.0 ** (math.frexp(x)[1] - 1)

    step = max(
        binade(target) * 2.0 ** (1 - grid.precision), binade(amplitude) / 4096, 2.0**grid.finest
    )
    scaled = target / f32(step)
    up = scaled - np.floor(scaled) > (word % 256 + 0.5) / 256
    return (np.floor(scaled) + up) * f32(step)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_copy_is_what_the_specification_says(dtype):
    subject = Subject(changed(network(), lambda w: w.astype(dtype)))
    copy, rng = subject.copy(), np.random.default_rng(0)
    for site in subject.carrier.sites:
        before, after = (model[site.names[0]].ravel() for model in (subject.base, copy))
        for i in map(int, rng.integers(site.size, size=150)):
            amplitude = site.rows[i // site.shape[1]] * site.columns[i % site.shape[1]]
            row = subject.code.row(0)
            expected = specified_weight(
                f32(before[i]), site.start + i, amplitude, site.grid, subject.key, row
            )
            assert f32(after[i]) == expected


def test_the_published_vector_never_changes():
    base = {"w": ((np.arange(4096) * 37 % 255 - 127) / 256).astype(f32).reshape(64, 64)}
    site = Site(("w",), 0, Grid(24, -126), np.full(64, 2**-7, f32), np.ones(64, f32))
    copy = mark(base, [site], bytes(range(32)), np.arange(100, dtype=np.uint8) % 2).model
    assert (
        blake3(copy["w"].astype("<f4").tobytes()).hexdigest()
        == "e48fc7977ebb5ee0a3e43c346e48d99ffbae93752e2b1b7bbfbd77a6c2f68b5e"
    )


def test_coefficients_are_near_gaussian_and_independent_between_keys():
    def coefficients(subject):
        site = subject.carrier.sites[1]
        moves = subject.copy()[INNER[1]] - subject.base[INNER[1]]
        return (moves.reshape(site.shape) / np.outer(site.rows, site.columns)).ravel()

    first, second = coefficients(standard()), coefficients(Subject(network(), seed=1))
    assert stats.kstest(first, "norm").statistic < 0.01
    assert abs(np.corrcoef(np.abs(first), np.abs(second))[0, 1]) < 0.01


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "bfloat16", "float8_e4m3fn", ">f4"]
)
def test_a_copy_keeps_dtypes_shapes_and_order_and_reads_back(dtype):
    subject = Subject(changed(network(), lambda w: (w * 16).astype(dtype)))
    embedding = subject.embed()
    copy = dict(embedding.model)
    assert list(describe(copy).items()) == list(describe(subject.base).items())
    assert np.mean(embedding.read_back(copy) * subject.signs()) == pytest.approx(1, abs=0.05)
    assert subject.named(copy) == [0]


def test_the_read_back_comes_from_the_rounded_output():
    subject = Subject(changed(network(), lambda w: w.astype("bfloat16")), strength=1e-5)
    embedding = subject.embed()
    assert np.mean(embedding.read_back(embedding.model) * subject.signs()) < 0.5


def test_the_read_back_counts_a_tensor_once_however_often_it_is_fetched():
    subject = Subject(changed(network(), lambda w: w.astype("bfloat16")))
    once, often = subject.embed(), subject.embed()
    for _ in range(3):
        often.model[INNER[0]]
    assert np.array_equal(once.read_back(once.model), often.read_back(often.model))


def test_editing_a_copy_never_reaches_the_base():
    subject = Subject(network())
    for tensor in subject.copy().values():
        tensor[...] = 0
    assert zkcred.digest(subject.base) == zkcred.digest(network())


def test_memory_layout_changes_no_byte_of_a_copy():
    strided = Subject(changed(network(), np.asfortranarray))
    assert zkcred.digest(strided.copy()) == zkcred.digest(standard().copy())


def test_threads_change_no_byte_of_a_copy_or_of_its_reading(monkeypatch):
    subject = Subject({"w": np.random.default_rng(0).standard_normal((1800, 1500), f32)})
    results = []
    for threads in (1, 3):
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(threads))
        embedding = subject.embed()
        copy = dict(embedding.model)
        readout = subject.carrier.read(copy)
        results.append((copy["w"], embedding.read_back(copy), readout.values, readout.coverage.fit))
    for alone, shared in zip(*results, strict=True):
        assert np.array_equal(alone, shared)


def test_zeros_stay_zero_and_the_largest_values_stay_finite():
    def spike(weights):
        spread = np.random.default_rng(0).uniform(0, 65504, weights.shape)
        return np.where(weights < 0, 0, spread).astype(np.float16)

    subject = Subject(changed(network(), spike, INNER[:1]))
    before, after = subject.base[INNER[0]], subject.copy()[INNER[0]]
    assert not np.array_equal(before, after)
    assert not after[before == 0].any()
    assert np.isfinite(after).all()


@pytest.mark.parametrize(
    ("cores", "bytes_ahead", "most"), [("1", 32 << 20, 8 << 20), ("2", 2 << 20, 16 << 20)]
)
def test_marking_and_reading_hold_a_few_tensors_at_a_time(monkeypatch, cores, bytes_ahead, most):
    """On two cores the peak depends on the threads' timing. The model has 32 MB."""
    monkeypatch.setenv("NUMBA_NUM_THREADS", cores)
    monkeypatch.setattr("zkcred.threads._MOST_BYTES_AHEAD", bytes_ahead)
    rng = np.random.default_rng(0)
    subject = Subject({str(i): rng.standard_normal((512, 512), f32) for i in range(32)})
    subject.carrier.read(standard().copy())  # loading the kernels allocates too
    lazy = DescribedModel(describe(subject.base), subject.embed().model.__getitem__)
    subject.carrier.read(lazy)
    tracemalloc.start()
    try:
        assert subject.carrier.read(lazy).coverage.fit > 0.99
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_finite_half_survives_widening_and_narrowing(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    expected = values.astype(f32)
    finite = np.isfinite(expected)
    assert np.array_equal(widen(values)[finite], expected[finite])
    assert not np.isfinite(widen(values)[~finite]).any()
    back = np.empty(finite.sum(), dtype)
    narrow(expected[finite], back)
    assert back.tobytes() == values[finite].tobytes()


def test_stored_settings_of_another_shape_are_refused():
    fitted = standard().fitted
    damaged = [
        Fitted({**fitted.settings, "sites": [["w", 1]]}, fitted.arrays),
        Fitted(fitted.settings, {"scales": fitted.arrays["scales"][1:]}),
    ]
    for each in damaged:
        with pytest.raises(MalformedInput, match="settings"):
            SpreadCarrier(Context({}, bytes(32), 1, each))
