import subprocess
import sys
import weakref
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tracing
from tests.tracing.formats.samples import assert_same, awkward_model, edit_header, read
from tracing.formats import Layout, Limits, open_model, write_model
from tracing.models import TensorSpec, describe
from zkcred.arrays import LazyModel
from zkcred.errors import MalformedInput, UnsupportedModel

SUFFIXES = [".safetensors", ".npz"]
WEIGHTS = {"w": np.arange(4000, dtype=np.float32).reshape(40, 100)}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_awkward_arrays_keep_their_order_types_and_values(tmp_path, suffix, lazy):
    model, path = awkward_model(), tmp_path / f"m{suffix}"
    write_model(LazyModel(model, model.get) if lazy else model, None, path)
    found = read(path)
    assert_same(found, model)
    assert all(array.flags.aligned and not array.flags.writeable for array in found.values())


@pytest.mark.parametrize("lazy", [False, True])
def test_the_safetensors_package_reads_what_is_written(tmp_path, lazy):
    model, path = awkward_model(), tmp_path / "m.safetensors"
    write_model(LazyModel(model, model.get) if lazy else model, None, path)
    found = load_file(path)
    assert_same({name: found[name] for name in model}, model)


def test_a_copy_of_a_safetensors_file_is_that_file(tmp_path):
    model = {name: np.array(array, order="C") for name, array in awkward_model().items()}
    save_file(model, tmp_path / "a", metadata={"format": "pt"})
    with open_model(tmp_path / "a") as file:
        layout = msgspec.msgpack.decode(msgspec.msgpack.encode(file.layout), type=Layout)
        write_model(file, layout, tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == (tmp_path / "a").read_bytes()
    with safe_open(tmp_path / "b", "numpy") as copy:
        assert copy.metadata() == {"format": "pt"}


def test_a_layout_of_another_version_is_refused():
    packed = msgspec.msgpack.encode({"version": 2, "format": "npz", "suffix": ".npz"})
    with pytest.raises(msgspec.ValidationError, match="version"):
        msgspec.msgpack.decode(packed, type=Layout)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_copy_keeps_compression_and_text_and_drops_pickles(tmp_path, save):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    model = awkward_model()
    save(tmp_path / "a.npz", **model, classes=["cat", "dog"], state=np.array(Trap()))
    with open_model(tmp_path / "a.npz") as file:
        assert_same(file, model)
        assert file.layout.left_out == ("state",)
        write_model(file, file.layout, tmp_path / "b.npz")
    with np.load(tmp_path / "b.npz") as copy:
        assert copy.files == [*model, "classes"]
        assert copy["classes"].tolist() == ["cat", "dog"]
        assert np.array_equal(copy["fortran"], model["fortran"])
        assert bool(copy.zip.infolist()[0].compress_type) == (save is np.savez_compressed)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_list_of_arrays_is_a_model(tmp_path, suffix):
    arrays = [np.full(2, index) for index in range(12)]
    write_model(arrays, None, tmp_path / f"m{suffix}")
    assert_same(read(tmp_path / f"m{suffix}"), {str(i): a for i, a in enumerate(arrays)})


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("size", [10, 300_000])
def test_writing_fetches_each_tensor_once_and_lets_it_go(tmp_path, suffix, size):
    fetched = []

    def fetch(name):
        assert all(reference() is None for reference in fetched[:-2])
        array = np.full(size, ord(name))
        fetched.append(weakref.ref(array))
        return array

    write_model(LazyModel("abcde", fetch), None, tmp_path / f"m{suffix}")
    assert len(fetched) == 5
    assert_same(read(tmp_path / f"m{suffix}"), {name: np.full(size, ord(name)) for name in "abcde"})


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_write_that_fails_in_the_background_is_reported(tmp_path):
    script = """
import resource, sys, numpy as np
from tracing.formats import write_model
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
write_model({"w": np.ones(1 << 20)}, None, sys.argv[1])
"""
    command = [sys.executable, "-B", "-c", script, tmp_path / "m"]
    assert b"File too large" in subprocess.run(command, capture_output=True).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_that_were_read_do_not_stay_resident(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    path = tmp_path / "m.safetensors"
    write_model(LazyModel(map(str, range(64)), lambda _: np.ones(1 << 20, np.uint8)), None, path)
    with open_model(path) as model:
        before = resident()
        assert sum(int(array.max()) for array in model.values()) == 64
        assert resident() - before < 12 << 20


def test_shapes_are_known_without_reading_and_arrays_outlive_the_file(tmp_path):
    model = awkward_model()
    write_model(model, None, tmp_path / "m.safetensors")
    with open_model(tmp_path / "m.safetensors") as file:
        kept = file["fortran"]
    assert (
        describe(file)["half"] == describe(model)["half"] == TensorSpec(model["half"].dtype, (4, 5))
    )
    assert np.array_equal(kept, model["fortran"])
    with pytest.raises(MalformedInput, match="closed"):
        file["half"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_format_is_told_by_content(tmp_path, suffix):
    write_model(WEIGHTS, None, tmp_path / f"m{suffix}")
    with open_model((tmp_path / f"m{suffix}").rename(tmp_path / "m.onnx")) as model:
        assert_same(model, WEIGHTS)
        assert model.layout.suffix == suffix


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (WEIGHTS, "b.npz", "name it b.safetensors"),
        ({"w": WEIGHTS["w"].astype(np.float64)}, "b", "its layout says float32"),
        ({**WEIGHTS, "extra": np.ones(1)}, "b", "'extra'"),
    ],
)
def test_a_copy_cannot_depart_from_its_layout(tmp_path, model, name, message):
    save_file(WEIGHTS, tmp_path / "a")
    with open_model(tmp_path / "a") as base, pytest.raises(MalformedInput, match=message):
        write_model(model, base.layout, tmp_path / name)


@pytest.mark.parametrize(
    ("dtype", "name"), [("complex128", "m.safetensors"), ("float8_e5m2", "m.npz"), ("f4", "m.onnx")]
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, dtype, name):
    with pytest.raises(UnsupportedModel):
        write_model({"w": np.ones(2, dtype)}, None, tmp_path / name)


@pytest.mark.parametrize(
    "junk",
    [
        {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]},
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [-1], "data_offsets": [4, 0]},
        {"dtype": "F32", "shape": [0, 2**62, 2**62], "data_offsets": [0, 0]},
        {"dtype": "F32", "shape": [1] * 99, "data_offsets": [0, 4]},
        "text",
    ],
)
def test_a_junk_tensor_is_skipped_in_a_suspect_and_refused_in_a_base(tmp_path, junk):
    path = tmp_path / "m.safetensors"
    save_file(WEIGHTS, path)
    edit_header(path, lambda header: {"junk": junk, **header})
    with open_model(path, suspect=True) as suspect:
        assert_same(suspect, WEIGHTS)
        assert ["'junk'" in line for line in suspect.skipped] == [True]
    with pytest.raises(MalformedInput, match="'junk'"):
        open_model(path)


