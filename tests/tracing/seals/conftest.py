import pytest

from benchmarks.support.sealed_copies import SealedHandout
from tests.registries import seeded_registry, small_model
from tests.zkcred.seals.parties import honest, pending
from tests.zkcred.subjects import secret_key

NAMES = ["alice", "bob", "carol"]


class SeededHandout(SealedHandout):
    """Every test's registry has the same id, so each request is made once."""

    def request(self, name, nonce=0):
        request = honest(NAMES.index(name), self.registry.id, self.release.name, nonce)
        pending(self.scratch, request)
        return request


@pytest.fixture
def hand_out(tmp_path):
    """Call it with a base, and any options of the release."""

    def make(base=None, **options):
        registry = seeded_registry(tmp_path / "registry")
        keys = {name: secret_key(number) for number, name in enumerate(NAMES)}
        registry.enroll_many([*((name, key.public_key) for name, key in keys.items()), "dave"])
        registry.release(small_model() if base is None else base, name="v1", **options)
        handout = SeededHandout(registry, tmp_path)
        handout.keys = keys
        return handout

    return make
