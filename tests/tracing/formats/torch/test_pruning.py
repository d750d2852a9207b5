"""What a copy of a checkpoint holds, and what gets a checkpoint refused."""

import argparse
import io
from collections import Counter

import pytest
import torch
from torch import nn

import zkcred
from tests.registries import seeded_registry
from tests.tracing.formats.samples import copy_of, read
from tracing import open_model, write_model
from tracing.formats import Layout
from tracing.formats.model_file import stored_specs
from tracing.formats.torch.inert_pickle import Call
from tracing.formats.torch.writer import skeleton
from tracing.models import describe
from zkcred.arrays import as_model
from zkcred.errors import MalformedInput, UnsupportedModel


def network(width=64):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).state_dict()


def flattened(state):
    return torch.cat([tensor.flatten() for tensor in state.values()])


@pytest.fixture
def copied(tmp_path):
    """What PyTorch's strictest loader finds in a copy, and why anything was left out."""
    torch.manual_seed(0)

    def copied(checkpoint, **options):
        torch.save(checkpoint, tmp_path / "base.pt", **options)
        copy, layout = copy_of(tmp_path / "base.pt")
        assert zkcred.digest(read(copy)) == zkcred.digest(read(tmp_path / "base.pt"))
        return torch.load(copy, weights_only=True), layout.reasons

    return copied


class Stateful(nn.Linear):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def stateful(state):
    module = nn.ModuleDict({"amp": Stateful(8, 8)})
    module.amp.state = state
    return module


@pytest.mark.parametrize(
    "state",
    [
        b"\xff\0abc",
        bytearray(b"abc"),
        {"dtype": torch.float16, "shape": torch.Size([2]), "device": torch.device("cpu")},
        {0.5: 1, (1, "a"): {2, 3}, None: 1 + 2j, 2**70: Counter("aab")},
        {"scaler": [torch.tensor(3.0)], "scheme": torch.per_tensor_affine},
    ],
)
def test_a_modules_extra_state_is_loaded_from_a_copy(copied, state):
    module = stateful(None)
    module.load_state_dict(copied(stateful(state).state_dict())[0])
    assert repr(module.amp.state) == repr(state)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (io.BytesIO(b"abc"), "only their own code can load"),
        (bytes(100_000), "could hold weights"),
        ([0.5] * 100_000, "could hold weights"),
    ],
    ids=["object", "bytes", "floats"],
)
def test_extra_state_that_no_copy_can_hold_gets_the_base_refused(copied, state, reason):
    with pytest.raises(UnsupportedModel, match=rf"without 'amp\._extra_state'.*{reason}"):
        copied(stateful(state).state_dict())


def test_a_secret_among_the_settings_gets_the_base_refused(copied):
    with pytest.raises(UnsupportedModel, match="'hyper_parameters' holds a password"):
        copied({"state_dict": network(), "hyper_parameters": {"api_key": "q7Zk29xLm"}})


def test_other_networks_and_small_tensors_travel_and_other_weights_do_not(copied, tmp_path):
    model, scaling = network(), {"mean": torch.ones(3, 1, 1).half(), "bins": [torch.tensor(5)]}
    others = {
        "best": network(),
        "master": flattened(model).double(),
        "listed": flattened(model).tolist(),
        "args": argparse.Namespace(weight=torch.ones(2)),
    }
    checkpoint = {"scaling": scaling, "vocoder": network(32), "model": model, **others}
    copy, reasons = copied(checkpoint)
    assert (list(copy), list(reasons)) == (["scaling", "vocoder", "model"], list(others))
    assert repr(copy["scaling"]) == repr(scaling)
    assert set(read(tmp_path / "base.pt")) == {*model, *(f"vocoder.{name}" for name in model)}


@pytest.mark.parametrize("networks", [["G"], ["G", "D"]])
@pytest.mark.parametrize("wrap", [lambda flat: flat, lambda flat: [flat.bfloat16()]])
def test_a_flat_second_set_stays_behind(copied, networks, wrap):
    checkpoint = {name: network(128) for name in networks}
    copy, reasons = copied(checkpoint | {"master": wrap(flattened(checkpoint["G"]))})
    assert (list(copy), list(reasons)) == (networks, ["master"])


def test_a_long_vector_of_the_models_own_travels(copied):
    copy, reasons = copied({"mlp": network(), "grid": {"params": torch.randn(50_000)}})
    assert (copy["grid"]["params"].shape, reasons) == ((50_000,), {})


def test_a_copy_that_was_issued_with_a_flat_second_set_keeps_its_digest(tmp_path):
    state = network(128)
    model = as_model({f"G.{name}": tensor for name, tensor in state.items()})
    model = {**model, "master.0": flattened(state).numpy()}
    tensor, specs = Call("tensor", ()), describe(model)
    root = {"G": dict.fromkeys(state, tensor), "master": [tensor]}
    pickled = skeleton(root, specs, {})
    layout = Layout(format="torch", suffix=".pt", tensors=stored_specs(specs), skeleton=pickled)
    write_model(model, layout, tmp_path / "old.pt")
    assert zkcred.digest(read(tmp_path / "old.pt")) == zkcred.digest(model)


def test_a_giant_of_stride_0_is_refused_before_anything_is_stored(tmp_path):
    torch.save(network() | {"giant": torch.ones(1).expand(60_000, 60_000)}, tmp_path / "base.pt")
    registry = seeded_registry(tmp_path / "registry")
    with pytest.raises(MalformedInput, match="unpacks to 14,4"):
        registry.release(open_model(tmp_path / "base.pt"), name="v1")