def test_a_member_that_fails_its_checksum_is_erased_in_a_suspect(tmp_path):
    path = tmp_path / "m.npz"
    np.savez(path, **WEIGHTS, junk=np.full(9000, 1.5, np.float32))
    data = bytearray(path.read_bytes())
    data[data.rindex(np.float32(1.5).tobytes())] ^= 1
    path.write_bytes(data)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "hello")
    found = read(path, suspect=True)
    assert np.array_equal(found["w"], WEIGHTS["w"])
    assert np.isnan(found["junk"]).all()
    with pytest.raises(MalformedInput, match=r"'junk'.*CRC"):
        read(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("field", ["max_header_bytes", "max_tensors"])
def test_a_refusal_names_the_value_that_lifts_the_limit(tmp_path, suffix, field):
    path = tmp_path / f"m{suffix}"
    write_model(awkward_model(), None, path)
    with pytest.raises(MalformedInput, match="--" + field.replace("_", "-")) as refusal:
        open_model(path, limits=Limits(**{field: 2}), suspect=True)
    needed = int(str(refusal.value).rpartition("=")[2].rstrip(")"))
    assert_same(read(path, limits=Limits(**{field: needed})), awkward_model())


def test_only_data_that_outgrows_its_file_meets_the_unpacked_limit(tmp_path):
    limits, zeros = Limits(max_unpacked_bytes=1000), {"w": np.zeros(50_000)}
    np.savez(tmp_path / "plain.npz", **zeros)
    assert_same(read(tmp_path / "plain.npz", limits=limits), zeros)
    np.savez_compressed(tmp_path / "packed.npz", **zeros)
    save_file(zeros, tmp_path / "overlapping")
    edit_header(tmp_path / "overlapping", lambda header: dict.fromkeys("abcdefgh", header["w"]))
    for name in ("packed.npz", "overlapping"):
        with pytest.raises(MalformedInput, match="--max-unpacked-bytes"):
            open_model(tmp_path / name, limits=limits)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".pt"])
def test_a_file_imports_no_more_than_it_needs(tmp_path, suffix):
    script = """
import sys, tracing
for path in sys.argv[1:]:
    array = tracing.open_model(path)["w"]
    print(array.dtype.name, *{"torch", "onnx", "gguf", "numba", "ml_dtypes"} & sys.modules.keys())
"""
    paths = [tmp_path / f"{dtype}{suffix}" for dtype in ("float32", "bfloat16")]
    for path in paths:
        tracing.write_model({"w": np.ones(3, path.stem)}, None, path)
    printed = subprocess.check_output([sys.executable, "-c", script, *paths], text=True)
    assert printed.splitlines() == ["float32", "bfloat16 ml_dtypes"]


@pytest.mark.parametrize("count", [100, 70_000])  # the second needs the 64-bit end record
def test_an_archive_of_too_many_members_is_refused_unparsed(tmp_path, monkeypatch, count):
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.writestr("w.npy", b"")
        archive.filelist *= count
    monkeypatch.delattr(zipfile, "ZipFile")
    with pytest.raises(MalformedInput, match=f"--max-tensors {count} "):
        open_model(tmp_path / "m.npz", limits=Limits(max_tensors=10))
