import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from tests.registries import small_model
from tests.tracing.formats.exports import FLOAT, Calibration, onnx_model, perceptron, write_ort
from tests.tracing.formats.samples import assert_same, read
from tracing import open_model
from zkcred.errors import MalformedInput, UnsupportedModel

RNG = np.random.default_rng(0)
SHAPES = {"table": (50, 6), "kernel": (8, 6, 1, 1), "bias": (8,), "matrix": (8, 8), "gemm": (5, 8)}
WEIGHTS = {
    name: (RNG.uniform(-1, 1, shape) * RNG.uniform(0.3, 1, shape[-1])).astype(np.float32)
    for name, shape in SHAPES.items()
}


def suspect(path, model=None):
    if model:
        onnx.save(model, path)
    return read(path, suspect=True)


def network():
    nodes = [
        helper.make_node("Gather", ["table", "x"], ["a"]),
        helper.make_node("Unsqueeze", ["a", "axes"], ["b"]),
        helper.make_node("Conv", ["b", "kernel", "bias"], ["c"]),
        helper.make_node("Flatten", ["c"], ["d"]),
        helper.make_node("MatMul", ["d", "matrix"], ["e"]),
        helper.make_node("Gemm", ["e", "gemm"], ["y"], transB=1),
    ]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.INT64, [50])]
    outputs = [helper.make_tensor_value_info("y", FLOAT, [50, 5])]
    return onnx_model(nodes, {**WEIGHTS, "axes": np.array([2, 3])}, inputs, outputs)


def contrib_model(operator, feed, constants, outputs=("y",), **attributes):
    """One of onnxruntime's own operators, whose inputs are the feed and then the constants."""
    node = helper.make_node(operator, [*feed, *constants], outputs, **attributes)
    node.domain = "com.microsoft"
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    model = onnx_model([node], constants, inputs, [helper.make_tensor_value_info("y", FLOAT, None)])
    model.opset_import.append(helper.make_opsetid(node.domain, 1))
    return model


