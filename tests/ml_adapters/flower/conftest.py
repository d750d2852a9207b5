import pytest

from tests.ml_adapters.flower.nodes import Lab  # first, since it turns Flower's telemetry off
from tests.ml_adapters.flower.runs import CLIENTS
from tests.registries import seeded_registry


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path, seeded_registry(tmp_path / "registry"))
    lab.honest = [lab.join(name) for name in CLIENTS]
    return lab
