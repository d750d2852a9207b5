import argparse
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf.scripts.gguf_convert_endian import convert_byteorder

from tests.tracing.formats.exports import write_gguf
from tests.tracing.formats.samples import assert_same, read
from tracing import open_model
from tracing.formats import Limits
from zkcred.errors import MalformedInput

RNG = np.random.default_rng(0)
TENSORS = {
    name: RNG.normal(size=shape).astype(np.float32)
    for name, shape in {"z": (16, 64), "bias": (5,), "a": (2, 3, 32)}.items()
}


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_tensors_are_those_that_the_gguf_package_reads(tmp_path, kind):
    path = write_gguf(tmp_path / "m", TENSORS, kind, prepare=lambda w: w.add_custom_alignment(256))
    found = read(path, suspect=True)
    assert [(n, a.shape) for n, a in found.items()] == [(n, a.shape) for n, a in TENSORS.items()]
    for tensor in gguf.GGUFReader(path).tensors:
        assert np.array_equal(found[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_a_file_that_was_written_big_endian_holds_the_same_tensors(tmp_path, kind):
    little = write_gguf(tmp_path / "little", TENSORS, kind)
    big = write_gguf(tmp_path / "big", TENSORS, kind, endianess=gguf.GGUFEndian.BIG)
    assert_same(read(big, suspect=True), read(little, suspect=True))


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_so_does_one_that_was_converted_to_big_endian(tmp_path, monkeypatch, kind):
    path = write_gguf(tmp_path / "m", TENSORS, kind)
    expected = read(path, suspect=True)
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    convert_byteorder(gguf.GGUFReader(path, "r+"), argparse.Namespace(order="big", dry_run=False))
    assert path.read_bytes()[4:8] == b"\0\0\0\3"
    assert_same(read(path, suspect=True), expected)


def test_the_rows_that_llama_cpp_interleaves_are_put_back(tmp_path):
    def prepare(writer):
        writer.add_head_count(2)
        writer.add_head_count_kv(1)

    weight = TENSORS["z"][:8]
    orders = {"q": [0, 2, 1, 3, 4, 6, 5, 7], "k": [0, 4, 1, 5, 2, 6, 3, 7], "v": list(range(8))}
    tensors = {f"blk.0.attn_{part}.weight": weight[order] for part, order in orders.items()}
    found = read(write_gguf(tmp_path / "m", tensors, "F32", "llama", prepare), suspect=True)
    assert [np.array_equal(array, weight) for array in found.values()] == [True] * 3


@pytest.mark.parametrize("code", [999, gguf.GGMLQuantizationType.Q8_1])
def test_a_tensor_of_an_unknown_type_is_skipped(tmp_path, code):
    path = write_gguf(tmp_path / "m", TENSORS)
    entry = b"z" + struct.pack("<IQQ", 2, 64, 16)
    path.write_bytes(path.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", code)))
    with open_model(path, suspect=True) as suspect:
        assert (list(suspect), len(suspect.skipped)) == (["bias", "a"], 1)


@pytest.mark.parametrize("field", ["max_tensors", "max_header_bytes"])
def test_limits_hold_for_gguf(tmp_path, field):
    with pytest.raises(MalformedInput, match=field):
        open_model(write_gguf(tmp_path / "m", TENSORS), limits=Limits(**{field: 2}), suspect=True)


def test_without_the_package_the_error_names_the_extra(tmp_path):
    script = "import sys, tracing; sys.modules['gguf'] = None\n"
    script += "tracing.open_model(sys.argv[1], suspect=True)"
    command = [sys.executable, "-c", script, write_gguf(tmp_path / "m", TENSORS)]
    assert b'pip install ".[gguf]"' in subprocess.run(command, capture_output=True).stderr
