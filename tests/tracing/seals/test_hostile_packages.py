"""An operator writes a package's index, and must not get code or a second question past it."""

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
from tracing.formats.layout import Shard
from tracing.formats.sealed_model import index_part, read_index
from tracing.models import TensorSpec
from zkcred import MalformedInput

SPECS = dict.fromkeys("ab", TensorSpec(np.dtype("uint8"), (len(SHORTEST[0]),)))
TENSORS = {name: ("uint8", spec.shape) for name, spec in SPECS.items()}


def checkpoint(**fields):
    return Layout(format="torch", suffix=".pt", tensors=TENSORS, **fields)


def folder(side_files):
    shards = {"pytorch_model.bin": Shard("", checkpoint())}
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
        (folder({"Pytorch_model.bin": b"."}), "names a file twice"),
        (folder({"../config.json": b"{}"}), "outside its folder"),
    ],
)
def test_a_layout_that_could_betray_the_recipient_is_refused(layout, cause):
    index = index_part(SPECS, {"a": 1, "b": 2}, layout)
    with pytest.raises(MalformedInput, match=cause):
        read_index(PlainParts(index, *SHORTEST[:2]), Path(__file__))


def test_code_is_written_only_on_the_recipients_word(tmp_path):
    with pytest.raises(MalformedInput, match="--allow-code"):
        unseal(tmp_path, folder({"modeling.py": b"pass"}))
    assert not (tmp_path / "copy").exists()
    unseal(tmp_path, folder({"modeling.py": b"pass"}), allow_code=True)
    assert (tmp_path / "copy" / "modeling.py").read_bytes() == b"pass"
