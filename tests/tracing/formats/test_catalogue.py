import subprocess
import sys

import pytest

import ml_adapters
import tracing
from tests.registries import names, seeded_registry, small_model, snapshot
from tests.tracing.formats import json_file
from tracing.formats.catalogue import FORMATS, FileFormat
from zkcred.errors import MalformedInput, UnsupportedModel

JSON = FileFormat(
    "JSON",
    (".weights",),
    lambda file: file.head.startswith(json_file.SIGNATURE),
    "tests.tracing.formats.json_file:read_json",
    "tests.tracing.formats.json_file:write_json",
)


@pytest.fixture(autouse=True)
def with_json(monkeypatch):
    monkeypatch.setitem(FORMATS, "json", JSON)


def released(folder, base):
    registry = seeded_registry(folder / "registry")
    registry.enroll_many(["alice", "bob"])
    with tracing.open_model(base) as model:
        registry.release(model, name="v1")
    return tracing.Registry.open(folder / "registry")


@pytest.mark.parametrize("form", ["file", "folder"])
def test_one_entry_makes_a_format_released_issued_and_traced(tmp_path, form):
    base = tmp_path / "base" / "model.weights"
    base.parent.mkdir()
    tracing.write_model(small_model(), None, base)
    registry = released(tmp_path, base if form == "file" else base.parent)
    registry.get_release("v1").save("bob", tmp_path / "copy")
    copy = tmp_path / "copy" if form == "file" else tmp_path / "copy" / base.name
    assert copy.read_bytes().startswith(json_file.SIGNATURE)
    with tracing.open_model(copy.rename(tmp_path / "leak.onnx"), suspect=True) as leak:
        assert names(registry.trace(leak).accused) == ["bob"]


def test_the_messages_follow_the_table(tmp_path):
    (tmp_path / "page").write_text("<html>")
    with pytest.raises(
        MalformedInput, match=r"safetensors, \.npz, PyTorch, .*, ONNX, GGUF or JSON, or"
    ):
        tracing.open_model(tmp_path / "page")
    with pytest.raises(MalformedInput, match=r"format, JSON; name it m\.weights"):
        tracing.write_model({}, tracing.formats.Layout(format="json", suffix=".weights"), "m.npz")


def test_a_layout_of_an_unknown_format_is_refused_before_anything_is_recorded(tmp_path):
    tracing.write_model(small_model(), None, tmp_path / "base.weights")
    registry = released(tmp_path, tmp_path / "base.weights")
    del FORMATS["json"]
    before = snapshot(tmp_path / "registry")
    with pytest.raises(UnsupportedModel, match="'json' is unknown; upgrade"):
        registry.get_release("v1").save("bob", tmp_path / "copy")
    assert snapshot(tmp_path / "registry") == before


def test_telling_a_format_imports_no_reader(tmp_path):
    script = """
import sys, pathlib
from tracing.formats import DEFAULT_LIMITS, catalogue, detection
print(*(detection.detect(pathlib.Path(path), DEFAULT_LIMITS) for path in sys.argv[1:]))
readers = {entry.reader.partition(":")[0] for entry in catalogue.FORMATS.values()}
print(sorted({"onnx", "gguf", "torch", *readers} & sys.modules.keys()))
"""
    files = {"a.onnx": b"GGUF", "b": b"\x08\x0a", "c.onnx": b"?", "d": b"\x80\2"}
    files["e"] = b"PK\3\4\0\0\0\0{"  # a header whose length spells a zip signature
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    command = [sys.executable, "-c", script, *(tmp_path / name for name in files)]
    printed = subprocess.check_output(command, text=True)
    assert printed.splitlines() == ["gguf onnx onnx torch safetensors", "[]"]


def test_both_packages_export_the_same_functions():
    assert ml_adapters.open_model is tracing.open_model
    assert ml_adapters.write_model is tracing.write_model
