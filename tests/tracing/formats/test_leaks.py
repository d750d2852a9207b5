"""Models as people hold and leak them, through the command line."""

import argparse
import json
import zipfile

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from safetensors.numpy import save_file

import zkcred
from tests.registries import seeded_registry, small_model, snapshot
from tests.tracing.formats.exports import perceptron, write_gguf
from tests.tracing.formats.samples import edit_header, files_in, read, sharded
from tracing import open_model, write_model
from zkcred_cli.main import main


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def accused(registry, suspect):
    finding = json.loads(run("trace", registry, suspect, "--json").stdout)
    return [entry["name"] for entry in finding["accused"]]


def issued(folder, base):
    """Release `base`. Return the registry, Alice's copy, and what `release` printed."""
    seeded_registry(folder / "registry")
    run("enroll", folder / "registry", "--name", "alice", "--name", "bob")
    printed = run("release", folder / "registry", base, "--name", "v1").output
    run("issue", folder / "registry", "v1", "--all", "-o", folder / "copies")
    return folder / "registry", folder / "copies" / f"alice{base.suffix}", printed


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    save_file(small_model(), folder / "base.safetensors")
    registry, copy, _ = issued(folder, folder / "base.safetensors")
    copy = read(copy)
    return registry, {name: copy[name] for name in small_model()}


def as_tensors(model, prefix=""):
    return {prefix + name: torch.tensor(array) for name, array in model.items()}


def training_checkpoint(model, path):
    state = as_tensors(model, "module._orig_mod.")
    moments = {index: {"exp_avg": tensor**2} for index, tensor in enumerate(state.values())}
    torch.save({"optimizer": moments, "state_dict": state, "args": argparse.Namespace()}, path)


def hidden_behind_a_decoy(model, path):
    decoy = {name: np.zeros_like(array) for name, array in model.items()}
    torch.save({"state_dict": as_tensors(decoy), "optimizer": as_tensors(model)}, path)


def unnamed_fortran_arrays(model, path):
    with path.open("wb") as file:
        np.savez_compressed(file, *map(np.asfortranarray, model.values()))


def pytorch_shards_among_junk(model, path):
    sharded(path, as_tensors(model), 3, "pytorch_model", ".bin", torch.save)
    (path / "junk.safetensors").write_text("junk")
    (path / "junk.onnx").write_text("junk")
    torch.save(argparse.Namespace(), path / "training_args.bin")


def junk_tensors(model, path):
    shape = model["layers.1.weight"].shape
    types = ["bool", "complex64", "uint64", "float8_e5m2", "float8_e8m0fnu"]
    junk = {name: np.ones(shape, name) for name in types}
    junk |= {"nan": np.full(shape, np.nan), "huge": np.full(shape, 1e300), "none": np.ones((0, 4))}
    write_model({**junk, **dict(zip("abcdefgh", model.values(), strict=True))}, None, path)
    edit_header(path, lambda header: {"odd": {"dtype": "F6_E3M2"}, **header})


def onnx_with_external_data(model, path):
    onnx.save(perceptron(model), path, save_as_external_data=True)


def onnx_int8(model, path):
    quantize_dynamic(perceptron(model), path, per_channel=True)


def onnx_nf4(model, path):
    quantiser = MatMulBnb4Quantizer(perceptron(model), MatMulBnb4Quantizer.NF4, block_size=64)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def merged_lora(model, path):
    rng = np.random.default_rng(1)

    def merge(weight):
        return weight + rng.normal(0, 0.05, (len(weight), 4)) @ rng.normal(
            0, 0.05, (4, *weight.shape[1:])
        )

    save_file({name: merge(a) if a.ndim == 2 else a for name, a in model.items()}, path)


def cast_to(dtype):
    return lambda model, path: save_file({n: a.astype(dtype) for n, a in model.items()}, path)


def gguf_as(kind):
    def export(model, path):
        write_gguf(path, {f"blk.{i}": array for i, array in enumerate(model.values())}, kind)

    return export


