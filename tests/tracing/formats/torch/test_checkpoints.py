import argparse
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import zkcred
from tests.tracing.formats.samples import assert_same, read
from tracing import open_model, write_model
from tracing.formats import Limits
from zkcred.arrays import LazyModel, as_model
from zkcred.errors import MalformedInput, UnsupportedModel

both_formats = pytest.mark.parametrize("zipped", [True, False])


@pytest.fixture
def module():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    module[2].weight = module[0].weight
    return module


@pytest.fixture
def save(tmp_path):
    def save(value, zipped=True, **options):
        torch.save(value, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped, **options)
        return tmp_path / "a.pth"

    return save


def copy_of(path):
    """What PyTorch's strictest loader finds in a copy, and the layout that made it."""
    with open_model(path) as base:
        write_model(base, base.layout, path.with_stem("copy"))
        return torch.load(path.with_stem("copy"), weights_only=True, mmap=True), base.layout


def tensors():
    values = torch.arange(120.0).reshape(2, 3, 4, 5)
    types = ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
    types += ["int64", "int32", "int16", "int8", "uint16", "uint8", "bool"]
    return {
        **{name: values.to(getattr(torch, name)) for name in types},
        "channels-last": values.contiguous(memory_format=torch.channels_last),
        "view": values[1, :, ::2].permute(2, 0, 1),
        "expanded": torch.ones(1).expand(3, 2),
        "large": torch.arange(90_000.0).reshape(300, 300).T,
        "conjugated": (values * 1j).conj(),
        "negated": (values * 1j).conj().imag,
        "scalar": torch.tensor(3),
        "empty": torch.ones(0, 2),
        "parameter": nn.Parameter(torch.ones(2)),
    }


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_type_and_stride_is_read_as_pytorch_holds_it(save, zipped, protocol):
    state = tensors()
    path = save(state, zipped, pickle_protocol=protocol)
    assert_same(read(path), as_model(state))


def test_pytorch_loads_every_type_that_is_written(tmp_path):
    state, fetched = as_model(tensors()), []
    write_model(LazyModel(state, lambda n: fetched.append(n) or state[n]), None, tmp_path / "m.pt")
    loaded = torch.load(tmp_path / "m.pt", weights_only=True, mmap=True)
    assert_same(as_model(loaded), state)
    assert fetched == list(state)
    assert loaded["large"].data_ptr() % 64 == 0


def test_safetensors_types_agree_with_pytorch(tmp_path):
    state = {name: tensor.detach().contiguous().clone() for name, tensor in tensors().items()}
    save_file(state, tmp_path / "a")
    assert zkcred.digest(read(tmp_path / "a")) == zkcred.digest(state)
    write_model(state, None, tmp_path / "b")
    assert zkcred.digest(load_file(tmp_path / "b")) == zkcred.digest(state)


@both_formats
def test_a_copy_keeps_nesting_ties_and_settings_but_no_other_weights(save, module, zipped):
    optimiser = torch.optim.Adam(module.parameters())
    module(torch.randn(3, 4)).sum().backward()
    optimiser.step()
    state = module.state_dict()
    settings = {"epoch": 3, "best": float("inf"), "config": {"kernel": (3, 3), 1: [None, "é"]}}
    others = {"ema": dict(state), "adam": optimiser.state_dict(), "best_model": dict(state)}
    others |= {"args": argparse.Namespace(key="private"), "array": np.ones(3), "raw": b"private"}
    copy, layout = copy_of(save({**others, "state_dict": state, **settings}, zipped))
    weights = copy.pop("state_dict")
    assert (copy, layout.left_out, layout.suffix) == (settings, tuple(others), ".pth")
    assert_same(as_model(weights), as_model(state))
    assert weights["0.weight"].data_ptr() == weights["2.weight"].data_ptr()
    assert weights._metadata == state._metadata


@pytest.mark.parametrize(
    ("nest", "prefixes", "left_out"),
    [
        (lambda s: {"run": {"net": s, "loss": torch.tensor(1.0)}}, [""], ()),
        (lambda s: {"params_ema": s}, [""], ()),
        (lambda s: (s, 7), [""], ()),
        (lambda s: {"G": s, "D": s, "G_ema": dict(s)}, ["G.", "D."], ("G_ema",)),
    ],
)
def test_the_weights_are_found_under_any_key(save, module, nest, prefixes, left_out):
    state = module.state_dict()
    path = save(nest(state))
    expected = {prefix + name: state[name] for prefix in prefixes for name in state}
    assert_same(read(path), as_model(expected))
    assert copy_of(path)[1].left_out == left_out
    assert_same(read(path.with_stem("copy")), as_model(expected))


def test_a_list_of_tensors_stays_a_list(save):
    copy, layout = copy_of(save([torch.ones(2, 2), torch.tensor(5)]))
    assert (list(layout.tensors), type(copy), copy[1].item()) == (["0", "1"], list, 5)


def test_tied_tensors_that_were_marked_apart_are_refused(save, module, tmp_path):
    with open_model(save(module.state_dict())) as base:
        changed = {**base, "2.weight": base["2.weight"] + 1}
        with pytest.raises(MalformedInput, match="tied"):
            write_model(changed, base.layout, tmp_path / "copy.pt")


