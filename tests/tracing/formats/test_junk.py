"""Junk beside a true copy neither saves the leaker nor makes the work of reading grow."""

import pickle
import struct
import zipfile
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from benchmarks.support import junk
from tests.registries import names, seeded_registry, small_model
from tests.tracing.formats.exports import write_gguf
from tests.tracing.formats.samples import read
from tracing import open_model, write_model
from tracing.formats import Limits
from tracing.formats.answers import read_answers
from tracing.formats.torch import inert_pickle
from zkcred.errors import MalformedInput
from zkcred_cli.main import main

# A twentieth of the default or so, and the junk is cut down to match.
LIMITS = Limits(max_header_values=50_000, max_unpacked_bytes=8 << 20)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    registry = seeded_registry(tmp_path_factory.mktemp("junk") / "registry")
    registry.enroll_many(["alice", "bob"])
    return registry, registry.release(small_model(), name="v1").issue("bob")


@pytest.fixture
def instructions(monkeypatch):
    """Counts the instructions that are read from pickles."""
    counter, opcodes = mock.Mock(count=0), inert_pickle._opcodes

    def counted(stream):
        for opcode in opcodes(stream):
            counter.count += 1
            yield opcode

    monkeypatch.setattr(inert_pickle, "_opcodes", counted)
    return counter


def stride_of_zero(copy, path):
    state = {name: torch.tensor(array) for name, array in copy.items()}
    torch.save({"junk": torch.ones(1).expand(60_000, 60_000), **state}, path)


def one_storage_in_many_shapes(copy, path):
    """Each view is as tidy as a real weight, and comes first."""
    noise = torch.rand(1 << 14)
    sizes = [1 << power for power in range(8)]
    shapes = [(a, b, c, -1) for a in sizes for b in sizes for c in sizes if a * b * c <= 1 << 14]
    views = {f"junk{shape}": noise.view(shape) for shape in shapes}
    torch.save(views | {name: torch.tensor(array) for name, array in copy.items()}, path)


def many_small_bombs(copy, path):
    """Each is within the limits."""
    path.mkdir()
    write_model(copy, None, path / "model.safetensors")
    for number in range(20):
        junk.zeros({}, path / f"{number}.npz", 6)
        junk.empty_lists({"w": np.ones(1)}, path / f"{number}.pt", 40_000)


LEAKS = {
    "empty lists": partial(junk.empty_lists, count=3_000_000),
    "more aliases than a pickle may have instructions": partial(junk.aliases, count=100_000),
    "more aliases than it may have tensors": partial(junk.aliases, count=10_000),
    "aliases that unpack to too much": partial(junk.aliases, count=1000),
    "overlapping offsets": junk.overlapping_offsets,
    "zeros": partial(junk.zeros, mebibytes=64),
    "a stride of zero": stride_of_zero,
    "one storage in many shapes": one_storage_in_many_shapes,
    "many small bombs": many_small_bombs,
}


@pytest.mark.parametrize("leak", LEAKS)
def test_the_copy_is_traced_with_bounded_work(release, tmp_path, instructions, leak):
    registry, copy = release
    LEAKS[leak](copy, tmp_path / "leak")
    with open_model(tmp_path / "leak", suspect=True, limits=LIMITS) as suspect:
        assert "--max-" in suspect.unread[0]
        assert instructions.count < 1.3 * LIMITS.max_header_values
        assert sum(spec.nbytes for spec in suspect.specs.values()) < LIMITS.max_unpacked_bytes
        assert names(registry.trace(suspect).accused) == ["bob"]


def test_the_base_among_junk_names_nobody(release, tmp_path):
    junk.empty_lists(small_model(), tmp_path / "leak", 100_000)
    with open_model(tmp_path / "leak", suspect=True, limits=LIMITS) as suspect:
        assert not release[0].trace(suspect).accused


def test_the_command_says_what_went_unread_and_why_nothing_matched(release, tmp_path):
    junk.empty_lists({"w": np.ones(2000)}, tmp_path / "leak", 100_000)
    arguments = ["trace", release[0].path, tmp_path / "leak", "--max-header-values", 5000]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    warning, error = result.stderr.splitlines()
    assert (result.exit_code, warning[:31]) == (2, "Not all of the suspect was read")
    assert "nothing was traced or charged" in error
    assert "set --max-header-values to over 5000" in error


def test_a_higher_limit_reads_what_went_unread(release, tmp_path):
    junk.empty_lists(release[1], tmp_path / "leak", 100_000)
    assert list(read(tmp_path / "leak", suspect=True)) == list(release[1])


def test_a_base_that_unpacks_to_far_more_than_its_file_is_refused(release, tmp_path):
    stride_of_zero(release[1], tmp_path / "base.pt")
    with pytest.raises(MalformedInput, match=r"unpacks to 14,4.*--max-unpacked-bytes"):
        open_model(tmp_path / "base.pt")


def test_a_file_over_a_limit_does_not_stop_the_rest_of_its_folder(release, tmp_path):
    write_model(release[1], None, tmp_path / "model.safetensors")
    write_gguf(tmp_path / "junk", {}, prepare=lambda writer: writer.add_string("a", "b" * 9999))
    with open_model(tmp_path, suspect=True, limits=Limits(max_header_bytes=5000)) as suspect:
        assert list(suspect) == list(release[1])
        assert "--max-header-bytes" in suspect.skipped[0]


def test_a_folder_of_any_depth_is_traced(release, tmp_path):
    registry, copy = release
    junk.deep_folder(copy, tmp_path / "leak")
    try:
        with open_model(tmp_path / "leak", suspect=True) as suspect:
            assert names(registry.trace(suspect).accused) == ["bob"]
    finally:
        junk.remove_deep_folder(tmp_path / "leak")


