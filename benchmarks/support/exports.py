"""Export a model as leakers do, with PyTorch's, onnxruntime's and the gguf package's own tools."""

import warnings
from pathlib import Path

import gguf
import numpy as np
import torch
from onnxruntime import quantization
from torch import Tensor, nn

from benchmarks.support import llama_cpp
from zkcred.arrays import Array, Model


class _Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        output = self.network(x)
        return getattr(output, "logits", output)


def to_onnx(network: nn.Module, example: Tensor, path: Path) -> Path:
    """The exporter folds BatchNorm, transposes matrices and puts the weights in a second file."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(_Logits(network).eval(), (example,), path, verbose=False)
    return path


def to_int8(source: Path, path: Path) -> Path:
    """onnxruntime's dynamic quantisation, with its default of one scale a tensor."""
    quantization.quantize_dynamic(source, path)
    return path


def to_gguf(state: Model, path: Path, architecture: str, kind: str, heads: int = 0) -> Path:
    """Write a "gpt2" or a "llama" with llama.cpp's names and layout; a llama needs its `heads`."""
    writer = gguf.GGUFWriter(path, architecture)
    norms = [name for name in state if name.endswith(("ln_1.weight", "input_layernorm.weight"))]
    width = len(state[norms[0]])
    llama_cpp.describe_network(writer, len(norms), width, heads or max(1, width // 64))
    return write_gguf(writer, state, architecture, kind, heads, path)


def write_gguf(
    writer: gguf.GGUFWriter, state: Model, architecture: str, kind: str, heads: int, path: Path
) -> Path:
    """Add the tensors to a `writer` of `path` that has its settings, and close it."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], n_blocks=len(state))
    for name, tensor in state.items():
        if name.endswith(".attn.bias"):
            continue  # GPT-2's causal mask
        if architecture == "gpt2" and ".c_" in name:
            tensor = tensor.T
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _interleaved(tensor, head_size=tensor.shape[1] // heads)
        quantise = tensor.ndim == 2 and "wpe" not in name
        stored = gguf.GGMLQuantizationType[kind if quantise else "F32"]
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")),
            gguf.quantize(np.ascontiguousarray(tensor, np.float32), stored),
            raw_dtype=stored,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _interleaved(matrix: Array, head_size: int) -> Array:
    """llama.cpp pairs neighbouring rows for rotary positions; `transformers` pairs two halves."""
    rows = np.arange(len(matrix)).reshape(-1, 2, head_size // 2)
    return matrix[rows.swapaxes(1, 2).ravel()]
