"""Bad bytes are always told as such, and our own bugs never are."""

import contextlib
import random
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from ml_adapters.blackbox import graph_runner
from ml_adapters.blackbox.onnx_graph import OnnxGraph
from tests.tracing.formats.exports import FLOAT, onnx_model, perceptron, write_gguf
from tests.tracing.formats.mutations import MUTATIONS
from tests.tracing.formats.samples import read
from tracing import open_model, write_model
from tracing.formats.damage import Damage, parsed
from zkcred.errors import MalformedInput, ZkcredError

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = {"w": np.ones((2, 32), np.float32), "b": np.ones(2, np.float32)}
BUGS = [TypeError, AttributeError, KeyError, ValueError]


def is_read_in_full(path, suspect):
    """False if it is refused on purpose. Any other error escapes."""
    with contextlib.suppress(ZkcredError), open_model(path, suspect=suspect) as model:
        assert {name: (a.dtype, a.shape) for name, a in model.items()} == model.specs
        assert suspect or msgspec.msgpack.encode(model.layout)
        return True
    return False


@pytest.mark.parametrize("mutate", MUTATIONS)
def test_nonsense_in_a_file_is_skipped_or_refused_and_never_a_traceback(tmp_path, mutate):
    suspects = 0
    for seed in range(300):
        mutate(random.Random(seed), tmp_path / "m")
        is_read_in_full(tmp_path / "m", suspect=False)
        suspects += is_read_in_full(tmp_path / "m", suspect=True)
    assert suspects > 75


def quantised_onnx(path):
    node = helper.make_node("DequantizeLinear", ["w", "scale"], ["y"])
    constants = {"w": np.ones((2, 2), np.int8), "scale": np.array(0.5, np.float32)}
    onnx.save(onnx_model([node], constants), path)


WRITERS = {
    "m.safetensors": lambda path: write_model(MODEL, None, path),
    "m.npz": lambda path: write_model(MODEL, None, path),
    "m.pt": lambda path: torch.save(
        {"w": torch.quantize_per_tensor(torch.ones(2, 2), 0.1, 0, torch.qint8)}, path
    ),
    "m.onnx": quantised_onnx,
    "m.gguf": lambda path: write_gguf(path, MODEL, "Q4_0"),
}
# For each format, code of ours that runs as the file is opened, and as a tensor is fetched.
OUR_CODE = [
    ("m.safetensors", "safetensors_file._read_header"),
    ("m.safetensors", "safetensors_file.dtype_named"),
    ("m.safetensors", "mapped_file.MappedFile.array"),
    ("m.npz", "archive._directory_totals"),
    ("m.npz", "npz_file.TensorSpec"),
    ("m.npz", "npz_file._read_array"),
    ("m.pt", "torch.inert_pickle._apply"),
    ("m.pt", "torch.tensors.storage_of"),
    ("m.pt", "torch.tensors.dequantise"),
    ("m.onnx", "onnx.reader._spec"),
    ("m.onnx", "onnx.quantisation._restore"),
    ("m.onnx", "onnx.quantisation.dequantise"),
    ("m.gguf", "gguf_file._specs"),
    ("m.gguf", "gguf_file._load"),
]


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize(("name", "function"), OUR_CODE)
def test_our_own_bug_is_not_taken_for_junk(tmp_path, name, function, bug):
    WRITERS[name](tmp_path / name)
    with mock.patch(f"tracing.formats.{function}", side_effect=bug("ours")):
        for suspect in (tmp_path / name, tmp_path):
            with pytest.raises(bug, match="ours") as raised:
                read(suspect, suspect=True)
            assert raised.type is bug


@pytest.mark.parametrize("bug", BUGS)
def test_our_own_bug_is_not_taken_for_a_graph_that_cannot_run(tmp_path, bug):
    onnx.save(perceptron(MODEL), tmp_path / "m")
    planted = mock.patch("ml_adapters.blackbox.onnx_graph.progress.track", side_effect=bug("ours"))
    with planted, pytest.raises(bug, match="ours"):
        OnnxGraph(tmp_path / "m")(np.ones((3, 32), np.float32))


def test_nor_is_our_own_bug_in_the_process_that_runs_the_graph(tmp_path, monkeypatch):
    onnx.save(perceptron(MODEL), tmp_path / "m")
    source = Path(graph_runner.__file__).read_text()
    (tmp_path / "planted.py").write_text(source.replace("map(_as_output", "map(_misspelt"))
    monkeypatch.setattr(graph_runner, "__file__", str(tmp_path / "planted.py"))
    with pytest.raises(RuntimeError, match=r"NameError.*_misspelt"):
        OnnxGraph(tmp_path / "m")(np.ones((3, 32), np.float32))


def test_an_output_whose_shape_changes_from_batch_to_batch_is_dropped(tmp_path):
    nodes = [
        helper.make_node("Unique", ["x"], ["ragged"], axis=1),
        helper.make_node("Identity", ["x"], ["even"]),
    ]
    x, *outputs = (
        helper.make_tensor_value_info(n, FLOAT, [1, None]) for n in ("x", "ragged", "even")
    )
    onnx.save(onnx_model(nodes, {}, [x], outputs), tmp_path / "m")
    probes = np.array([[1, 1], [1, 2]], np.float32)
    assert np.array_equal(OnnxGraph(tmp_path / "m")(probes), [probes])


@pytest.mark.parametrize("failure", [MemoryError(), OSError(5, "Input/output error")])
def test_a_failing_machine_is_not_taken_for_damage(failure):
    with pytest.raises(type(failure)):
        parsed(mock.Mock(side_effect=failure))
    with pytest.raises(Damage):
        parsed(int, "junk")


def test_a_chain_of_scales_that_have_scales_is_read(tmp_path):
    constants = {str(index): np.full(1, 2, np.int8) for index in range(2000)}
    nodes = [
        helper.make_node("DequantizeLinear", [str(index + 1), str(index)], ["y"])
        for index in range(1999)
    ]
    onnx.save(onnx_model(nodes, constants), tmp_path / "m")
    assert read(tmp_path / "m", suspect=True)["1999"] == 4


def test_a_model_that_holds_itself_is_refused_as_a_base_and_read_as_a_suspect(tmp_path):
    state = {"w": torch.ones(2, 2), "padding": "x" * 10_000}
    state["again"] = state
    torch.save(state, tmp_path / "m")
    assert list(read(tmp_path / "m", suspect=True)) == ["w"]
    with pytest.raises(MalformedInput, match="without end"):
        open_model(tmp_path / "m")