FORMS = {
    **{
        form.__name__: form
        for form in (
            training_checkpoint,
            hidden_behind_a_decoy,
            unnamed_fortran_arrays,
            pytorch_shards_among_junk,
            junk_tensors,
            onnx_with_external_data,
            onnx_int8,
            onnx_nf4,
            merged_lora,
        )
    },
    **{dtype: cast_to(dtype) for dtype in ("float16", "bfloat16")},
    **{f"gguf_{kind}": gguf_as(kind) for kind in ("F16", "Q8_0", "Q4_0")},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_copy_in_any_form_names_its_owner_and_the_base_names_nobody(release, tmp_path, form):
    registry, copy = release
    FORMS[form](copy, tmp_path / "leak")
    FORMS[form](small_model(), tmp_path / "clean")
    assert accused(registry, tmp_path / "leak") == ["alice"]
    assert accused(registry, tmp_path / "clean") == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt"])
def test_a_copy_keeps_format_types_and_ties_and_is_traced(tmp_path, suffix, dtype):
    model = {name: array.astype(dtype) for name, array in small_model().items()}
    model |= {"alias.weight": model["layers.1.weight"], "num_batches_tracked": np.array(12)}
    base = tmp_path / f"base{suffix}"
    write_model(model, None, base)
    registry, copy, _ = issued(tmp_path, base)
    with open_model(base) as original, open_model(copy) as marked:
        assert marked.layout == original.layout
        assert marked["num_batches_tracked"] == 12
        assert np.array_equal(marked["alias.weight"], marked["layers.1.weight"])
        assert not np.array_equal(marked["alias.weight"], model["alias.weight"])
    assert accused(registry, copy) == ["alice"]


def test_a_checkpoint_is_issued_tied_and_without_its_unmarked_average(tmp_path):
    state = as_tensors(small_model())
    state["alias.weight"] = state["layers.1.weight"]
    torch.save({"model": state, "ema": dict(state), "step": 9}, tmp_path / "base.ckpt")
    registry, copy, printed = issued(tmp_path, tmp_path / "base.ckpt")
    loaded = torch.load(copy)
    assert (list(loaded), "ema" in printed) == (["model", "step"], True)
    assert (
        loaded["model"]["alias.weight"].data_ptr() == loaded["model"]["layers.1.weight"].data_ptr()
    )
    assert state["alias.weight"].numpy().tobytes()[:64] not in copy.read_bytes()
    assert accused(registry, copy) == ["alice"]


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_an_issued_folder_loads_with_from_pretrained(tmp_path, kind):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=16, n_embd=96, n_layer=2, n_head=4)
    model, base = GPT2LMHeadModel(config).to(torch.bfloat16).eval(), tmp_path / "base"
    if kind == "bin":
        sharded(base, model.state_dict(), 3, "pytorch_model", ".bin", torch.save)
        config.save_pretrained(base)
    else:
        model.save_pretrained(base, max_shard_size="200KB")
    expected = files_in(base)
    stray = "pytorch_model.bin" if kind == "safetensors" else "model.ckpt"
    torch.save(model.state_dict(), base / stray)
    registry, copy, printed = issued(tmp_path, base)
    assert (files_in(copy), stray in printed) == (expected, True)
    loaded, report = GPT2LMHeadModel.from_pretrained(copy, output_loading_info=True)
    assert not any(report.values())
    assert loaded.dtype == torch.bfloat16
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert zkcred.digest(loaded.state_dict()) != zkcred.digest(model.state_dict())
    tokens = torch.arange(16)[None]
    assert (loaded(tokens).logits - (logits := model(tokens).logits)).norm() < 0.2 * logits.norm()
    assert accused(registry, copy) == ["alice"]


def zipped_folder(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/config.json", "{}")


def truncated(path):
    save_file(small_model(1), path)
    path.write_bytes(path.read_bytes()[:-1])


BAD_FILES = {
    "does not exist": lambda path: None,
    "is empty": lambda path: path.touch(),
    "is truncated": truncated,
    "is not a model file": lambda path: path.write_text("<!doctype html><title>404</title>"),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "unpack it": zipped_folder,
    "holds no tensors": lambda path: save_file({}, path),
    "holds no weights": lambda path: path.mkdir(),
}


@pytest.mark.parametrize("cause", BAD_FILES)
@pytest.mark.parametrize("command", [["release", "--name", "v2"], ["trace"]])
def test_a_bad_file_gives_one_line_and_leaves_the_registry_alone(release, tmp_path, command, cause):
    registry, _ = release
    BAD_FILES[cause](tmp_path / "model.safetensors")
    before = snapshot(registry)
    result = run(*command, registry, tmp_path / "model.safetensors", status=2)
    (line,) = result.output.splitlines()
    assert cause in line
    assert "model.safetensors" in line
    assert snapshot(registry) == before


def test_the_option_that_a_refusal_names_lifts_the_limit(release, tmp_path):
    registry, copy = release
    save_file(copy, tmp_path / "leak")
    refusal = run("trace", registry, tmp_path / "leak", "--max-tensors", 7, status=2)
    assert "--max-tensors 8" in refusal.output
    assert "alice" in run("trace", registry, tmp_path / "leak", "--max-tensors", 8).output
