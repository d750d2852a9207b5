"""Certified rounds: what is certified, what a judge makes of it, and each premise's guard."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

import tracing
import zkcred
from tests.registries import names, retrained, seeded_registry, small_model, snapshot
from tests.tracing.federation.clients import CLIENTS, accuracy, initial_model, train_round, trained
from tracing import Federation, attacks
from tracing.federation import CertifiedRounds, FedAdam, Median, Reply
from tracing.formats import DEFAULT_LIMITS
from tracing.records.certified_rounds import PatternTerms
from tracing.records.evidence import open_evidence, write_evidence
from tracing.registry import backups
from zkcred.errors import InvalidEvidence, MalformedInput, UnsupportedModel

EVERYONE = [*CLIENTS, "dave", "erin", "frank"]
ROUNDS = 14


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    registry = seeded_registry(tmp_path_factory.mktemp("run") / "registry")
    registry.enroll_many(EVERYONE)
    Federation.create(registry, initial_model(), name="run", certify_rounds=True)
    bases, sent, returned = {}, {}, {}
    for number in range(1, ROUNDS + 1):
        federation = Federation.open(registry, "run")
        bases[number] = federation.base
        sent[number], returned[number] = train_round(federation, EVERYONE)
    federation.finish()
    return SimpleNamespace(
        registry=registry, federation=federation, bases=bases, sent=sent, returned=returned
    )


@pytest.fixture
def certified(registry):
    return Federation.create(registry, initial_model(), name="run", certify_rounds=True)


def certificates(registry, suspect):
    return sorted((entry.name, entry.round) for entry in registry.trace(suspect).accused)


def test_it_learns_and_its_final_copy_is_certified_as_ever(run):
    assert accuracy(run.federation.base) > 0.85
    assert certificates(run.registry, run.federation.dispatch("bob")) == [("bob", None)]
    assert [each.leads_only_because for each in run.registry.status().releases] == [None, None]
    run.registry.verify()


@pytest.mark.parametrize("number", [1, 2, 8, 11, ROUNDS])
def test_a_rounds_copy_is_certified_as_sent_trained_rounded_or_disguised(run, number):
    copy = run.sent[number]["bob"]
    rounded = [attacks.quantised(copy, bits) for bits in (8, 4)]
    for suspect in (copy, run.returned[number]["bob"], *rounded, attacks.shuffled(copy)):
        assert certificates(run.registry, suspect) == [("bob", number)]


def test_an_average_of_three_names_all_and_the_finding_states_the_premises(run):
    finding = run.registry.trace(attacks.average([run.sent[9][client] for client in CLIENTS]))
    assert (finding.verdict, names(finding.accused)) == ("certified-attribute", CLIENTS)
    assert all(entry.score > entry.threshold for entry in finding.accused)
    assert "carried nothing of it, such as momentum" in run.registry.report(finding)


def test_a_mark_that_is_too_faint_for_a_certificate_is_a_lead(registry):
    terms = CertifiedRounds(correlation=0.5)
    federation = Federation.create(registry, initial_model(), name="run", certify_rounds=terms)
    [lead] = registry.trace(attacks.noisy(federation.dispatch("bob"), 0.3)).leads
    assert lead.name == "bob"
    assert "strong enough for a certificate" in lead.reason


def test_the_bases_and_their_amplified_steps_name_nobody(run):
    for number in (1, 7):
        old, new = run.bases[number], run.bases[number + 1]
        for suspect in (new, {name: old[name] + 5 * (new[name] - old[name]) for name in old}):
            assert run.registry.trace(suspect).verdict == "no-certified-evidence"


def rewritten(path, change):
    """The evidence at `path`, with a dossier that `change` has altered."""
    with open_evidence(path, DEFAULT_LIMITS) as evidence:
        held = {name.partition("/")[0] for name in evidence._tensors if "/" in name}
        models = {name: dict(evidence.model(name)) for name in held}
        write_evidence(change(evidence.dossier), models, path.with_name("forged"))
    return path.with_name("forged")


def test_the_judge_confirms_a_round_and_evidence_opens_that_one_pattern(
    registry, certified, tmp_path
):
    history = [train_round(certified, CLIENTS) for _ in range(3)]
    leak, head = history[1][1]["bob"], registry.head()
    finding = registry.trace(leak)
    registry.evidence(finding.case, tmp_path / "evidence")
    ruling = tracing.judge(tmp_path / "evidence", leak, head=head)
    assert (ruling.verdict, names(ruling.accused)) == ("certified-attribute", ["bob"])
    assert ruling.accused[0].bound[-4:] == finding.accused[0].bound[-4:]
    assert any("clipped each reply" in gap for gap in ruling.not_checked)
    assert any("round 2" in caution for caution in ruling.cautions)
    assert b"alice" not in (tmp_path / "evidence").read_bytes()

    def with_another_pattern(dossier):
        run = msgspec.structs.replace(dossier.runs["run-rounds"], patterns={"bob": bytes(32)})
        return msgspec.structs.replace(dossier, runs={"run-rounds": run})

    with pytest.raises(InvalidEvidence, match="not one that the log committed to"):
        tracing.judge(rewritten(tmp_path / "evidence", with_another_pattern), leak, head=head)

    assert certificates(registry, history[1][0]["alice"]) == [("alice", 2)]
    [lead] = registry.trace(history[1][0]["bob"]).leads
    assert "evidence of case" in lead.reason


def test_a_round_that_a_restore_could_fold_twice_gives_leads_only(registry, certified, tmp_path):
    first, _ = train_round(certified, CLIENTS)
    registry.backup(tmp_path / "backup")
    train_round(certified, CLIENTS)
    restored = tracing.Registry.restore(tmp_path / "backup", tmp_path / "new", head=registry.head())
    assert restored.reconcile(keep="run-rounds") == []
    again = Federation.open(restored, "run")
    second, _, fourth = (train_round(again, CLIENTS)[0] for _ in range(3))
    [lead] = restored.trace(second["bob"]).leads
    assert "may have been folded twice" in lead.reason
    assert certificates(restored, first["bob"]) == [("bob", 1)]
    assert certificates(restored, fourth["bob"]) == [("bob", 4)]
    later = Federation.create(restored, small_model(), name="later", certify_rounds=True)
    assert certificates(restored, later.dispatch("bob")) == [("bob", 1)]


def test_so_does_a_round_that_began_while_the_backup_was_written(
    registry, certified, tmp_path, monkeypatch
):
    def after_a_fold(*arguments):
        train_round(certified, CLIENTS)
        return open_run(*arguments)

    open_run = backups._open_run
    train_round(certified, CLIENTS)
    monkeypatch.setattr(backups, "_open_run", after_a_fold)
    registry.backup(tmp_path / "backup")
    lost, _ = train_round(certified, CLIENTS)
    restored = tracing.Registry.restore(tmp_path / "backup", tmp_path / "new", head=registry.head())
    restored.reconcile(keep="run-rounds")
    again, _ = train_round(Federation.open(restored, "run"), CLIENTS)
    assert zkcred.digest(again["bob"]) == zkcred.digest(lost["bob"])
    [lead] = restored.trace(again["bob"]).leads
    assert "may have been folded twice" in lead.reason


@pytest.mark.parametrize("terms", [{"leakage": -50.0}, {"free_bits": -1}, {"leakage": None}])
def test_terms_that_would_shrink_the_bound_are_refused(terms):
    settings = {"patterns": {"leakage": 20.0, "free_bits": 100} | terms}
    release = SimpleNamespace(name="run-rounds", carriers=[SimpleNamespace(settings=settings)])
    with pytest.raises(MalformedInput, match="no valid terms"):
        PatternTerms.of(release)


def test_a_run_whose_lost_history_is_not_vouched_for_gives_leads_only(
    registry, certified, tmp_path
):
    first, _ = train_round(certified, CLIENTS)
    registry.backup(tmp_path / "backup")
    registry.evidence(registry.trace(first["bob"]).case, tmp_path / "evidence")
    restored = tracing.Registry.restore(tmp_path / "backup", tmp_path / "new", head=registry.head())
    assert restored.reconcile() == ["run-rounds"]
    assert names(restored.trace(first["alice"]).leads) == ["alice"]


def test_a_run_folder_that_lost_its_newest_base_cannot_fold_that_round_again(registry, certified):
    train_round(certified, CLIENTS)
    next(registry.path.glob("runs/*/base-2.safetensors")).unlink()
    with pytest.raises(MalformedInput, match="that round's base is missing"):
        Federation.open(registry, "run")


def test_a_model_trained_from_a_rounds_copy_is_not_released(registry, certified):
    sent, _ = train_round(certified, CLIENTS)
    with pytest.raises(UnsupportedModel, match="carries the marks of run-rounds"):
        registry.release(retrained(sent["alice"]), name="v2")
    assert names(registry.trace(sent["alice"]).leads) == ["alice"]
    assert certificates(registry, sent["bob"]) == [("bob", 1)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"aggregator": Median()}, "one reply can decide a median"),
        ({"stale_rounds": 1}, "one pattern into two rounds"),
        ({"certify_rounds": 0.1}, "True, False or a CertifiedRounds"),
    ],
)
def test_settings_that_would_break_the_bound_are_refused(registry, options, cause):
    with pytest.raises(MalformedInput, match=cause):
        Federation.create(registry, initial_model(), name="x", **{"certify_rounds": True} | options)


def test_a_fold_that_another_process_overtakes_leaves_that_ones_moments(registry):
    class Overtaken(dict):
        def __getitem__(self, client):
            train_round(Federation.open(registry, "run"), CLIENTS)
            stored.append(snapshot(registry.path / "runs"))
            return super().__getitem__(client)

    options, stored = {"certify_rounds": True, "aggregator": FedAdam()}, []
    slow = Federation.create(registry, initial_model(), name="run", **options)
    with pytest.raises(MalformedInput, match="another process"):
        slow.fold(Overtaken(bob=trained(slow.dispatch("bob"), 0)))
    assert stored == [snapshot(registry.path / "runs")]


def test_no_way_around_the_noise_is_open(registry, certified):
    sent, returned = train_round(certified, CLIENTS)
    for attempt in (
        lambda: certified.advance(retrained(certified.base)),
        lambda: certified.relay("bob", certified.base),
        lambda: certified.fold({"bob": Reply(returned["bob"], round=1)}),
        lambda: certified.fold({"bob": sent["bob"]}),
        lambda: certified.fold_sum(sent["bob"], {"bob": 1}),
        lambda: registry.get_release("run-rounds").issue("bob"),
    ):
        with pytest.raises(MalformedInput):
            attempt()
    assert certified.round == 2


def test_resuming_cannot_promise_certificates_that_the_run_lacks(registry, federation):
    with pytest.raises(MalformedInput, match="begun without certify_rounds"):
        Federation.resume(registry, initial_model(), name="run", certify_rounds=True)


def test_the_noise_is_the_largest_share_of_the_clipping_norm_over_the_leakage(registry):
    model, name, other = small_model(), "layers.1.weight", "layers.2.weight"
    terms = CertifiedRounds(correlation=0.2, clip_norm=0.5)
    federation = Federation.create(registry, model, name="run", certify_rounds=terms)
    replies = {client: federation.dispatch(client) for client in CLIENTS}
    for reply in replies.values():
        reply[name][0, 0] += 100
        reply[other][0, 0] += 0.01
    del replies["carol"][other]
    federation.fold(replies, {"alice": 1, "bob": 1, "carol": 6})
    unit = 0.5 / (0.2 * np.sqrt(model[name].size + model[other].size))
    steps = {key: federation.base[key] - model[key] for key in model}
    assert steps[name][0, 0] == pytest.approx(0.5, abs=5 * unit)
    assert steps[name][1:].std() == pytest.approx(unit * 6 / 8, rel=0.02)
    assert steps[other].std() == pytest.approx(unit / 2, rel=0.02)
    assert not steps["layers.0.weight"].any()  # frozen


@pytest.mark.parametrize("aggregator", [None, FedAdam()])
def test_ties_masks_counters_and_variances_survive_the_noise(registry, aggregator):
    model = small_model() | {
        "tied.weight": small_model()["layers.1.weight"],
        "norm.running_mean": np.zeros(64, np.float32),
        "norm.running_var": np.geomspace(1e-4, 100, 64, dtype=np.float32),
        "norm.num_batches_tracked": np.array(7),
        "causal": np.triu(np.full((3, 3), -np.inf, np.float32), 1),
    }
    federation = Federation.create(
        registry, model, name="run", certify_rounds=True, aggregator=aggregator
    )
    replies = {client: federation.dispatch(client) for client in CLIENTS}
    for reply in replies.values():
        for name in ("layers.1.weight", "tied.weight"):
            reply[name] += 0.001
        reply["norm.running_var"] *= 0.9
        reply["norm.num_batches_tracked"] += 500
    federation.fold(replies)
    base = federation.base
    assert zkcred.digest({"w": base["tied.weight"]}) == zkcred.digest(
        {"w": base["layers.1.weight"]}
    )
    assert all(np.array_equal(base[n], model[n]) for n in ("causal", "norm.num_batches_tracked"))
    np.testing.assert_allclose(base["norm.running_var"], 0.9 * model["norm.running_var"], rtol=0.15)


def test_the_judge_replays_a_lead_as_a_lead(registry, federation, tmp_path):
    history = [train_round(federation, CLIENTS) for _ in range(3)]
    leak = dict(attacks.average([history[1][0]["bob"], history[1][0]["carol"]]))
    finding, head = registry.trace(leak), registry.head()
    registry.evidence(finding.case, tmp_path / "evidence")
    ruling = tracing.judge(tmp_path / "evidence", leak, head=head)
    assert (ruling.verdict, ruling.accused) == ("uncertified-lead", ())
    assert [(e.name, e.score) for e in ruling.leads] == [(e.name, e.score) for e in finding.leads]
    assert "a lead, not certified" in ruling.summary

    def without_the_notes(dossier):
        log = [
            tracing.records.public_form(tracing.records.decode_record(text), text.encode()).decode()
            if '"annotated"' in text
            else text
            for text in dossier.log
        ]
        return msgspec.structs.replace(dossier, log=log)

    with pytest.raises(InvalidEvidence, match="no lead that can be replayed"):
        tracing.judge(rewritten(tmp_path / "evidence", without_the_notes), leak, head=head)
