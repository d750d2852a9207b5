from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.registries import seeded_registry, small_model, snapshot
from tests.seeds import shifted_key
from tests.tracing import fine_tunes
from tracing import attacks
from tracing.audit import audit_model, audit_release, plot
from tracing.carriers import trigger
from tracing.carriers.catalogue import spread_plan
from tracing.carriers.interface import Embedding, Observed, Plan
from tracing.codes import linear_scheme
from tracing.planner import plan_scheme
from tracing.records.keyed_release import KeyedRelease
from zkcred.errors import MalformedInput, UnsupportedModel

COPY = attacks.alone("as it is", dict)
SWAP = attacks.alone("<b>another</b> & better model", lambda copy: small_model(seed=1))


@pytest.fixture(autouse=True)
def seeded_throwaway_key():
    with mock.patch("secrets.token_bytes", return_value=shifted_key(bytes(range(32)))):
        yield


@pytest.fixture
def registry(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll("alice")
    return registry


def test_an_audit_tells_traced_leaks_from_lost_ones():
    pair = attacks.Attack("pair", 2, attacks.average)
    result = audit_model(small_model(), attacks=[COPY, pair, SWAP])
    single, both, lost = result.outcomes
    assert [each.named for each in result.outcomes] == [1, 2, 0]
    assert not any(each.innocents_named for each in result.outcomes)
    assert single.weakest > both.strongest >= both.weakest > both.threshold > lost.strongest
    assert single.fit > 0.98 > 0.1 > lost.fit
    assert "2 of 3 leaks were traced. Not traced: <b>another" in result.summary()


def test_the_change_is_that_of_a_real_copy(registry):
    base = small_model()
    release = registry.release(base, name="v1")
    copy, inner = release.issue("alice"), ("layers.1.weight", "layers.2.weight")
    moves, sizes = (
        np.linalg.norm([np.linalg.norm(f(name)) for name in inner])
        for f in (lambda name: copy[name] - base[name], base.get)
    )
    assert audit_release(release, attacks=[]).change == pytest.approx(moves / sizes, 0.02)


def test_a_release_is_audited_without_its_key_and_without_a_trace_in_the_registry(registry):
    release = registry.release(small_model(), name="v1")
    real, before, seen = release.issue("alice"), snapshot(registry.path), []
    spy = attacks.alone("spy", lambda copy: seen.append(dict(copy)) or real)
    assert [each.named for each in audit_release(release, attacks=[COPY, spy]).outcomes] == [1, 0]
    assert snapshot(registry.path) == before
    assert np.nanmean(np.abs(release.carrier("spread").read(seen[0]).values)) < 0.3


def test_no_more_colluders_than_the_capacity_are_tried():
    crowd = attacks.Attack("crowd", 11, attacks.average)
    result = audit_model(small_model(), capacity=10, attacks=[COPY, crowd])
    assert ([each.attack for each in result.outcomes], result.rows_scored) == (["as it is"], 10)


def triggers():
    inputs = np.random.default_rng(0).standard_normal((8, 20), np.float32)
    return Plan(
        "trigger",
        linear_scheme(256),
        lambda base, key, length: trigger.fit(
            key, length, inputs=inputs, logits_of=lambda x: x[:, :10], candidates=1
        ),
    )


def test_carriers_that_need_the_model_run_are_listed_or_else_given_hooks(registry):
    plans = [spread_plan(plan_scheme(1000)), triggers()]
    release = registry.release(small_model(), name="v1", plans=plans)
    assert audit_release(release, attacks=[COPY]).not_audited == ("trigger",)

    def memorise(throwaway):
        targets = throwaway.carrier("trigger").targets
        return {"trigger": lambda model, row: Embedding({**model, "answers": targets(row)}, None)}

    def read(carrier, leak):
        if isinstance(carrier, trigger.TriggerCarrier):
            return carrier.read_answers(leak["answers"].astype(float), Observed.LABELS)
        return carrier.read(leak)

    distil = attacks.alone("student", lambda copy: {"answers": copy["answers"]})
    result = audit_release(release, attacks=[distil], embedders=memorise, read=read)
    assert (result.not_audited, result.outcomes[0].named) == ((), 1)


def test_a_release_with_nothing_to_audit_is_refused(registry):
    probed = registry.release(small_model(), name="probed", plans=[triggers()])
    with pytest.raises(UnsupportedModel, match="need the model to run"):
        audit_release(probed)
    run = registry.release(small_model(seed=1), name="run", leads_only=True)
    with pytest.raises(MalformedInput, match="training run"):
        audit_release(run)


def test_the_plot_draws_bars_against_the_threshold_and_keeps_names_as_text():
    svg = ElementTree.fromstring(plot(audit_model(small_model(), attacks=[COPY, SWAP])))
    assert {COPY.name, SWAP.name} <= {text.text for text in svg.findall("{*}text")}
    bars = svg.findall("{*}rect[@opacity='1']")
    marks = svg.findall("{*}line[@stroke-width]")
    ends = [float(bar.get("x")) + float(bar.get("width")) for bar in bars]
    assert [end > float(mark.get("x1")) for end, mark in zip(ends, marks, strict=True)] == [
        True,
        False,
    ]


def test_an_audit_with_a_parent_adds_its_attacks():
    public = fine_tunes.parent()
    base = fine_tunes.fine_tune(public)
    out = KeyedRelease.in_memory(base, [spread_plan(plan_scheme(4, 2))], bytes(32), 4)
    named = {each.attack: each.named for each in audit_release(out, parent=public).outcomes}
    assert (named["rank 8 extracted, int4"], named["rank 8 as an adapter"]) == (1, 1)
    assert named["frozen matrices inverted"] == 1
