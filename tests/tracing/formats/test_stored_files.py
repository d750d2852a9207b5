"""What zkcred stored opens again, even where `open_model` would refuse it from a user."""

import numpy as np
import pytest

import tracing
from tests.registries import names, seeded_registry
from tracing.formats import open_stored
from zkcred.errors import MalformedInput


def test_an_adapter_released_from_python_is_issued_traced_and_judged(tmp_path):
    rng = np.random.default_rng(0)
    adapter = {
        f"layers.{layer}.lora_{factor}.weight": rng.normal(0, 0.05, shape).astype(np.float32)
        for layer in range(4)
        for factor, shape in [("A", (32, 1024)), ("B", (1024, 32))]
    }
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(["alice", "bob"])
    registry.release(adapter, name="v1")
    registry = tracing.Registry.open(tmp_path / "registry")
    copy = registry.get_release("v1").issue("alice")
    finding = registry.trace(copy)
    assert names(finding.accused) == ["alice"]
    registry.evidence(finding.case, tmp_path / "evidence")
    tracing.judge(tmp_path / "evidence", copy, head=registry.head())


def test_a_stored_file_may_be_empty(tmp_path):
    tracing.write_model({}, None, tmp_path / "m")
    with open_stored(tmp_path / "m") as model:
        assert list(model) == []
    with pytest.raises(MalformedInput, match="holds no tensors"):
        tracing.open_model(tmp_path / "m")
