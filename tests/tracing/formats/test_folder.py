import json
import os

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

import zkcred
from tests.registries import small_model
from tests.tracing.formats.samples import assert_same, copy_of, files_in, put, read, sharded
from tracing.formats import Limits, open_model, write_model
from zkcred.errors import MalformedInput

MODEL = small_model(width=8)
DIGEST = zkcred.digest(MODEL)
SECOND = "model-00002-of-00002.safetensors"


@pytest.fixture
def folder(tmp_path):
    return sharded(tmp_path / "model", MODEL)


@pytest.mark.parametrize("suspect", [False, True])
@pytest.mark.parametrize("count", [1, 3, 70])
def test_the_digest_is_the_same_for_one_file_or_many(tmp_path, count, suspect):
    model = {f"t{index}": np.full((2, 2), index) for index in range(70)}
    found = read(sharded(tmp_path / "model", model, count), suspect=suspect)
    assert zkcred.digest(found) == zkcred.digest(model)


def test_code_that_the_configuration_names_travels(folder):
    # Transformers 4 saved a Mamba's limit as Infinity, which strict JSON lacks.
    config = json.dumps({"auto_map": {"AutoModel": "modeling_x.XModel"}, "limit": [0, np.inf]})
    code = {"modeling_x.py": "from .layers import Block\n", "layers.py": "from . import modeling_x"}
    put(folder, {"config.json": config, **code, "train.py": "TOKEN = 1"})
    copy, layout = copy_of(folder)
    assert set(code) < set(files_in(copy))
    assert layout.left_out == ("train.py",)


def test_weights_that_the_configuration_names_come_before_the_usual_ones(folder):
    save_file({"chosen": np.ones(3)}, folder / "other.safetensors")
    put(folder, {"config.json": json.dumps({"transformers_weights": "other.safetensors"})})
    assert files_in(copy_of(folder)[0]) == ["config.json", "other.safetensors"]
    put(folder, {"config.json": json.dumps({"transformers_weights": "../copy/other.safetensors"})})
    with pytest.raises(MalformedInput, match="outside its folder"):
        open_model(folder)


def test_the_shards_of_a_variant_are_found_by_their_index(tmp_path):
    folder = sharded(tmp_path / "model", MODEL, stem="model.fp16")
    index = folder / "model.fp16.safetensors.index.json"
    index.rename(folder / "model.safetensors.index.fp16.json")
    copy, _ = copy_of(folder)
    assert (files_in(copy), zkcred.digest(read(copy))) == (files_in(folder), DIGEST)


@pytest.mark.parametrize("name", ["vocab-src.json", "entity_vocab.json", "spm_char.model"])
def test_the_rarer_files_of_tokenizers_travel(folder, name):
    put(folder, {name: "text"})
    assert name in files_in(copy_of(folder)[0])


def test_the_components_of_a_pipeline_are_one_model(tmp_path):
    folder = tmp_path / "pipeline"
    sharded(folder / "unet", MODEL, stem="diffusion_pytorch_model")
    sharded(folder / "text_encoder", MODEL)
    index = json.dumps(dict.fromkeys(["unet", "text_encoder", "scheduler", ".."], ("a", "B")))
    put(folder, {"model_index.json": index, "scheduler/scheduler_config.json": "{}"})
    expected = files_in(folder)
    put(folder, dict.fromkeys(["unet/diffusion_pytorch_model.bin", "whole.ckpt"], "unmarked"))
    copy, layout = copy_of(folder)
    assert set(read(copy)) == {
        f"{part}/{name}" for part in ("unet", "text_encoder") for name in MODEL
    }
    assert files_in(copy) == expected
    assert layout.left_out == ("unet/diffusion_pytorch_model.bin", "whole.ckpt")


