"""Every way in which PyTorch saves a model gives the same weights."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.package import PackageExporter

import zkcred
from tests.tracing.formats.samples import assert_same, read
from tracing import open_model
from zkcred.arrays import as_model
from zkcred.errors import MalformedInput, UnsupportedModel, ZkcredError

pytestmark = pytest.mark.filterwarnings("ignore")

EXAMPLE = torch.zeros(2, 40)


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 30), nn.ReLU(), nn.Linear(30, 4)).eval()


def without_checksums(module, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(module.state_dict(), path)
    finally:
        torch.serialization.set_crc32_options(True)


def oldest_protocol(module, path):
    torch.save(module.state_dict(), path, pickle_protocol=1, _use_new_zipfile_serialization=False)


def packaged(module, path):
    with PackageExporter(path) as exporter:
        exporter.extern("**")
        exporter.save_pickle("any", "name", module)
        exporter.save_text("any", "notes", "hello")


def exported_by_earlier_versions(record, others):
    def save(module, path):
        state = io.BytesIO()
        torch.save(module.state_dict(), state)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(others, "pt2")
            archive.writestr(record, state.getvalue())

    return save


def distributed(module, path):
    dcp.save({**module.state_dict(), "step": 3}, checkpoint_id=path, no_dist=True)


def exported(module, path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(module, (EXAMPLE,)), file)


SAVERS = {
    "without checksums": without_checksums,
    "protocol 1": oldest_protocol,
    "pickle 2": lambda module, path: path.write_bytes(pickle.dumps(module.state_dict(), 2)),
    "pickle 5": lambda module, path: path.write_bytes(pickle.dumps(module, 5)),
    "traced": lambda module, path: torch.jit.trace(module, EXAMPLE).save(path),
    "mobile": lambda module, path: torch.jit.script(module)._save_for_lite_interpreter(str(path)),
    "package": packaged,
    "export": exported,
    "export 2.6": exported_by_earlier_versions("serialized_state_dict.pt", "version"),
    "export 2.8": exported_by_earlier_versions("m/data/weights/model.pt", "m/archive_format"),
    "distributed": distributed,
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_suspect_has_the_digest_of_its_state_dict(module, tmp_path, saver):
    SAVERS[saver](module, tmp_path / "m")
    assert zkcred.digest(read(tmp_path / "m", suspect=True)) == zkcred.digest(module.state_dict())


@pytest.mark.parametrize("saver", ["pickle 2", "package", "export", "export 2.8", "distributed"])
def test_damage_is_refused_or_skipped_and_never_a_traceback(module, tmp_path, saver):
    SAVERS[saver](nn.Linear(40, 1), tmp_path / "m")
    files = sorted((tmp_path / "m").iterdir()) if saver == "distributed" else [tmp_path / "m"]
    rng, opened = np.random.default_rng(0), 0
    for file in files:
        data = np.frombuffer(file.read_bytes(), np.uint8)
        for _ in range(150):
            damaged = data.copy()
            damaged[rng.integers(len(data), size=2)] = rng.integers(128, size=2)
            file.write_bytes(damaged)
            try:
                with open_model(tmp_path / "m", suspect=True) as model:
                    assert {name: (a.dtype, a.shape) for name, a in model.items()} == model.specs
            except ZkcredError:
                continue
            opened += 1
        file.write_bytes(data)
    assert opened > 10


def test_a_frozen_script_holds_its_weights_as_constants(module, tmp_path):
    torch.jit.freeze(torch.jit.script(module)).save(tmp_path / "m")
    found = read(tmp_path / "m", suspect=True).values()
    for weight in module.state_dict().values():
        assert any(np.array_equal(array, weight) for array in found)


@pytest.mark.parametrize("form", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
def test_a_pruned_weight_that_was_saved_sparse_is_made_dense(module, tmp_path, form):
    weight = module[0].weight.detach().relu()
    weight[3], weight[:, 0] = 0, 0
    torch.save({"w": getattr(weight, form)()}, tmp_path / "m")
    assert np.array_equal(read(tmp_path / "m", suspect=True)["w"], weight)
    with pytest.raises(MalformedInput, match="save it as a dense tensor"):
        open_model(tmp_path / "m")


def test_a_base_may_lack_checksums_but_not_fail_one(module, tmp_path):
    without_checksums(module, tmp_path / "m")
    assert_same(read(tmp_path / "m"), as_model(module.state_dict()))
    torch.save(module.state_dict(), tmp_path / "m")
    (tmp_path / "m").write_bytes((tmp_path / "m").read_bytes().replace(b"0.bias", b"0.bian"))
    assert "0.bian" in torch.load(tmp_path / "m")
    assert "0.bian" in read(tmp_path / "m", suspect=True)
    with pytest.raises(MalformedInput, match="checksum"):
        open_model(tmp_path / "m")


def test_the_records_are_those_that_pytorch_would_take(module, tmp_path):
    """It reads the folder of the first record, and ignores the case of names."""
    torch.save(module.state_dict(), tmp_path / "real")
    with zipfile.ZipFile(tmp_path / "real") as real, zipfile.ZipFile(tmp_path / "m", "w") as leak:
        leak.writestr("real/first", "")
        leak.writestr("decoy/data.pkl", pickle.dumps({}))
        for name in real.namelist():
            leak.writestr(name.replace("data.pkl", "DATA.PKL"), real.read(name))
    assert_same(read(tmp_path / "m", suspect=True), as_model(module.state_dict()))


def test_the_chunks_of_a_distributed_tensor_are_put_together(tmp_path):
    whole = torch.arange(48.0).reshape(6, 8)
    corners = {"a": (0, 0), "b": (4, 0), "c": (4, 5)}
    parts = {"a": whole[:4], "b": whole[4:, :5], "c": whole[4:, 5:]}
    dcp.save(parts, checkpoint_id=tmp_path, no_dist=True)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    entry = metadata.state_dict_metadata["a"]
    entry.size = whole.shape
    entry.chunks = [
        dcp.ChunkStorageMetadata(torch.Size(corners[name]), parts[name].shape) for name in parts
    ]
    metadata.state_dict_metadata, metadata.planner_data = {"w": entry}, None
    metadata.storage_data = {
        dcp.metadata.MetadataIndex("w", corners[index.fqn]): place
        for index, place in metadata.storage_data.items()
    }
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    loaded = {"w": torch.zeros(6, 8)}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(loaded["w"], whole)
    assert_same(read(tmp_path, suspect=True), as_model(loaded))


def test_an_incomplete_distributed_checkpoint_says_what_it_lacks(module, tmp_path):
    distributed(module, tmp_path)
    with pytest.raises(MalformedInput, match="part of a distributed checkpoint; give its folder"):
        open_model(tmp_path / "__0_0.distcp", suspect=True)
    (tmp_path / "__0_0.distcp").unlink()
    with pytest.raises(MalformedInput, match=r"'__0_0.distcp' is missing"):
        open_model(tmp_path, suspect=True)


@pytest.mark.parametrize("saver", ["package", "export", "distributed"])
def test_as_a_base_such_a_file_is_refused_by_name(module, tmp_path, saver):
    SAVERS[saver](module, tmp_path / "m")
    with pytest.raises(UnsupportedModel, match=f"torch.{saver}.* can only be traced"):
        open_model(tmp_path / "m")


def test_a_flatbuffer_is_named(module, tmp_path):
    torch.jit.save_jit_module_to_flatbuffer(torch.jit.script(module), str(tmp_path / "m"))
    with pytest.raises(MalformedInput, match="a TorchScript flatbuffer, which is not read"):
        open_model(tmp_path / "m", suspect=True)