def computed(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def computed_matrix(path, rows):
    return computed(path, ({"x0": x[None]} for x in np.eye(rows, dtype=np.float32)))


def assert_rounded(path, operator, weights):
    assert operator in [node.op_type for node in onnx.load(path).graph.node]
    found = suspect(path)
    for name, weight in weights.items():
        assert 0 < abs(found[f"{name}_quantized"] - weight).max() < 0.01, name


def test_weights_come_in_the_order_of_use_and_only_from_a_suspect(tmp_path):
    model = small_model(width=8)
    found = suspect(tmp_path / "m", perceptron(model))
    assert_same(found, {f"onnx::{i}": array.T for i, array in enumerate(model.values())})
    with pytest.raises(UnsupportedModel, match="only be traced"):
        open_model(tmp_path / "m")


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "dynamic, fused", "QDQ", "QOperator"])
def test_int8_weights_come_back_to_within_their_rounding(tmp_path, form, per_channel):
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(network(), source)
    if form.startswith("dynamic"):
        quantize_dynamic(source, path, per_channel=per_channel, weight_type=QuantType.QUInt8)
    else:
        calibration = Calibration({"x": np.arange(50)})
        quantize_static(source, path, calibration, QuantFormat[form], per_channel=per_channel)
    if form.endswith("fused"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        onnxruntime.InferenceSession(path, options)
        path = tmp_path / "fused.onnx"
    found = suspect(path).values()
    for name, weight in WEIGHTS.items():
        forms = [weight.ravel(), weight.T.ravel()]
        errors = [
            abs(a.ravel() - form).max() for a in found if a.size == weight.size for form in forms
        ]
        assert min(errors) < 0.005, name


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_int4_weights_are_those_that_onnxruntime_computes_with(tmp_path, form, symmetric):
    model = {"w": RNG.normal(size=(24, 80)).astype(np.float32), "b": np.zeros(24, np.float32)}
    quantiser = MatMulNBitsQuantizer(
        perceptron(model), block_size=32, is_symmetric=symmetric, quant_format=QuantFormat[form]
    )
    quantiser.process()
    onnx.save(quantiser.model.model, tmp_path / "m", save_as_external_data=True, size_threshold=0)
    rows = computed_matrix(tmp_path / "m", 80)
    np.testing.assert_allclose(next(iter(suspect(tmp_path / "m").values())), rows, atol=1e-5)


@pytest.mark.parametrize("symmetric", [False, True])
def test_an_int4_embedding_comes_back_to_within_its_rounding(tmp_path, symmetric):
    quantiser = MatMulNBitsQuantizer(
        network(), block_size=16, is_symmetric=symmetric, op_types_to_quantize=("Gather",)
    )
    quantiser.process()
    table = next(iter(suspect(tmp_path / "m", quantiser.model.model).values()))
    assert 0.01 < abs(table - WEIGHTS["table"]).max() < 0.13


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_fp4_and_nf4_weights_are_those_that_onnxruntime_computes_with(tmp_path, kind):
    model = {"w": RNG.normal(size=(25, 41)).astype(np.float32), "b": np.zeros(25, np.float32)}
    quantiser = MatMulBnb4Quantizer(perceptron(model), kind, block_size=64)
    quantiser.process()
    weight, _ = suspect(tmp_path / "m", quantiser.model.model).values()
    np.testing.assert_allclose(weight, computed_matrix(tmp_path / "m", 41), atol=1e-5)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_an_embedding_packed_in_bytes_is_the_one_that_onnxruntime_computes_with(
    tmp_path, bits, symmetric
):
    constants = {
        "table": RNG.integers(256, size=(5, 80 * bits // 8), dtype=np.uint8),
        "rows": np.arange(5),
        "scales": RNG.uniform(size=(5, 3)).astype(np.float32),
    }
    if not symmetric:
        constants["zeros"] = RNG.integers(256, size=(5, -(-3 * bits // 8)), dtype=np.uint8)
    model = contrib_model("GatherBlockQuantized", {}, constants, bits=bits, block_size=32)
    table = suspect(tmp_path / "m", model)["table"]
    np.testing.assert_allclose(table, computed(tmp_path / "m", [{}]), rtol=1e-6)


@pytest.mark.parametrize("per_channel", [False, True])
def test_fused_attention_comes_back_to_within_its_rounding(tmp_path, per_channel):
    weights = {"qkv": np.tile(WEIGHTS["matrix"], 3)}
    feed, bias = {"x": np.ones((1, 2, 8), np.float32)}, {"bias": np.zeros(24, np.float32)}
    model = contrib_model("Attention", feed, weights | bias, num_heads=2)
    quantize_dynamic(model, tmp_path / "m", per_channel=per_channel, weight_type=QuantType.QUInt8)
    assert_rounded(tmp_path / "m", "QAttention", weights)


def test_fused_embeddings_come_back_to_within_their_rounding(tmp_path):
    tables = dict(
        zip(["words", "places", "segments"], np.split(WEIGHTS["table"], [30, 48]), strict=True)
    )
    weights = tables | {"gain": WEIGHTS["bias"][:6], "shift": WEIGHTS["bias"][2:]}
    feed = dict.fromkeys(["tokens", "kinds"], np.zeros((1, 2), np.int32))
    quantize_dynamic(contrib_model("EmbedLayerNormalization", feed, weights), tmp_path / "m")
    assert_rounded(tmp_path / "m", "QEmbedLayerNormalization", weights)


@pytest.mark.parametrize("operator", ["Add", "Mul"])
@pytest.mark.parametrize("operands", [["x", "matrix"], ["matrix", "x"]])
def test_either_operand_of_an_int8_sum_or_product_comes_back(tmp_path, operator, operands):
    weights, calibration = {"matrix": WEIGHTS["matrix"]}, Calibration({"x": 3 * WEIGHTS["matrix"]})
    x, y = (helper.make_tensor_value_info(name, FLOAT, [8, 8]) for name in "xy")
    model = onnx_model([helper.make_node(operator, operands, ["y"])], weights, [x], [y])
    quantize_static(model, tmp_path / "m", calibration, QuantFormat.QOperator)
    assert_rounded(tmp_path / "m", f"QLinear{operator}", weights)


def test_constant_nodes_subgraphs_and_sparse_tensors_are_read(tmp_path):
    def constant(name, array):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))

    half, scale = np.ones((2, 2), ml_dtypes.bfloat16), np.array(0.5, np.float32)
    restore = helper.make_node("DequantizeLinear", ["w", "scale"], ["y"])
    branches = {
        name: onnx_model([restore], {"w": np.full((2, 2), value, np.int8)}).graph
        for name, value in [("else_branch", 2), ("then_branch", 4)]
    }
    values, places = (
        numpy_helper.from_array(scale[None], "s"),
        numpy_helper.from_array(np.array([1])),
    )
    nodes = [constant("half", half), helper.make_node("If", ["half"], ["y"], **branches)]
    sparse = [helper.make_sparse_tensor(values, places, [1, 2])]
    found = suspect(tmp_path / "m", onnx_model(nodes, {"scale": scale}, sparse_initializer=sparse))
    expected = [half, np.full((2, 2), 1), np.full((2, 2), 2), np.array([[0, 0.5]])]
    assert [array.tolist() for array in found.values()] == [array.tolist() for array in expected]


def test_junk_tensors_and_junk_scales_leave_the_weights_alone(tmp_path):
    constants = {"w": WEIGHTS["matrix"], "q": np.ones((2, 3), np.int8), "zero": np.zeros(())}
    nodes = [
        helper.make_node("DequantizeLinear", inputs, ["y"], axis=axis)
        for inputs, axis in [(["w", "zero"], 0), (["q", "w"], 0), (["q", "w"], 9), ([], 0)]
    ]
    model = onnx_model(nodes, constants)
    model.graph.initializer.extend(
        onnx.TensorProto(name="junk", data_type=kind, dims=[size])
        for kind, size in [(99, 1), (onnx.TensorProto.STRING, 1), (FLOAT, -1), (FLOAT, 1 << 50)]
    )
    onnx.save(model, tmp_path / "m")
    with open_model(tmp_path / "m", suspect=True) as found:
        assert_same({name: found[name] for name in constants}, constants)
        assert len(found.skipped) == 4


@pytest.mark.parametrize("location", ["missing", "../data", "absolute", "link"])
def test_external_data_is_read_only_from_the_folder_of_the_model(tmp_path, location):
    path = tmp_path / "leak" / "m.onnx"
    path.parent.mkdir()
    model = onnx_model([], WEIGHTS)
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    assert_same(suspect(path), WEIGHTS)
    assert_same(suspect(path.parent), WEIGHTS)
    path.with_name("data").rename(tmp_path / "data")
    path.with_name("link").symlink_to(tmp_path / "data")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.replace("absolute", str(tmp_path / "data"))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(MalformedInput, match="is missing" if location == "missing" else "outside"):
        suspect(path)


@pytest.mark.parametrize("symmetric", [False, True])
def test_columns_that_g_idx_scatters_get_the_scales_that_onnxruntime_gives_them(
    tmp_path, symmetric
):
    constants = {
        "codes": RNG.integers(256, size=(24, 3, 16), dtype=np.uint8),
        "scales": RNG.uniform(size=24 * 3).astype(np.float32),
        # With g_idx, its kernel for processors heeds zero points only if they are floats.
        "zeros": RNG.integers(16, size=24 * 3).astype(np.float32),
        "g_idx": RNG.permutation(np.arange(96, dtype=np.int32) // 32),
    }
    inputs = ["x0", "codes", "scales", "" if symmetric else "zeros", "g_idx"]
    sizes = {"K": 96, "N": 24, "bits": 4, "block_size": 32}
    node = helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **sizes)
    x, y = (helper.make_tensor_value_info(name, FLOAT, [1, None]) for name in ("x0", "y"))
    model = onnx_model([node], constants, [x], [y])
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    weight = suspect(tmp_path / "m", model)["codes"]
    np.testing.assert_allclose(weight, computed_matrix(tmp_path / "m", 96), atol=1e-5)


@pytest.mark.parametrize("quantised", [False, True])
def test_an_ort_file_holds_the_weights_of_its_onnx_file(tmp_path, quantised):
    model = perceptron(small_model(width=32))
    if quantised:
        quantize_dynamic(model, tmp_path / "int8", per_channel=True)
        model = onnx.load(tmp_path / "int8")
    expected, found = suspect(tmp_path / "m", model), suspect(write_ort(model, tmp_path / "ort"))
    matrices = [name for name, array in expected.items() if array.ndim == 2]
    assert len(matrices) == 4
    assert all(np.array_equal(found[name], expected[name]) for name in matrices)
