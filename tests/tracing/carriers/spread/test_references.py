"""References round as the real quantisers do, and their means and gains are those of real marks."""

import gguf
import numpy as np
import pytest

from tracing import attacks
from tracing.carriers.spread.references import REFERENCES, Weights

UP, DOWN = "layers.9.mlp.up_proj.weight", "layers.0.mlp.down_proj.weight"


def weights(rows=16, width=512):
    return np.random.default_rng(0).normal(0, 0.1, (rows, width)).astype(np.float32)


def expected(reference, values, amplitude=0.0, name=UP):
    amplitudes = np.full_like(values, amplitude)
    return REFERENCES[reference](Weights((name,), values, amplitudes, True, 32))


def by_gguf(kind):
    stored = gguf.GGMLQuantizationType[kind]
    return lambda values: gguf.dequantize(gguf.quantize(values, stored), stored)


ORACLES = {
    "Q8_0 rounding": by_gguf("Q8_0"),
    "Q5_0 rounding": by_gguf("Q5_0"),
    "Q4_0 rounding": by_gguf("Q4_0"),
    "int8 rounding": lambda values: attacks.quantised({"w": values}, 8)["w"],
    "int4 rounding": lambda values: attacks.quantised({"w": values}, 4)["w"],
    "70% pruning": lambda values: attacks.pruned({"w": values}, 0.7)["w"],
}


@pytest.mark.parametrize("reference", ORACLES)
def test_without_a_mark_a_reference_is_the_changed_base(reference):
    values = weights()
    same = np.isclose(expected(reference, values)[0], ORACLES[reference](values), atol=1e-6)
    assert same.mean() > 0.97  # llama.cpp picks a level before it rounds the step


@pytest.mark.parametrize("reference", ["Q4_0 rounding", "int4 rounding", "70% pruning"])
def test_means_and_gains_are_those_of_marks_that_were_changed_so(reference):
    values, amplitude = weights(), 0.001
    marks = np.random.default_rng(1).normal(0, amplitude, (400, *values.shape)).astype(np.float32)
    changed = np.stack([ORACLES[reference](values + mark) for mark in marks])
    means, gains = expected(reference, values, amplitude)
    plain = ORACLES[reference](values)
    assert np.std(changed.mean(0) - means) < 0.4 * np.std(changed.mean(0) - plain)
    measured = ((changed - changed.mean(0)) * marks).mean(0) / amplitude**2
    assert np.corrcoef(measured.ravel(), gains.ravel())[0, 1] > 0.9
    assert gains.mean() == pytest.approx(measured.mean(), rel=0.2)


@pytest.mark.parametrize(("name", "block", "levels"), [(UP, 32, 16), (DOWN, 16, 64)])
def test_q4_k_m_has_its_levels_and_beats_plain_rounding_to_as_many(name, block, levels):
    values = weights()
    rounded = expected("Q4_K_M rounding", values, name=name)[0].reshape(-1, block)
    blocks = values.reshape(-1, block)
    assert max(len(np.unique(each)) for each in rounded) <= levels
    step = np.abs(blocks).max(1, keepdims=True) / (levels / 2 - 1)
    plain = np.std(np.rint(blocks / step) * step - blocks)
    assert 0.6 * plain < np.std(rounded - blocks) < plain


def test_q4_k_m_falls_back_for_rows_that_fit_no_super_block():
    values = weights(width=96)
    for name, fallback in [(UP, "Q5_0 rounding"), (DOWN, "Q8_0 rounding")]:
        assert np.array_equal(
            expected("Q4_K_M rounding", values, name=name), expected(fallback, values)
        )
    assert expected("Q4_K_M rounding", weights(width=50)) is None


@pytest.mark.parametrize("reference", ["Q4_K_M rounding", *ORACLES])
@pytest.mark.parametrize("name", [UP, DOWN])
def test_dead_and_constant_rows_stay_finite(reference, name):
    values = weights()
    values[0], values[1], values[2] = 0, 0.5, -0.5
    assert np.isfinite(expected(reference, values, 0.001, name)).all()


@pytest.mark.parametrize("reference", ["int4 rounding", "50% pruning"])
def test_an_unmarked_weight_on_a_boundary_has_no_great_gain(reference):
    values = np.tile(np.float32([7, 3.5, 3.5, 0.5]), (4, 8))
    assert expected(reference, values)[1].max() <= 1