@both_formats
@pytest.mark.parametrize("suspect", [False, True])
def test_pickled_code_never_runs(save, module, tmp_path, zipped, suspect):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    path = save({"trap": Trap(), "model": module.state_dict()}, zipped)
    assert_same(read(path, suspect=suspect), as_model(module.state_dict()))
    assert not (tmp_path / "ran").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", ["module", "nested", "legacy", "script"])
def test_a_whole_module_is_read_as_a_suspect_and_refused_as_a_base(save, module, form):
    path = save({"model": module} if form == "nested" else module, zipped=form != "legacy")
    if form == "script":
        torch.jit.script(module).save(path)
    assert zkcred.digest(read(path, suspect=True)) == zkcred.digest(module.state_dict())
    with pytest.raises(UnsupportedModel, match=r"save module.state_dict\(\)"):
        open_model(path)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_neither_a_decoy_nor_junk_hides_a_suspect(save):
    cycle, doubling, real = [], [torch.ones(1)], torch.arange(6.0).reshape(2, 3)
    cycle.append(cycle)
    for _ in range(60):
        doubling = [doubling, doubling]
    junk = {
        "cycle": cycle,
        (1, 2): {3},
        "\udc80": real,
        "sparse": real.to_sparse_bsr(1),
        "x": doubling,
    }
    path = save({"state_dict": {"w": torch.zeros(2, 3)}, "optimizer": {"w": real}, **junk})
    with open_model(path, suspect=True) as suspect:
        assert np.array_equal(suspect["optimizer.w"], real)
        assert ["sparse" in line for line in suspect.skipped] == [True]
        assert "".join(suspect).isascii()
    with pytest.raises(MalformedInput, match="without end"):
        open_model(save({"w": real, "x": doubling}))


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantised_tensors_are_dequantised_in_a_suspect(save):
    weight = torch.linspace(-1, 1, 12).reshape(3, 4)
    scales, zeros = torch.tensor([0.01, 0.02, 0.03]), torch.tensor([1, 2, 3])
    state = {
        "whole": torch.quantize_per_tensor(weight, 0.01, 128, torch.quint8),
        "rows": torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8),
    }
    found = read(save(state), suspect=True)
    for name, tensor in state.items():
        np.testing.assert_allclose(found[name], tensor.dequantize(), rtol=1e-6)
    with pytest.raises(MalformedInput, match="quantised"):
        open_model(save(state))


class Tagged(torch.Tensor):
    pass


class OnDevice:
    """Pickles as PyTorch pickles a tensor on an XLA device."""

    def __init__(self, tensor):
        self.arguments = tensor, tensor.dtype, "xla:0", False

    def __reduce__(self):
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, self.arguments


def test_subclasses_and_tensors_from_a_device_are_copied_as_plain_tensors(save):
    weight = torch.arange(6.0).reshape(2, 3)
    noted = nn.Parameter(weight + 1)
    noted.note = "an attribute"
    state = {"tagged": weight.as_subclass(Tagged), "noted": noted, "device": OnDevice(weight + 2)}
    copy, _ = copy_of(save(state))
    assert list(copy) == list(state)
    assert all(torch.equal(tensor, weight + i) for i, tensor in enumerate(copy.values()))


def test_a_wrapper_tensor_is_searched_in_a_suspect_and_refused_in_a_base(save):
    from torch.testing._internal.two_tensor import TwoTensor

    weight = torch.arange(6.0).reshape(2, 3)
    path = save({"plain": weight, "wrapped": TwoTensor(weight + 1, weight + 2)})
    found = read(path, suspect=True)
    assert np.array_equal(list(found.values()), [weight, weight + 1, weight + 2])
    with pytest.raises(UnsupportedModel, match="plain tensors"):
        open_model(path)


def repacked(path, change=lambda name, data: data):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_a_checkpoint_that_was_compressed_or_saved_big_endian_is_read(save):
    def swap(name, data):
        if name.endswith("/data/0"):
            return np.frombuffer(data, np.float32).byteswap().tobytes()
        return b"big" if name.endswith("/byteorder") else data

    state = {"w": torch.arange(6.0)[1:]}
    assert_same(read(repacked(save(state), swap)), as_model(state))


def test_a_view_cannot_reach_past_its_storage(save):
    path = repacked(save({"w": torch.ones(9)}), lambda n, data: data[:8] if "data/" in n else data)
    with pytest.raises(MalformedInput, match="too short"):
        open_model(path)


@both_formats
def test_limits_hold_for_checkpoints(save, zipped):
    path = save({"a": torch.ones(1).expand(1 << 20, 1 << 20), "b": torch.ones(1)}, zipped)
    for limits, option in [
        (Limits(), "unpacked-bytes"),
        (Limits(max_tensors=1), "tensors"),
        (Limits(max_header_bytes=200), "header-bytes"),
    ]:
        with pytest.raises(MalformedInput, match=f"--max-{option}"):
            open_model(path, limits=limits, suspect=True)


def test_a_plain_pickle_is_refused_with_its_remedy(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([np.ones(3)]))
    with pytest.raises(MalformedInput, match=r"torch\.save"):
        open_model(tmp_path / "a.pkl", suspect=True)
