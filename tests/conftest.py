import os

import ml_dtypes  # noqa: F401  (lets any test name bfloat16)
import pytest
from hypothesis import settings

from tests import seeds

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
