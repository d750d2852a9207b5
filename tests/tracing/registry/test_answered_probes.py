"""Answers to probes, on a feature carrier whose "features" the tests make up."""

import numpy as np
import pytest

import tracing
import zkcred
from tests.registries import names, small_model
from tracing.carriers import feature
from tracing.carriers.interface import Embedding, Observed, Plan
from tracing.codes import default_scheme

PROBES = np.arange(256, dtype=np.float32)[:, None]


def probed_release(registry, name, seed, width=24):
    features = np.random.default_rng(seed).normal(size=(len(PROBES), width))
    plan = Plan(
        "feature",
        default_scheme(len(PROBES), 3),
        lambda base, key, length: feature.fit(key, PROBES, features, None),
    )
    return registry.release(small_model(seed), name=name, plans=[plan])


def answers_of_copy(registry, release, name):
    carrier, marked = release.carrier("feature"), []

    def embed(model, row):
        moves = (2.0 * row - 1)[:, None] * carrier.arrays["directions"] * carrier.settings.margin
        marked.append(carrier.arrays["features"] + moves)
        return Embedding(model, lambda _: carrier.read_answers(marked[0], Observed.FEATURES).values)

    release.issue(name, embedders={"feature": embed})
    return tracing.Answers(registry.probes(release.name, count=len(PROBES)), marked[0])


@pytest.mark.parametrize(("width", "shares"), [(24, ["1/2", "1/2"]), (32, ["1"])])
def test_a_release_with_an_older_ones_probes_is_traced(registry, tmp_path, width, shares):
    answers_of_copy(registry, probed_release(registry, "v1", 1), "alice")
    answers = answers_of_copy(registry, probed_release(registry, "v2", 2, width), "bob")
    finding = registry.trace(answers=answers)
    assert (finding.release, names(finding.accused)) == ("v2", ["bob"])
    assert [reading.share for reading in finding.readings] == shares
    assert registry.trace(answers=[answers, answers]) == finding
    registry.evidence(finding.case, tmp_path / "evidence")
    assert names(tracing.judge(tmp_path / "evidence", head=registry.head()).accused) == ["bob"]


def test_answers_that_disagree_or_fit_no_release_are_refused(registry):
    answers = answers_of_copy(registry, probed_release(registry, "v1", 1), "alice")
    with pytest.raises(zkcred.MalformedInput, match="answered twice"):
        registry.trace(answers=[answers, tracing.Answers(PROBES, -answers.answers)])
    with pytest.raises(zkcred.MalformedInput, match="should hold 24 features"):
        registry.trace(answers=tracing.Answers(PROBES, answers.answers[:, :5]))


def test_a_base_whose_answers_carry_marks_is_refused_unless_declared(registry):
    answers = [answers_of_copy(registry, probed_release(registry, "v1", 1), "alice")]
    with pytest.raises(zkcred.UnsupportedModel, match="--trained-on v1"):
        registry.release(small_model(2), name="v2", answers=answers)
    registry.release(small_model(2), name="v2", answers=answers, trained_on="v1")
    assert registry.trace(answers=answers).verdict == "uncertified-lead"
