"""Leaks that hold a true copy, and junk that is cheap to write and costly to read.

Each function takes the copy, a perceptron's weights and biases in turn, and the path to write.
"""

import json
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from numpy.lib import format as npy
from onnx import helper, numpy_helper

from tracing import write_model
from zkcred.arrays import Array, Model


def _checkpoint_with(copy: Model, path: Path, junk: bytes) -> None:
    """`junk` is instructions that leave the pickle's stack as they found it."""
    plain = path.with_name("plain.pt")
    write_model(copy, None, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as archive:
        for name in source.namelist():
            data, pickled = source.read(name), name.endswith("data.pkl")
            data = data[:2] + junk + data[2:] if pickled else data
            archive.writestr(name, data, zipfile.ZIP_DEFLATED if pickled else zipfile.ZIP_STORED)
    plain.unlink()


def empty_lists(copy: Model, path: Path, count: int = 60_000_000) -> None:
    _checkpoint_with(copy, path, pickle.MARK + pickle.EMPTY_LIST * count + pickle.POP_MARK)


def aliases(copy: Model, path: Path, count: int = 1_000_000) -> None:
    import torch

    state = {name: torch.tensor(array) for name, array in copy.items()}
    torch.save({"junk": [next(iter(state.values()))] * count, **state}, path)


def overlapping_offsets(copy: Model, path: Path, count: int = 2000) -> None:
    """Each junk tensor is the largest weight, shifted by a few numbers, and is listed first."""
    write_model(copy, None, path)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    largest = header[max(copy, key=lambda name: copy[name].size)]
    first, last = largest["data_offsets"]
    junk = {
        f"junk {shift}": largest | {"data_offsets": [first + shift, last + shift]}
        for shift in range(4, 4 * count + 4, 4)
    }
    text = json.dumps(junk | header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[end:] + bytes(4 * count))


def zeros(copy: Model, path: Path, mebibytes: int = 3072) -> None:
    with path.open("wb") as file:
        np.savez(file, **copy)  # type: ignore[arg-type]
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("junk.npy", "w", force_zip64=True) as member,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": (mebibytes, 1 << 18)}
        npy.write_array_header_1_0(member, header)
        for _ in range(mebibytes):
            member.write(bytes(1 << 20))


def deep_folder(copy: Model, path: Path, depth: int = 1200) -> None:
    """With a small file at every level."""
    path.mkdir()
    write_model(copy, None, path / "model.safetensors")
    for _ in range(depth):
        path /= "d"
        path.mkdir()
        (path / "f").write_text("junk")


def remove_deep_folder(path: Path) -> None:
    """`shutil.rmtree` recurses, and so cannot."""
    levels = [path]
    while (levels[-1] / "d").is_dir():
        levels.append(levels[-1] / "d")
    for level in reversed(levels[1:]):
        (level / "f").unlink()
        level.rmdir()


def _graph_with(
    copy: Model, path: Path, nodes: list[onnx.NodeProto], constants: dict[str, Array]
) -> None:
    """The copy at batch size 1. `nodes` work out the number "junk", which joins its output."""
    names, last = list(copy), "x"
    for weight, bias in zip(names[::2], names[1::2], strict=True):
        nodes = [*nodes, helper.make_node("Gemm", [last, weight, bias], [f"{bias}+"], transB=1)]
        last = f"{bias}+"
    nodes.append(helper.make_node("Add", [last, "junk"], ["y"]))
    tensors = [
        numpy_helper.from_array(array, name) for name, array in {**copy, **constants}.items()
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, copy[names[0]].shape[1]])
    graph = helper.make_graph(nodes, "leak", [x], [onnx.ValueInfoProto(name="y")], tensors)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def folded_products(copy: Model, path: Path, count: int = 2000) -> None:
    """onnxruntime works these out while it loads the graph."""
    nodes = [helper.make_node("Expand", ["zero", "sides"], ["0"])]
    nodes += [helper.make_node("MatMul", [str(at), "0"], [str(at + 1)]) for at in range(count)]
    nodes.append(helper.make_node("ReduceSum", [str(count)], ["junk"], keepdims=0))
    _graph_with(copy, path, nodes, {"zero": np.zeros((), "f4"), "sides": np.array([1500, 1500])})


def slow_loop(copy: Model, path: Path, turns: int = 300_000) -> None:
    """No one batch takes long."""
    kinds = {"turn": np.int64, "go": np.bool_, "sum": np.float32, "on": np.bool_, "new": np.float32}
    values = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), [])
        for name, kind in kinds.items()
    ]
    steps = [
        helper.make_node("Identity", ["go"], ["on"]),
        helper.make_node("Abs", ["sum"], ["new"]),
    ]
    body = helper.make_graph(steps, "body", values[:3], values[3:])
    nodes = [
        helper.make_node("ReduceSum", ["x"], ["start"], keepdims=0),
        helper.make_node("Loop", ["turns", "yes", "start"], ["junk"], body=body),
    ]
    _graph_with(copy, path, nodes, {"turns": np.array(turns), "yes": np.array(True)})


def expansion(copy: Model, path: Path, size: int = 2 << 30) -> None:
    nodes = [
        helper.make_node("ReduceSum", ["x"], ["start"], keepdims=0),
        helper.make_node("Expand", ["start", "length"], ["large"]),
        helper.make_node("ReduceMax", ["large"], ["junk"], keepdims=0),
    ]
    _graph_with(copy, path, nodes, {"length": np.array([size // 4])})


LEAKS: dict[str, Callable[[Model, Path], None]] = {
    "a pickle of 60 million empty lists": empty_lists,
    "a million aliases of one tensor": aliases,
    "2,000 overlapping offsets": overlapping_offsets,
    "3 GiB of compressed zeros": zeros,
    "a folder 1,200 levels deep": deep_folder,
    "ONNX that folds 2,000 large products": folded_products,
    "ONNX that loops at batch size 1": slow_loop,
    "ONNX that expands to 2 GiB": expansion,
}
