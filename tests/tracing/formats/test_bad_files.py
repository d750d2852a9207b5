import contextlib

import numpy as np
import onnx
import pytest
import torch

from tests.tracing.formats.exports import perceptron, write_gguf
from tests.tracing.formats.samples import read
from tracing import open_model, write_model
from zkcred.errors import UnsupportedModel, ZkcredError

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


def lora(a="lora_A.weight", b="lora_B.weight"):
    return {f"layer.{a}": np.ones((4, 64), np.float32), f"layer.{b}": np.ones((32, 4), np.float32)}


@pytest.mark.parametrize("suspect", [False, True])
@pytest.mark.parametrize("adapter", [lora(), lora("lora_down.weight", "lora_up.weight")])
def test_a_bare_adapter_is_refused_by_name(tmp_path, adapter, suspect):
    write_model(adapter, None, tmp_path / "adapter_model.safetensors")
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        with pytest.raises(UnsupportedModel, match=r"bare LoRA adapter.*merge"):
            open_model(path, suspect=suspect)


def test_a_bare_adapter_in_gguf_is_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedModel, match="bare LoRA adapter"):
        open_model(write_gguf(tmp_path / "m", lora("weight.lora_a", "weight.lora_b")), suspect=True)


@pytest.mark.parametrize(
    ("model", "suspect"),
    [
        ({**MODEL, **lora()}, True),
        ({name: np.ones((8, 8)) for name in lora()}, True),
        ({"layer.base_layer.weight": np.ones((32, 64)), **lora()}, False),
    ],
)
def test_a_model_is_not_mistaken_for_its_adapter(tmp_path, model, suspect):
    write_model(model, None, tmp_path / "m")
    assert list(read(tmp_path / "m", suspect=suspect)) == list(model)
