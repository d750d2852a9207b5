"""What real runs do: sums, differences, compression, stale replies, growing rosters, adapters."""

import numpy as np
import pytest

import tracing
from tests.registries import names, small_model
from tests.tracing.federation.clients import CLIENTS, accuracy, initial_model, train_round, trained
from tracing import Federation, attacks
from tracing.federation import CertifiedRounds, Median, Reply, update_of
from zkcred.errors import MalformedInput, UnsupportedModel

SIZES = {"alice": 1, "bob": 2, "carol": 5}


def summed(models, weights):
    names = next(iter(models.values()))
    return {name: sum(weights[c] * model[name] for c, model in models.items()) for name in names}


def updates_of(federation, clients, **options):
    sent = {client: federation.dispatch(client) for client in clients}
    returned = {c: trained(copy, [federation.round, *c.encode()]) for c, copy in sent.items()}
    return returned, {c: update_of(returned[c], sent[c], **options) for c in clients}


def test_a_secure_sum_with_a_drop_out_moves_the_base_as_single_replies_would(registry, federation):
    federation.dispatch("alice")  # who then drops out
    before, weights = federation.base, {"bob": 2, "carol": 5}
    returned, updates = updates_of(federation, weights)
    restored = {c: federation.relay(c, before)[1].restore(returned[c]) for c in weights}
    federation.fold_sum(summed(updates, weights), weights)
    for name, total in summed(restored, weights).items():
        np.testing.assert_allclose(federation.base[name], total / 7, atol=1e-6)
    assert names(registry.trace(returned["bob"]).leads) == ["bob"]


def test_a_sum_that_holds_whole_models_or_their_marks_is_refused(registry, federation):
    base, (returned, updates) = federation.base, updates_of(federation, CLIENTS)
    from_base = {c: update_of(model, base) for c, model in returned.items()}
    for parts, cause in [
        (returned, "holds whole models"),
        (updates | {"bob": returned["bob"]}, "holds whole models"),
        (from_base, "holds the marks of round 1"),
    ]:
        with pytest.raises(MalformedInput, match=cause):
            federation.fold_sum(summed(parts, SIZES), SIZES)
    with pytest.raises(MalformedInput, match="needs the weights"):
        federation.fold_sum(summed(updates, SIZES), {})
    registry.revoke("bob")
    with pytest.raises(MalformedInput, match="revoked"):
        federation.fold_sum(summed(updates, SIZES), SIZES)
    assert federation.round == 1


def test_a_sum_has_no_median(registry):
    federation = Federation.create(registry, initial_model(), name="run", aggregator=Median())
    with pytest.raises(MalformedInput, match="no median"):
        federation.fold_sum(updates_of(federation, ["bob"])[1]["bob"], {"bob": 1})


def test_certified_rounds_take_a_sum_only_of_updates_that_the_clients_clipped(registry):
    terms = CertifiedRounds(clip_norm=0.1)
    federation = Federation.create(registry, initial_model(), name="run", certify_rounds=terms)
    with pytest.raises(MalformedInput, match="longer than clipped updates"):
        federation.fold_sum(summed(updates_of(federation, CLIENTS)[1], SIZES), SIZES)
    before, (_, updates) = federation.base, updates_of(federation, CLIENTS, clip_norm=0.1)
    with pytest.raises(MalformedInput, match="whole numbers from 1 to 256"):
        federation.fold_sum(summed(updates, SIZES), SIZES | {"bob": 2.001})
    federation.fold_sum(summed(updates, SIZES), SIZES)
    noise = federation.base["2"] - before["2"] - summed(updates, SIZES)["2"] / 8
    assert noise.std() == pytest.approx(5 / 8 * 0.1 / (0.1 * 192), rel=0.03)
    [entry] = registry.trace(federation.dispatch("bob")).accused
    assert (entry.name, entry.round) == ("bob", 2)


@pytest.mark.parametrize("form", ["4-bit difference", "4-bit model"])
def test_compressed_replies_learn_and_leave_no_mark_in_the_base(registry, federation, form):
    def reply(copy, partition):
        model = trained(copy, partition, 120)
        if form == "4-bit model":
            return Reply(attacks.quantised(model, 4), quantised=True)
        return Reply(attacks.quantised(update_of(model, copy), 4), difference=True)

    for number in range(12):
        before, sent = federation.base, {c: federation.dispatch(c) for c in CLIENTS}
        assert federation.fold({c: reply(sent[c], [number, *c.encode()]) for c in sent}) == CLIENTS
        mark, step = (each["2"] - before["2"] for each in (sent["bob"], federation.base))
        assert abs(np.vdot(mark, step) / np.vdot(mark, mark)) < 0.15
    assert accuracy(federation.base) > 0.7
    assert names(registry.trace(sent["bob"]).leads) == ["bob"]


def test_a_reply_that_is_not_what_it_is_declared_is_refused(federation):
    copy = federation.dispatch("bob")
    for reply, cause in [
        (Reply(copy, difference=True), "is a whole model"),
        (Reply(update_of(copy, federation.base), difference=True), "still holds its mark"),
        (Reply(update_of(trained(copy, 0), copy), quantised=True), "does not derive"),
    ]:
        with pytest.raises(MalformedInput, match=cause):
            federation.fold({"bob": reply})