def test_a_text_that_a_pickle_uses_again_and_again_is_not_copied_whole(tmp_path):
    text = pickle.BINUNICODE + struct.pack("<I", 1 << 20) + b"x" * (1 << 20)
    stream = tmp_path / "pickle"
    stream.write_bytes(text + pickle.DUP + pickle.STACK_GLOBAL + pickle.STOP)
    with stream.open("rb") as file:
        assert len(inert_pickle.load(file, lambda count: None, []).dotted) < 1000


@pytest.mark.parametrize(
    "header",
    [
        b"GGUF" + struct.pack("<IQQ", 3, 0, 10**7),
        b"GGUF" + struct.pack("<IQQ", 3, 10**5, 0),
        struct.pack("<IH", 6, 5) + b"Spec\0" + struct.pack("<II", 1, 10**5),
    ],
)
def test_a_header_of_too_many_values_is_refused_unparsed(tmp_path, header):
    (tmp_path / "m").write_bytes(header)
    with pytest.raises(MalformedInput, match="--max-header-values"):
        open_model(tmp_path / "m", suspect=True)


def npy(text, length=None):
    return b"\x93NUMPY\2\0" + struct.pack("<I", length or len(text)) + text + bytes(64)


def shaped(shape):
    return npy(repr({"descr": "<f8", "fortran_order": False, "shape": shape}).encode())


BAD_NPY = {
    "cut inside a bracket": npy(b"{'descr': '<f8', 'fortran_order': False, 'shape': (4,"),
    "cut short": shaped((4,))[:30],
    "a shape of 2**70": shaped((2**70,)),
    "an empty shape of 2**70": shaped((0, 2**70)),
    "a negative shape": shaped((-4,)),
    "a header of 4 GB": npy(b"{", 2**32 - 1),
    "deep nesting": npy(b"-" * 9000 + b"1"),
}


@pytest.mark.parametrize("bad", BAD_NPY)
def test_a_bad_npy_header_is_refused_by_name_or_skipped(release, tmp_path, bad):
    (tmp_path / "a.npy").write_bytes(BAD_NPY[bad])
    with pytest.raises(MalformedInput, match=r"a.npy is not an array of numbers \(.*\); use"):
        read_answers(tmp_path / "a.npy", 4)
    np.savez(tmp_path / "m.npz", **release[1])
    with zipfile.ZipFile(tmp_path / "m.npz", "a") as archive:
        archive.writestr("junk.npy", BAD_NPY[bad])
    assert list(read(tmp_path / "m.npz", suspect=True)) == list(release[1])


def test_a_heading_of_5000_digits_is_only_a_name(tmp_path):
    (tmp_path / "a.csv").write_text(f"p0,p1,p{'9' * 5000}\n" + "0.1,0.2,0.7\n" * 4)
    assert read_answers(tmp_path / "a.csv", 4).tolist() == [[0.1, 0.2, 0.7]] * 4


@pytest.mark.parametrize(
    ("name", "head", "kind"),
    [
        ("m", b"\x1c\0\0\0TFL3", "a TensorFlow Lite model"),
        ("m", b"\x1c\0\0\0ET12", "an ExecuTorch program"),
        ("m.bin", b"lmgg", "a GGML file"),
        ("m.h5", b"\x89HDF", "an HDF5 file"),
        ("saved_model.pb", b"\x08\x01\x12", "a TensorFlow model"),
        ("flax_model.msgpack", b"\x82", "a Flax checkpoint"),
        ("m", b"GGUF\1\0\0\0", "in version 1 of GGUF"),
    ],
)
def test_a_format_that_is_not_read_is_named_for_what_it_is(tmp_path, name, head, kind):
    (tmp_path / name).write_bytes(head + bytes(64))
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(MalformedInput, match=f"{name} is {kind}"):
            open_model(path, suspect=True)


@pytest.mark.parametrize("other", [b"", b"print(1)\n" * 40_000], ids=["empty", "large"])
def test_files_that_are_no_models_take_no_share_of_the_limits(release, tmp_path, other):
    state = {f"layer{n}": torch.ones(32, 32) for n in range(100)}
    torch.save(state, tmp_path / "pytorch_model.bin")
    for number in range(60):
        (tmp_path / f"{number}.py").write_bytes(other)
    with open_model(tmp_path, suspect=True, limits=LIMITS) as suspect:
        assert (list(suspect), suspect.unread) == (list(state), [])


def test_many_tiny_models_leave_a_large_one_its_share_of_the_limits(tmp_path):
    state = {f"layer{n}": torch.ones(32, 32) for n in range(100)}
    torch.save(state, tmp_path / "pytorch_model.bin")
    for number in range(60):
        write_model({f"tiny{number}": np.ones(1)}, None, tmp_path / f"{number}.safetensors")
    with open_model(tmp_path, suspect=True, limits=LIMITS) as suspect:
        assert (len(suspect), suspect.unread) == (160, [])


def test_a_finding_that_names_nobody_says_what_went_unread(release, tmp_path):
    junk.empty_lists(small_model(), tmp_path / "leak", 100_000)
    with open_model(tmp_path / "leak", suspect=True, limits=LIMITS) as suspect:
        finding = release[0].trace(suspect)
    assert (finding.accused, len(finding.cautions)) == ((), 1)
    assert "--max-header-values" in finding.cautions[0]
    assert "--max-header-values" in release[0].report(finding)
