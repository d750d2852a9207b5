"""A model as a leaker's tools would export it."""

import gguf
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

FLOAT = onnx.TensorProto.FLOAT


def onnx_model(nodes, constants, inputs=(), outputs=(), **graph_options):
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers, **graph_options)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def perceptron(model):
    """Weights and biases in turn, with names lost and matrices transposed."""
    arrays = list(model.values())
    constants = {f"onnx::{index}": array.T for index, array in enumerate(arrays)}
    nodes, names = [], iter(constants)
    for layer, (weight, bias) in enumerate(zip(names, names, strict=True)):
        nodes.append(helper.make_node("MatMul", [f"x{layer}", weight], [f"y{layer}"]))
        nodes.append(helper.make_node("Add", [f"y{layer}", bias], [f"x{layer + 1}"]))
    inputs = [helper.make_tensor_value_info("x0", FLOAT, [1, arrays[0].shape[1]])]
    outputs = [helper.make_tensor_value_info(nodes[-1].output[0], FLOAT, [1, len(arrays[-1])])]
    return onnx_model(nodes, dict(reversed(constants.items())), inputs, outputs)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def write_ort(model, path):
    """In onnxruntime's own format, as its optimiser leaves the graph."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return path


def write_gguf(
    path, tensors, kind="F32", architecture="gpt2", prepare=lambda writer: None, **options
):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_token_list(["a", "é"])
    writer.add_token_scores([0.0, 1.0])
    prepare(writer)
    for name, array in tensors.items():
        fits = array.ndim > 1 and array.shape[-1] % 32 == 0
        stored = gguf.GGMLQuantizationType[kind if fits else "F32"]
        writer.add_tensor(name, gguf.quantize(np.asarray(array), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
