"""Forgeries stay below the line, and real copies of a large enough model pass it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tracing
from tests.registries import names, seeded_registry, small_model
from tests.seeds import shifted_key
from tracing import attacks
from tracing.carriers.interface import Coverage, Readout
from tracing.codes import Code, linear_scheme
from tracing.planner import plan_scheme
from tracing.records import readouts
from tracing.records.forgery import BEYOND_ANSWERS, numbers_to_forge

INNER = ("layers.1.weight", "layers.2.weight")


def handed_out(folder, width):
    registry = seeded_registry(folder / "registry")
    registry.enroll_many(["alice", "bob"])
    release = registry.release(small_model(width=width), name="v1")
    alice, bob = dict(release.issue("alice")), dict(release.issue("bob"))
    return SimpleNamespace(registry=registry, release=release, alice=alice, bob=bob)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model of 40 million weights, which is not much more than the line asks for."""
    return handed_out(tmp_path_factory.mktemp("large"), width=4400)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return handed_out(tmp_path_factory.mktemp("small"), width=256)


def figures(case, suspect):
    """The figure of everyone whom the registry certifies."""
    certified = names(case.registry.trace(suspect).accused)
    slots = [case.registry.recipient(name).slot for name in certified]
    readout = case.release.carrier("spread").read(suspect)
    found = numbers_to_forge(readout, case.release.code("spread"), slots)
    return dict(zip(certified, found, strict=True))


def activations(model, inputs):
    """The input of each layer, and lastly the logits."""
    seen = [inputs]
    for layer in range(4):
        outputs = seen[-1] @ model[f"layers.{layer}.weight"].T + model[f"layers.{layer}.bias"]
        seen.append(outputs.clip(0) if layer < 3 else outputs)
    return seen


def forged(own, served, queries):
    """`own` plus a multiple of J^T r, whitened, where r is how `served` answers differently."""
    inputs = np.random.default_rng(1).standard_normal((queries, 20), np.float32)
    seen = activations(own, inputs)
    residual = activations(served, inputs)[-1] - seen[-1]
    error, forgery = residual - residual.mean(0), dict(own)
    for layer in (2, 1):
        error = error @ own[f"layers.{layer + 1}.weight"] * (seen[layer + 1] > 0)
        step = np.linalg.solve(damped(error), error.T @ seen[layer])
        step = np.linalg.solve(damped(seen[layer]), step.T).T
        name = f"layers.{layer}.weight"
        forgery[name] = own[name] + 0.4 * own[name].std() / step.std() * step
    return forgery


def damped(vectors):
    moments = vectors.T @ vectors
    return moments + 0.03 * moments.diagonal().mean() * np.eye(len(moments), dtype=np.float32)


def test_a_forgery_from_answers_is_certified_but_stays_far_below_the_line(small):
    framed = figures(small, forged(small.bob, small.alice, queries=10_000))["alice"]
    assert framed < figures(small, small.alice)["alice"] / 10 < BEYOND_ANSWERS / 100


def bases_in(registry, suspect, evidence):
    """Each name's basis, on which the finding and its judge must agree, and the judge's words."""
    finding = registry.trace(suspect)
    registry.evidence(finding.case, evidence)
    ruling = tracing.judge(evidence, suspect, head=registry.head())
    bases = {each.name: each.basis for each in finding.accused}
    assert bases == {each.name: each.basis for each in ruling.accused}
    return bases, ruling.summary


def test_a_finding_tells_the_forger_from_its_victim_until_evidence_is_out(tmp_path, monkeypatch):
    """Bob leaks his own copy with a part of Alice's mark, as her answers would give him."""
    monkeypatch.setattr(readouts, "BEYOND_ANSWERS", 3000)  # a third of a whole small copy's
    case = handed_out(tmp_path, width=256)
    base = case.release.base
    suspect = {name: case.bob[name] + (case.alice[name] - base[name]) / 3 for name in base}
    bases, summary = bases_in(case.registry, suspect, tmp_path / "first")
    assert bases == {"bob": "copy", "alice": "copy-or-answers"}
    assert summary.startswith("This model derives from the copy issued to bob. ")
    assert "issued to alice, or only from answers" in summary

    case.registry.enroll("carol")
    bases, _ = bases_in(case.registry, case.release.issue("carol"), tmp_path / "second")
    assert bases == {"carol": "copy-or-answers"}


def test_an_exact_copy_is_said_to_be_one_whatever_its_basis(tmp_path):
    case = handed_out(tmp_path, width=256)
    words = case.registry.trace(case.alice).summary()
    assert "issued to alice, and is identical to it. Answers" in words
    assert "identical" not in case.registry.trace(attacks.quantised(case.alice, 8)).summary()
    bases, summary = bases_in(case.registry, case.alice, tmp_path / "evidence")
    assert (bases, summary) == ({"alice": "copy-or-answers"}, words)


