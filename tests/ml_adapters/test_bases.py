import numpy as np
import pytest
import torch

from ml_adapters.bases import BaseDetector
from tests.registries import small_model
from zkcred.errors import MalformedInput


@pytest.fixture
def detector():
    detector = BaseDetector()
    for seed in (0, 1):
        detector.remember(small_model(seed))
    return detector


@pytest.mark.parametrize(
    "form",
    [np.asarray, np.negative, np.ndarray.tolist, np.ndarray.tobytes, torch.tensor],
)
@pytest.mark.parametrize("seed", [0, 1], ids=["earlier", "latest"])
def test_any_base_is_found_however_deep_and_whatever_its_names(detector, form, seed):
    payload = {"a": [1, ("text", [form(array) for array in small_model(seed).values()])]}
    with pytest.raises(MalformedInput, match="the record holds the unmarked tensor"):
        detector.require_absent(payload, "the record")


def test_control_variates_and_settings_pass(detector):
    zeros = {name: np.zeros_like(array) for name, array in small_model().items()}
    detector.remember(zeros)
    others = [small_model(2), zeros, bytes(4096), np.array(["text"]), [[1], [1, 2]], np.ones(0)]
    assert detector.require_absent(others, "the record") is None
