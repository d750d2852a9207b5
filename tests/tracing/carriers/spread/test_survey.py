import re
from itertools import product

import numpy as np
import pytest

import zkcred
from tests.registries import names, seeded_registry
from tests.tracing.carriers.spread.subjects import (
    INNER,
    OUTPUT,
    STEM,
    Subject,
    changed,
    network,
    standard,
)
from tracing import attacks
from tracing.carriers.spread.roles import find_outer
from zkcred.arrays import as_model
from zkcred.errors import MalformedInput, UnsupportedModel


def random_model(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def strength(subject, name):
    before = subject.base[name]
    return np.std(subject.copy()[name] - before) / np.std(before)


def test_only_the_inner_matrices_change():
    subject = standard()
    copy = subject.copy()
    assert {n for n in copy if not np.array_equal(copy[n], subject.base[n])} == set(INNER)


def test_outer_matrices_are_found_without_names_or_order():
    base = network()
    order = sorted(base, key=lambda name: name[::-1])
    marked = Subject(as_model([base[name] for name in order])).marked
    assert {order[int(index)] for index in marked} == set(INNER)


BLOCK = [(64, 192), (64, 64), (64, 256), (256, 64)]


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        pytest.param(BLOCK, [(1000, 64), (128, 64)], id="one transposed block, tokens, positions"),
        pytest.param(BLOCK * 3, [(5000, 64), (5000, 64)], id="untied embedding and output"),
        pytest.param([(32, 16, 3, 3), (128, 1568)], [(16, 1, 3, 3), (10, 128)], id="flattening"),
        pytest.param(
            [(3, 3, 16, 32), (1568, 128)], [(3, 3, 3, 16), (128, 10)], id="positions first"
        ),
        pytest.param([(128, 256)], [(256, 784), (10, 128)], id="perceptron"),
        pytest.param([(4096, 64)], [(64, 784), (10, 4096)], id="wide layer before the output"),
    ],
)
def test_shapes_tell_outer_from_inner_matrices(inner, outer):
    shapes = {(str(index),): shape for index, shape in enumerate(inner + outer)}
    assert sorted(shapes[key] for key in find_outer(shapes)) == sorted(outer)


def test_a_name_settles_what_shapes_cannot():
    outer = ["module.fc.weight", "lm_head.weight", "model.embed_tokens.weight"]
    inner = ["layers.0.multihead_attn.out_proj.weight", "layers.0.fc.weight", "fc1.weight"]
    assert find_outer({(name,): (64, 64) for name in outer + inner}) == {(n,) for n in outer}


def test_strength_grows_with_the_square_root_of_size():
    subject = standard()
    ratio = np.sqrt(subject.base[INNER[1]].size / subject.base[INNER[0]].size)
    assert strength(subject, INNER[1]) / strength(subject, INNER[0]) == pytest.approx(ratio, 0.1)


def test_a_larger_model_gets_a_fainter_mark_and_the_strength_scales_it():
    usual = strength(standard(), INNER[1])
    assert strength(Subject(network(width=1024)), INNER[1]) < 0.6 * usual
    assert strength(Subject(network(), strength=0.5), INNER[1]) == pytest.approx(usual / 2, 0.01)
    with pytest.raises(MalformedInput, match="strength"):
        Subject(network(), strength=float("nan"))


def test_a_perceptron_with_no_inner_layer_is_marked_in_its_first():
    subject = Subject(random_model({"first": (64, 784), "last": (10, 64)}))
    assert subject.marked == {"first"}
    assert subject.named(attacks.quantised(subject.copy(), 4)) == [0]


def test_masks_and_tables_that_anyone_can_compute_are_left_alone():
    triangle = np.tri(256, dtype=np.float32)
    angles = np.outer(np.arange(320), 1e-4 ** np.linspace(0, 1, 256))
    buffers = {
        "a": triangle[None, None],
        "b": np.where(triangle, np.float32(0), -np.inf),
        "c": np.tri(1024, dtype=np.uint8),
        "d": np.sin(angles).astype(np.float32),
        "e": np.zeros((256, 256), np.float32),
        "f": np.zeros((0, 256), np.float32),
    }
    assert Subject(network() | buffers).marked == set(INNER)


