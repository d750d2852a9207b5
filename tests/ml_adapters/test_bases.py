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


@pytest.mark.parametrize(
    "rearranged",
    [
        lambda matrix: matrix.T.astype(np.float16),
        lambda matrix: np.array_split(matrix, 50),
        lambda matrix: matrix[:, :64].astype(float),
        lambda matrix: np.concatenate([small_model(2)["layers.2.weight"].ravel(), matrix.ravel()]),
        lambda matrix: np.random.default_rng(0).permutation(matrix.ravel()),
    ],
    ids=["transposed", "cut up", "a quarter", "joined", "shuffled"],
)
def test_a_matrix_is_found_however_it_is_rearranged(detector, rearranged):
    with pytest.raises(MalformedInput, match=r"unmarked tensor 'layers\.1\.weight'"):
        detector.require_absent([rearranged(small_model()["layers.1.weight"])], "the record")


def test_a_payload_so_large_that_it_shares_values_by_chance_passes(detector):
    noise = np.random.default_rng(5).normal(0, 1 / 16, 8_000_000).astype(np.float32)
    assert detector.require_absent([noise], "the record") is None
