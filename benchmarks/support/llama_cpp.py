"""Quantise with llama.cpp's own `llama-quantize`, which must be on the PATH."""

import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np

from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput

_BLOCK = 256  # a row of a K-quant is a multiple of this
_LLAMA_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def program(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise MalformedInput(f"{name} is not on the PATH; install llama.cpp")
    return found


def quantise(source: Path, path: Path, kind: str = "Q4_K_M") -> Path:
    """Write the GGUF file `source` again as `kind`. It needs the settings of `describe_network`."""
    command = [program("llama-quantize"), source, path, kind, "1"]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"llama-quantize failed: {done.stderr[-500:]!r}")
    return path


def describe_network(writer: gguf.GGUFWriter, layers: int, width: int, heads: int) -> None:
    """Add the settings without which llama.cpp opens no file."""
    writer.add_block_count(layers)
    writer.add_context_length(1024)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(4 * width)
    writer.add_head_count(heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)


def round_trip(state: Model, folder: Path, kind: str = "Q4_K_M") -> dict[str, Array]:
    """Quantise a network that llama.cpp does not know, and return the values that it would use.

    Each matrix poses as one of a Llama's, in rows of 256 weights.
    """
    matrices = [name for name, x in state.items() if x.ndim > 1 and x.size % _BLOCK == 0]
    posing = {}
    for index, name in enumerate(matrices):
        layer, role = divmod(index, len(_LLAMA_MATRICES))
        posing[name] = f"blk.{layer}.{_LLAMA_MATRICES[role]}.weight"
    writer = gguf.GGUFWriter(folder / "float.gguf", "llama")
    describe_network(writer, -(-len(matrices) // len(_LLAMA_MATRICES)), _BLOCK, heads=4)
    for name in matrices:
        writer.add_tensor(posing[name], np.array(state[name], np.float32).reshape(-1, _BLOCK))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path = quantise(folder / "float.gguf", folder / "quantised.gguf", kind)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    rounded = dict(state)
    for name in matrices:
        tensor = stored[posing[name]]
        rounded[name] = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(state[name].shape)
    return rounded