def test_equal_tensors_get_one_mark_and_either_is_enough():
    base = network()
    subject = Subject(base | {"twin": base[INNER[1]].copy()})
    copy = subject.copy()
    assert np.array_equal(copy["twin"], copy[INNER[1]])
    assert not np.array_equal(copy["twin"], base[INNER[1]])
    assert subject.named({"twin": copy["twin"]}) == [0]


def test_excluded_tensors_can_be_swapped_back_without_weakening_the_mark():
    base = network()
    subject = Subject(base | {"twin": base[INNER[1]]}, exclude=["*.1.weight"])
    copy = subject.copy()
    assert subject.marked == {INNER[0], INNER[2]}
    assert np.array_equal(copy["twin"], base[INNER[1]])
    assert subject.named(copy | {INNER[1]: base[INNER[1]]}) == [0]


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(MalformedInput, match="'backbone'"):
        Subject(network(), exclude=["block.0.*", "backbone"])


def test_infinite_buffers_are_copied_and_do_not_hinder_a_trace():
    causal = np.where(np.tri(64), np.arange(64, dtype=np.float32), -np.inf)
    buffers = {"low": np.full((), np.inf), "high": np.full(256, -np.inf), "causal": causal}
    base = network() | {name: array.astype(np.float32) for name, array in buffers.items()}
    base["head.bias"][-1] = -np.inf
    subject = Subject(base)
    copy = subject.copy()
    assert subject.marked == set(INNER)
    assert all(np.array_equal(copy[name], base[name]) for name in [*buffers, "head.bias"])
    assert subject.named(copy) == [0]
    assert subject.named({f"t{index}": array for index, array in enumerate(copy.values())}) == [0]


@pytest.mark.parametrize(
    ("name", "value"), [*product([INNER[0], STEM], [np.nan, np.inf]), ("head.bias", np.nan)]
)
def test_a_base_that_is_not_finite_is_refused_by_tensor(name, value):
    base = network()
    base[name].flat[-1] = value
    with pytest.raises(UnsupportedModel, match=re.escape(name)):
        Subject(base)


@pytest.mark.parametrize("width", [48, 64, 100])
def test_a_small_model_is_refused_with_settings_that_fit(tmp_path, width):
    base = random_model({STEM: (width, 8), "inner": (width, width), OUTPUT: (10, width)})
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(["alice", "bob"])
    with pytest.raises(UnsupportedModel, match="weights to mark") as refusal:
        registry.release(base, name="v1")
    colluders, capacity = re.search(
        r"colluders (\d+) --capacity (\d+)", str(refusal.value)
    ).groups()
    release = registry.release(base, name="v1", colluders=int(colluders), capacity=int(capacity))
    release.issue("bob")
    assert names(registry.trace(release.issue("alice")).accused) == ["alice"]


def test_a_model_that_no_settings_fit_says_so():
    with pytest.raises(UnsupportedModel, match="no settings fit"):
        Subject(random_model({"w": (16, 16)}))
    with pytest.raises(UnsupportedModel, match="no floating-point matrices"):
        Subject(random_model({"w": (100_000,)}))


@pytest.mark.parametrize(
    "coarsen",
    [
        lambda model: dict(attacks.quantised(model, 4)),
        lambda model: changed(model, lambda w: np.sign(w) / 8),
        lambda model: changed(model, lambda w: (w * 100).astype(np.int8)),
    ],
)
def test_a_coarsely_quantised_base_is_refused_with_the_remedy(coarsen):
    with pytest.raises(UnsupportedModel, match="release the unquantised model"):
        Subject(coarsen(network()))


def test_the_survey_does_not_depend_on_the_order_of_tensors():
    backwards = Subject(dict(reversed(network().items())))
    assert zkcred.digest(backwards.copy()) == zkcred.digest(standard().copy())