def test_a_cache_snapshot_of_links_reads_as_its_files_and_copies_as_files(tmp_path):
    snapshot = sharded(tmp_path / "snapshots" / "main", MODEL)
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate(sorted(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(index))
        path.symlink_to(f"../../blobs/{index}")
    assert zkcred.digest(read(snapshot, suspect=True)) == DIGEST
    copy, _ = copy_of(snapshot)
    assert files_in(copy) == files_in(snapshot)
    assert not any(path.is_symlink() for path in copy.iterdir())


def test_a_link_cannot_smuggle_a_private_file_into_a_copy(folder, tmp_path):
    (tmp_path / "id_rsa").write_text("private")
    (folder / "README.md").symlink_to(tmp_path / "id_rsa")
    with pytest.raises(MalformedInput, match=r"README\.md links to .*id_rsa"):
        copy_of(folder)


def test_a_suspect_cannot_link_to_the_copy_of_somebody_else(folder, tmp_path):
    save_file({"innocent": np.ones(3)}, tmp_path / "bob.safetensors")
    (folder / "extra.safetensors").symlink_to(tmp_path / "bob.safetensors")
    (folder / "more").symlink_to(tmp_path)
    with open_model(folder, suspect=True) as suspect:
        assert zkcred.digest(suspect) == DIGEST
        assert "links outside" in suspect.skipped[0]


@pytest.mark.parametrize("suspect", [False, True])
@pytest.mark.parametrize("kept", [None, 0, 100])
def test_a_missing_or_truncated_shard_is_named(folder, suspect, kept):
    (folder / SECOND).unlink() if kept is None else os.truncate(folder / SECOND, kept)
    with pytest.raises(MalformedInput, match=SECOND):
        open_model(folder, suspect=suspect)


def test_without_its_index_a_suspect_is_read_and_a_base_is_refused(folder):
    (folder / "model.safetensors.index.json").unlink()
    (folder / SECOND).unlink()
    assert set(read(folder, suspect=True)) == set(list(MODEL)[:4])
    with pytest.raises(MalformedInput, match="index is missing"):
        open_model(folder)


@pytest.mark.parametrize("name", ["../outside.safetensors", "/outside.safetensors", "..\\outside"])
def test_neither_an_index_nor_a_layout_reaches_outside_the_folder(folder, tmp_path, name):
    layout = msgspec.structs.replace(copy_of(folder)[1], side_files={name: b""})
    with pytest.raises(MalformedInput, match="outside"):
        write_model(MODEL, layout, tmp_path / "second")
    save_file(MODEL, tmp_path / "outside.safetensors")
    put(folder, {"model.safetensors.index.json": json.dumps({"weight_map": {"w": name}})})
    with pytest.raises(MalformedInput, match="outside its folder"):
        open_model(folder)


def test_junk_files_and_decoys_do_not_hide_a_suspect(tmp_path):
    folder = tmp_path / "leak"
    index = json.dumps({"weight_map": {"a": "model.safetensors", "b": "gone.safetensors"}})
    put(folder, {"broken.safetensors": "junk", "model.safetensors.index.json": index, "a/b": ""})
    (folder / "loop.npz").symlink_to("loop.npz")
    os.mkfifo(folder / "pipe.safetensors")
    save_file({name: np.zeros_like(a) for name, a in MODEL.items()}, folder / "model.safetensors")
    np.savez(folder / "real.npz", **MODEL)
    (folder / "real.npz").rename(folder / "cat.jpg")
    with open_model(folder, suspect=True) as suspect:
        assert_same({name: suspect[f"cat.jpg/{name}"] for name in MODEL}, MODEL)
        assert "broken.safetensors" in suspect.skipped[0]


def test_a_base_must_be_one_model(tmp_path):
    with pytest.raises(MalformedInput, match="holds no weights"):
        open_model(tmp_path)
    for name in "ab":
        save_file(MODEL, tmp_path / f"{name}.safetensors")
    with pytest.raises(MalformedInput, match="several models"):
        open_model(tmp_path)


@pytest.mark.parametrize("suspect", [False, True])
def test_the_tensor_limit_counts_all_shards(folder, suspect):
    with pytest.raises(MalformedInput, match="--max-tensors 8"):
        open_model(folder, limits=Limits(max_tensors=5), suspect=suspect)
