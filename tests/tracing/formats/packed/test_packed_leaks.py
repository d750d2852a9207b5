"""A copy that its leaker quantised is traced and judged, and the base in that form names nobody."""

import numpy as np
import pytest

import tracing
from benchmarks.support import packers
from tests.registries import names, seeded_registry
from tests.tracing.formats.samples import sharded
from zkcred.errors import UnsupportedModel

RNG = np.random.default_rng(0)
BASE = {f"{at}.weight": RNG.normal(0, 0.05, (256, 256)).astype(np.float32) for at in range(5)}


def saved_with(pack):
    def save(model, path):
        packed = packers.packed_model(model, pack)
        sharded(path, {name: np.array(array, order="C") for name, array in packed.items()}, 3)

    return save


FORMS = {
    "GPTQ": saved_with(lambda weight: packers.gptq(weight, shuffled=True)),
    "AWQ": saved_with(packers.awq),
    "NF4": saved_with(lambda weight: packers.bitsandbytes_4bit(weight, nested=True)),
    "LLM.int8": saved_with(packers.bitsandbytes_int8),
    "W4A16": saved_with(packers.compressed_integers),
    "MLX": saved_with(packers.mlx),
    "CTranslate2": lambda model, path: packers.write_ctranslate2(path, model),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    registry = seeded_registry(tmp_path_factory.mktemp("packed") / "registry")
    registry.enroll_many(["alice", "bob"])
    return registry, registry.release(BASE, name="v1").issue("bob")


@pytest.mark.parametrize("form", FORMS)
def test_a_packed_copy_names_its_owner_with_no_disguise_and_the_base_nobody(
    release, tmp_path, form
):
    registry, copy = release
    for model, owners in [(copy, ["bob"]), (BASE, [])]:
        FORMS[form](model, tmp_path / str(len(owners)))
        with tracing.open_model(tmp_path / str(len(owners)), suspect=True) as suspect:
            finding = registry.trace(suspect)
        assert names(finding.accused) == owners
        assert finding.readings[0].coverage.notes == (
            ("renamed tensors",) if form == "CTranslate2" else ()
        )


def test_a_judge_unpacks_a_suspect_too(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(["alice", "bob"])
    leak = packers.packed_model(registry.release(BASE, name="v1").issue("bob"), packers.awq)
    registry.evidence(registry.trace(leak).case, tmp_path / "evidence")
    assert names(tracing.judge(tmp_path / "evidence", leak, head=registry.head()).accused) == [
        "bob"
    ]


def test_a_packing_that_is_not_read_is_named_and_costs_no_budget(release):
    registry, _ = release
    left = registry.budget_left()
    with pytest.raises(UnsupportedModel, match=r"nothing was traced or charged.*packed by HQQ"):
        registry.trace({"0.W_q": np.ones((128, 256), np.uint8)})
    assert registry.budget_left() == left


def test_a_packed_copy_that_cannot_be_released_still_certifies_its_owner(release):
    registry, copy = release
    leak = packers.packed_model(copy, packers.mlx)
    with pytest.raises(UnsupportedModel, match="release the unquantised model"):
        registry.release(leak, name="v2")
    assert names(registry.trace(leak).accused) == ["bob"]