def test_a_real_copy_passes_the_line(large):
    assert figures(large, large.alice)["alice"] > BEYOND_ANSWERS


def test_rounding_lowers_the_figure_of_a_copy_that_is_still_certified(large):
    int8, int4 = (figures(large, attacks.quantised(large.alice, bits))["alice"] for bits in (8, 4))
    assert int8 > BEYOND_ANSWERS / 4
    assert int4 < BEYOND_ANSWERS / 100


def test_a_model_small_enough_to_extract_never_passes(small):
    assert 0 < figures(small, small.alice)["alice"] < BEYOND_ANSWERS / 100


@pytest.mark.parametrize(
    "rest",
    [lambda own: own, lambda own: 0 * own, lambda own: own + np.float32(0.01) * np.sign(own[::-1])],
    ids=["its own", "zeroed", "drowned"],
)
def test_a_forger_who_extracts_a_few_rows_gets_no_more_than_they_hold(small, rest):
    suspect = small.bob | {name: np.array(rest(small.bob[name])) for name in INNER}
    suspect[INNER[0]][:100] = small.alice[INNER[0]][:100]
    readout = small.release.carrier("spread").read(suspect)
    slots = [small.registry.recipient(name).slot for name in ("alice", "bob")]
    alice, _ = numbers_to_forge(readout, small.release.code("spread"), slots)
    assert alice < suspect[INNER[0]][:100].size / 4


CODE = Code(plan_scheme(1000), shifted_key(bytes(32)))
SIGNS = 2.0 * CODE.rows(range(40)) - 1
WEIGHTS = 1_000_000_000


def read_as(values, weights=WEIGHTS):
    """What the spread carrier would read from so many weights, if they held `values`."""
    precision = np.full(len(values), weights / len(values))
    noise = np.random.default_rng(2).normal(0, precision**-0.5)
    return Readout(values + noise, Coverage("weights", weights, weights, 1.0), precision)


def test_each_member_of_a_small_average_passes_on_a_large_model():
    assert min(numbers_to_forge(read_as(SIGNS[:3].mean(0)), CODE, range(3))) > 2 * BEYOND_ANSWERS


def test_an_inverted_mark_counts_like_a_plain_one():
    inverted, plain = numbers_to_forge(read_as(SIGNS[1] - SIGNS[0]), CODE, [0, 1])
    assert inverted == pytest.approx(plain, rel=0.3)
    assert inverted > BEYOND_ANSWERS


@pytest.mark.parametrize("unnamed", [1, 3, 30])
def test_unnamed_colluders_add_nothing_to_a_faint_mark(unnamed):
    values = 0.01 * SIGNS[0] + SIGNS[1 : 1 + unnamed].mean(0)
    assert numbers_to_forge(read_as(values), CODE, [0]) == [0]


@pytest.mark.parametrize("copies", [2, 8])
@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
@pytest.mark.parametrize("erase", [True, False], ids=["erased", "kept"])
def test_forgers_who_set_every_bit_on_which_their_copies_differ_get_nowhere(copies, named, erase):
    own = SIGNS[1 : 1 + copies]
    agreed = (own == own[0]).all(0)
    readout = read_as(np.where(agreed, np.nan if erase else own[0], SIGNS[0]))
    slots = range(1 + copies) if named else [0]
    assert numbers_to_forge(readout, CODE, slots)[0] < BEYOND_ANSWERS / 100


def test_a_precision_that_the_values_do_not_bear_out_is_not_believed():
    honest = read_as(SIGNS[0], weights=1_000_000)
    inflated = replace(honest, precision=1000 * honest.precision)
    (expected,) = numbers_to_forge(honest, CODE, [0])
    assert numbers_to_forge(inflated, CODE, [0]) == [pytest.approx(expected, rel=0.2)]


def test_a_code_of_fair_bits_has_a_figure_too():
    code = Code(linear_scheme(1024), shifted_key(bytes(32)))
    (figure,) = numbers_to_forge(read_as(2.0 * code.row(0) - 1), code, [0])
    assert figure == pytest.approx(WEIGHTS * 2 / 2**8, rel=0.2)


def test_a_readout_that_shows_no_weights_gives_zero():
    clean = read_as(SIGNS[0])
    erased = replace(clean, values=np.nan * clean.values, precision=0 * clean.precision)
    assert numbers_to_forge(replace(clean, precision=None), CODE, [0, 1]) == [0, 0]
    assert numbers_to_forge(erased, CODE, [0]) == [0]
    assert numbers_to_forge(clean, CODE, []) == []


def test_so_many_names_that_they_would_fit_anything_give_zero():
    code = Code(linear_scheme(32), shifted_key(bytes(32)))
    assert numbers_to_forge(read_as(2.0 * code.row(0) - 1), code, range(30)) == [0] * 30