def test_a_stale_reply_adds_its_own_change_even_after_a_restart(registry):
    federation = Federation.create(registry, initial_model(), name="run", stale_rounds=2)
    sent = {}
    for number in range(1, 16):
        sent[number] = federation.dispatch("bob")
        federation.fold({"alice": {n: a + 0.001 for n, a in federation.dispatch("alice").items()}})
    federation = Federation.open(registry, "run")
    with pytest.raises(MalformedInput, match="round 13, and this is round 16"):
        federation.fold({"bob": Reply(sent[13], round=13)})
    with pytest.raises(MalformedInput, match="not trained from its copy of round 15"):
        federation.fold({"bob": Reply(sent[14], round=15)})
    before = federation.base
    federation.fold({"bob": Reply({n: a + 0.002 for n, a in sent[14].items()}, round=14)})
    np.testing.assert_allclose(federation.base["2"], before["2"] + 0.002, atol=1e-6)


@pytest.mark.parametrize("certify_rounds", [False, True])
def test_a_roster_may_outgrow_the_first_capacity(registry, certify_rounds, tmp_path):
    federation = Federation.create(
        registry, initial_model(), name="run", capacity=3, certify_rounds=certify_rounds
    )
    registry.enroll_many(["dave", "erin"])
    sent, _ = train_round(federation, [*CLIENTS, "dave", "erin"])
    registry.evidence(registry.trace(sent["erin"]).case, tmp_path / "evidence")
    ruling = tracing.judge(tmp_path / "evidence", sent["erin"], head=registry.head())
    assert names(ruling.accused if certify_rounds else ruling.leads) == ["erin"]
    federation.finish()
    registry.enroll("frank")
    assert names(registry.trace(federation.dispatch("frank")).accused) == ["frank"]


def test_a_washed_out_mark_can_be_refused_and_a_stronger_one_outlasts_the_same_drift(registry):
    def drifted(federation):
        return {"bob": dict(attacks.noisy(federation.dispatch("bob"), 1.8))}

    options = {"state": initial_model(), "refuse_washed_out": True}
    weak = Federation.create(registry, name="weak", strength=0.5, **options)
    with pytest.raises(MalformedInput, match="washed the mark of round 1 out"):
        weak.fold(drifted(weak))
    strong = Federation.create(registry, name="strong", strength=3, **options)
    returned = drifted(strong)
    assert strong.fold(returned) == ["bob"]
    assert names(registry.trace(returned["bob"]).leads) == ["bob"]


LAYERS, RANK = ["layers.1", "layers.2"], 16


def new_adapter(frozen):
    """As PEFT starts one: B is zero."""
    random, adapter = np.random.default_rng(0), {}
    for layer in LAYERS:
        outputs, inputs = frozen[f"{layer}.weight"].shape
        down = random.normal(0, inputs**-0.5, (RANK, inputs))
        adapter[f"base_model.model.{layer}.lora_A.weight"] = down.astype(np.float32)
        adapter[f"base_model.model.{layer}.lora_B.weight"] = np.zeros((outputs, RANK), np.float32)
    return adapter


def factors(adapter, layer):
    return (adapter[f"base_model.model.{layer}.lora_{part}.weight"] for part in "BA")


def merged(frozen, adapter, scaling=2):
    updates = {f"{layer}.weight": np.matmul(*factors(adapter, layer)) for layer in LAYERS}
    return {name: frozen[name] + scaling * updates.get(name, 0) for name in frozen}


def rebased(adapter):
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(RANK, RANK)))[0].astype(np.float32)
    return {name: turn @ a if "lora_A" in name else a @ turn.T for name, a in adapter.items()}


def test_a_federation_of_lora_adapters_is_traced_as_factors_and_merged(registry, tmp_path):
    frozen, sent = small_model(), {}
    options = {"name": "run", "colluders": 3, "certify_rounds": True}
    Federation.create(registry, new_adapter(frozen), parent=frozen, **options)
    random, federation = np.random.default_rng(2), Federation.open(registry, "run")
    for number in range(1, 5):
        sent[number] = {client: federation.dispatch(client) for client in CLIENTS}
        step = {n: random.normal(0, 0.005, a.shape) for n, a in federation.base.items()}
        federation.fold(
            {c: {n: a + step[n] for n, a in m.items()} for c, m in sent[number].items()}
        )
    assert federation.finish().terms.parent

    final, earlier = federation.dispatch("carol"), sent[3]["bob"]
    for suspect in (final, rebased(final), merged(frozen, final)):
        assert names(registry.trace(suspect).accused) == ["carol"]
    assert [(e.name, e.round) for e in registry.trace(earlier).accused] == [("bob", 3)]
    assert names(registry.trace(rebased(earlier)).named) == ["bob"]
    suspect = merged(frozen, earlier)
    finding = registry.trace(suspect)
    assert (names(finding.accused), names(finding.leads)) == ([], ["bob"])
    registry.evidence(finding.case, tmp_path / "evidence")
    ruling = tracing.judge(tmp_path / "evidence", suspect, head=registry.head())
    assert names(ruling.leads) == ["bob"]


def test_a_parent_that_does_not_fit_is_refused_before_the_training(registry):
    with pytest.raises(UnsupportedModel, match="the parent has no tensor"):
        Federation.create(
            registry, new_adapter(small_model()), name="run", colluders=3, parent=initial_model()
        )
    with pytest.raises(UnsupportedModel, match="no tensor of the parent resembles"):
        Federation.create(registry, small_model(), name="run", parent=small_model(1))
