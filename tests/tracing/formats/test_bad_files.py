import contextlib

import numpy as np
import onnx
import pytest
import torch

from benchmarks.support.packers import write_ctranslate2
from tests.tracing.formats.exports import perceptron, write_gguf
from tracing import open_model, write_model
from zkcred.errors import ZkcredError

MODEL = {"w": np.ones((2, 32), np.float32), "b": np.ones(2, np.float32)}
WRITERS = {
    "m.safetensors": lambda path: write_model(MODEL, None, path),
    "m.npz": lambda path: np.savez(path, **MODEL),
    "packed.npz": lambda path: np.savez_compressed(path, **MODEL),
    "m.pt": lambda path: torch.save({"model": {"w": torch.ones(2, 2)}, "epoch": 1}, path),
    "old.pt": lambda path: torch.save(
        torch.nn.Linear(2, 2).state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "m.onnx": lambda path: onnx.save(perceptron(MODEL), path),
    "model.bin": lambda path: write_ctranslate2(path, MODEL),
    "m.gguf": lambda path: write_gguf(path, {"w": np.ones((16, 32), np.float32)}, "Q4_0"),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


@pytest.mark.parametrize("suspect", [False, True])
def test_a_truncated_file_is_refused_in_one_line_that_names_it(path, suspect):
    data = path.read_bytes()
    for size in range(0, len(data) - 7, 7):
        path.write_bytes(data[:size])
        with pytest.raises(ZkcredError, match=rf"\A[^\n]*{path.name}[^\n]*\Z"):
            open_model(path, suspect=suspect)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suspect", [False, True])
def test_a_damaged_file_is_refused_or_gives_the_shapes_that_it_announced(path, suspect):
    rng, data = np.random.default_rng(0), np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(250):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        path.write_bytes(damaged)
        with contextlib.suppress(ZkcredError), open_model(path, suspect=suspect) as model:
            assert {name: (a.dtype, a.shape) for name, a in model.items()} == model.specs
            assert suspect or model.layout.tensors
