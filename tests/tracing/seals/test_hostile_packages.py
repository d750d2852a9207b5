"""An operator writes a package's index, and must not get code or a second question past it."""

import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import tracing
from tests.zkcred.seals.fuzz import PlainParts
from tests.zkcred.seals.parties import SHORTEST, honest, pending, written
from tests.zkcred.subjects import secret_key
from tracing.formats import Layout
from tracing.formats.foreign_layout import possible_code
from tracing.formats.layout import Shard
from tracing.formats.sealed_model import index_part, read_index
from tracing.models import TensorSpec
from zkcred import MalformedInput

SPECS = dict.fromkeys("ab", TensorSpec(np.dtype("uint8"), (len(SHORTEST[0]),)))
TENSORS = {name: ("uint8", spec.shape) for name, spec in SPECS.items()}


def checkpoint(**fields):
    return Layout(format="torch", suffix=".pt", tensors=TENSORS, **fields)


def archive(suffix=".npz", tensors=TENSORS, **fields):
    return Layout(format="npz", suffix=suffix, tensors=tensors, **fields)


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def folder(side_files, shard=None):
    shards = {"pytorch_model.bin": Shard("", shard or checkpoint())}
    return Layout(format="folder", suffix="", tensors=TENSORS, shards=shards, side_files=side_files)


def unseal(tmp_path, layout, **options):
    index = index_part(SPECS, {"a": 1, "b": 2}, layout)
    (tmp_path / "package").write_bytes(written(honest(), [index, SHORTEST, SHORTEST]))
    own = {"key": secret_key(), "request": honest(), "records": pending(tmp_path / "own", honest())}
    tracing.unseal(tmp_path / "package", tmp_path / "copy", **own, **options)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (checkpoint(skeleton=pickle.dumps(os.getcwd, 2)), "would run code"),
        (checkpoint(skeleton=pickle.dumps(os.getcwd, 4)), "would run code"),
        (checkpoint(side_files={"data.pkl": b"."}), "would run code"),
        (checkpoint(ties={"b": "a"}), "ties tensors"),
        (archive(side_files={"a/data.pkl": pickle.dumps(os.getcwd, 2)}), "safe to write"),
        (archive(side_files={"c.npy": saved(np.array([os.getcwd]))}), "other things than arrays"),
        (archive(suffix="/../.profile"), "a suffix that is none"),
        (folder({}, archive(tensors={"a": TENSORS["a"]})), "shards and its tensors disagree"),
        (folder({"Pytorch_model.bin": b"."}), "names a file twice"),
        (folder({"../config.json": b"{}"}), "outside its folder"),
    ],
)
def test_a_layout_that_could_betray_the_recipient_is_refused(layout, cause):
    index = index_part(SPECS, {"a": 1, "b": 2}, layout)
    with pytest.raises(MalformedInput, match=cause):
        read_index(PlainParts(index, *SHORTEST[:2]), Path(__file__))


def test_an_archive_may_hold_text_beside_its_numbers():
    layout = archive(side_files={"labels.npy": saved(np.array(["cat", "dog"]))})
    index = index_part(SPECS, {"a": 1, "b": 2}, layout)
    assert read_index(PlainParts(index, *SHORTEST[:2]), Path(__file__))[1] == layout


def test_two_readings_of_one_sealed_part_are_not_tied():
    specs = SPECS | {"b": TensorSpec(np.dtype("int8"), SPECS["b"].shape)}
    tensors = TENSORS | {"b": ("int8", specs["b"].shape)}
    layout = Layout(format="torch", suffix=".pt", tensors=tensors, ties={"b": "a"})
    index = index_part(specs, {"a": 1, "b": 1}, layout)
    with pytest.raises(MalformedInput, match="ties tensors"):
        read_index(PlainParts(index, SHORTEST[0]), Path(__file__))


def test_only_files_that_are_named_as_data_pass_for_data():
    data = ["config.json", "LICENSE", "tokenizer/spiece.model"]
    code = ["Makefile", ".envrc", ".vscode/tasks.json", "config.py.", "head.bin"]
    assert possible_code(folder(dict.fromkeys(data + code, b""))) == code
    assert possible_code(folder({}, archive())) == ["pytorch_model.bin"]


def test_code_is_written_only_on_the_recipients_word(tmp_path):
    with pytest.raises(MalformedInput, match="--allow-code"):
        unseal(tmp_path, folder({"modeling.py": b"pass"}))
    assert not (tmp_path / "copy").exists()
    unseal(tmp_path, folder({"modeling.py": b"pass"}), allow_code=True)
    assert (tmp_path / "copy" / "modeling.py").read_bytes() == b"pass"
