import pytest

from tests.registries import seeded_registry
from tests.tracing.federation.clients import CLIENTS, initial_model
from tracing import Federation


@pytest.fixture
def registry(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(CLIENTS)
    return registry


@pytest.fixture
def federation(registry):
    return Federation.create(registry, initial_model(), name="run")
