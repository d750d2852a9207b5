import os
import tempfile
from unittest import mock

import ml_dtypes  # noqa: F401  (lets any test name bfloat16)
import pytest
from hypothesis import settings

from tests import seeds

FOLDER_VARIABLE = "ZKCRED_STATE_DIR"

# Tests run in parallel processes, so each keeps to one thread.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="draw other keys, data and models")


@pytest.hookimpl(tryfirst=True)  # before Hypothesis reads its own option
def pytest_configure(config):
    seed = config.getoption("seed")
    if seed < 0:
        raise pytest.UsageError("--seed must be 0 or more")
    os.environ[seeds.VARIABLE] = str(seed)
    seeds.shift_generators()
    if seed != 0:
        config.option.hypothesis_seed = seed
    settings.register_profile("seeded", derandomize=seed == 0, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _bookmarks_of_shared_fixtures(tmp_path_factory):
    os.environ[FOLDER_VARIABLE] = str(tmp_path_factory.mktemp("bookmarks"))


@pytest.fixture(autouse=True)
def bookmarks(monkeypatch):
    """Each test is on a machine of its own, since seeded registries share their ids."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv(FOLDER_VARIABLE, folder)
        yield folder


@pytest.fixture(scope="session", autouse=True)
def _mapped_small_tensors():
    """The tests' models are small, and would otherwise never be mapped as real ones are."""
    with mock.patch("tracing.formats.mapped_file._SMALLEST_MAPPED", 1 << 18):
        yield
