import random
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

from benchmarks.support import packers
from tests.tracing.formats.samples import read
from tracing.formats import describe
from tracing.formats.packed import unpacked, unread_packing

WEIGHT = np.random.default_rng(0).normal(0, 0.05, (96, 384)).astype(np.float32)
PACKINGS = {
    **{f"GPTQ of {bits} bits": partial(packers.gptq, bits=bits) for bits in (2, 3, 4, 8)},
    "GPTQ out of order": partial(packers.gptq, symmetric=False, shuffled=True),
    "GPTQ without g_idx": partial(packers.gptq, group=256, listed=False),
    "GPTQ v2": partial(packers.gptq, version=2),
    "GPTQ v2, asymmetric": partial(packers.gptq, version=2, symmetric=False),
    "AWQ": packers.awq,
    "NF4": packers.bitsandbytes_4bit,
    "FP4": partial(packers.bitsandbytes_4bit, kind="fp4"),
    "NF4, nested": partial(packers.bitsandbytes_4bit, nested=True),
    "NF4 for FSDP": partial(packers.bitsandbytes_4bit, storage=ml_dtypes.bfloat16),
    "LLM.int8": packers.bitsandbytes_int8,
    "W4A16": packers.compressed_integers,
    "W3A16, asymmetric": partial(packers.compressed_integers, bits=3, symmetric=False),
    "W4A16 out of order": partial(packers.compressed_integers, shuffled=True),
    "W8A16 by row": partial(packers.compressed_integers, bits=8, group=384),
    "int8 in groups": packers.compressed_int8,
    "FP8 in blocks": packers.fp8_blocks,
    "FP8 as DeepSeek": partial(packers.fp8_blocks, scale="weight_scale_inv"),
    "NVFP4": packers.compressed_fp4,
    "MXFP4": partial(packers.compressed_fp4, mode="mxfp4"),
    "MLX mxfp4": packers.mlx_fp4,
    "MLX nvfp4": partial(packers.mlx_fp4, mode="nvfp4"),
    **{
        f"MLX of {bits} bits in {group}": partial(packers.mlx, bits=bits, group=group)
        for bits in (2, 3, 4, 5, 6, 8)
        for group in (32, 64, 128)
    },
}


def layer(tensors):
    return {f"layer.{part}": array for part, array in tensors.items()}


def restored(tensors):
    model = unpacked(layer(tensors))
    assert {name: (a.dtype, a.shape) for name, a in model.items()} == model.specs
    return model["layer.weight"]


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_weight_is_what_its_library_would_compute_with(packing):
    tensors, expected = PACKINGS[packing](WEIGHT)
    assert np.corrcoef(expected.ravel(), WEIGHT.ravel())[0, 1] > 0.85
    np.testing.assert_allclose(restored(tensors), expected, atol=1e-6)
    assert unread_packing(layer(tensors)) is None


def test_a_stack_of_experts_is_unpacked():
    tensors, expected = packers.mlx(WEIGHT.reshape(4, 24, 384))
    np.testing.assert_allclose(restored(tensors), expected, atol=1e-6)


def test_the_experts_of_gpt_oss_are_what_transformers_computes_with():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(2, 6, 3, 16), dtype=np.uint8)
    scales = rng.integers(120, 130, size=(2, 6, 3), dtype=np.uint8)
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float()
    assert np.array_equal(unpacked({"up_blocks": blocks, "up_scales": scales})["up"], expected)


@pytest.mark.parametrize("quantisation", ["float32", "bfloat16", "int8", "int16"])
def test_a_ctranslate2_file_gives_the_numbers_that_it_stands_for(tmp_path, quantisation):
    model = {"layer.weight": WEIGHT, "layer.bias": WEIGHT[0]}
    expected = packers.write_ctranslate2(tmp_path / "model.bin", model, quantisation)
    found = read(tmp_path, suspect=True)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name].astype("f4"), array.astype("f4"), atol=1e-6)


def test_awq_in_ctranslate2_is_unpacked():
    tensors, expected = packers.awq(WEIGHT)
    names = {"qweight": "weight", "scales": "weight_scale", "qzeros": "weight_zero"}
    renamed = {names[part]: array for part, array in tensors.items()}
    np.testing.assert_allclose(restored(renamed), expected, atol=1e-6)


def test_a_model_with_nothing_packed_is_left_alone():
    model = layer({"weight": WEIGHT, "scales": WEIGHT[0], "weight_scale": WEIGHT[0]})
    assert unpacked(model) is model
    assert unread_packing(model) is None


@pytest.mark.parametrize(
    ("packing", "part", "real"),
    [
        ("AWQ", "weight", WEIGHT),
        ("AWQ", "scales", WEIGHT[:12, :96]),
        ("NF4 for FSDP", "weight", WEIGHT[:12]),
        ("FP8 in blocks", "weight", WEIGHT.astype(ml_dtypes.float8_e4m3fn)),
    ],
)
def test_junk_does_not_hide_a_real_weight_by_claiming_it_as_a_part(packing, part, real):
    model = unpacked(layer(PACKINGS[packing](WEIGHT)[0] | {part: real}))
    assert any(array is real for array in model.values())


def test_nor_by_claiming_its_codes_for_other_scales():
    tensors, expected = packers.bitsandbytes_int8(WEIGHT)
    for stored in (
        {"weight_scale": np.zeros(1)} | tensors,
        tensors | {"weight_scale": np.zeros(1)},
    ):
        matrices = [array for array in unpacked(layer(stored)).values() if array.ndim == 2]
        assert any(np.allclose(array, expected) for array in matrices)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"W_q": np.ones((4, 4), np.uint8)}, "packed by HQQ"),
        ({"trellis": np.ones((4, 4), np.int16)}, "packed by EXL3"),
        ({"qweight": np.ones((4, 4), np.int32)}, "'layer.qweight' is not read (it has no scales)"),
    ],
)
def test_a_packing_that_is_not_read_is_named(tensors, message):
    assert message in unread_packing(layer(tensors))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("packing", PACKINGS)
def test_parts_that_make_no_sense_never_give_a_traceback(packing):
    rng, (tensors, _) = random.Random(0), PACKINGS[packing](WEIGHT[:32, :256])
    changes = [np.transpose, np.ravel, np.zeros_like, lambda a: a.ravel()[:1].reshape(())]
    changes += [
        lambda a: a[None],
        lambda a: np.atleast_1d(a)[:1],
        lambda a: np.atleast_1d(a)[..., 1:],
    ]
    changes += [lambda a: np.tile(a, 2), lambda a: np.full_like(a, 127), lambda a: a[..., None]]
    for dtype in ("bool", "int8", "uint8", "int32", "uint32", "uint64", "float64", "complex64"):
        changes.append(lambda a, dtype=dtype: np.ones(a.shape, dtype))
    for _ in range(120):
        changed = dict(tensors)
        for part in rng.choices(list(tensors), k=rng.randint(1, 2)):
            changed[part] = np.asarray(rng.choice(changes)(changed[part]))
        model = unpacked(layer(changed))
        assert all(array.shape == describe(model)[name].shape for name, array in model.items())
