"""One run of thirty rounds, and everything that can leak from it."""

from types import SimpleNamespace

import numpy as np
import pytest

import tracing
from tests.registries import names, seeded_registry, small_model
from tests.tracing.federation.clients import accuracy, initial_model, train_round
from tracing import attacks
from zkcred.errors import UnsupportedModel

CLIENTS = ["alice", "bob", "carol", "dave", "erin"]
ROUNDS = 30


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    registry = seeded_registry(tmp_path_factory.mktemp("run") / "registry")
    registry.enroll_many(CLIENTS)
    federation = tracing.Federation.create(registry, initial_model(), name="run")
    bases, sent, returned = {}, {}, {}
    for number in range(1, ROUNDS + 1):
        bases[number] = federation.base
        present = [client for client in CLIENTS if client != "erin" or number % 3 == 0]
        sent[number], returned[number] = train_round(federation, present)
    federation.finish()
    return SimpleNamespace(
        registry=registry, federation=federation, bases=bases, sent=sent, returned=returned
    )


def leads(run, suspect):
    finding = run.registry.trace(suspect)
    assert not finding.accused
    assert all(lead.tail == "positive" for lead in finding.leads)
    return names(finding.leads)


def mixed(*terms):
    return {name: sum(share * model[name] for share, model in terms) for name in terms[0][1]}


def test_the_federation_learns(run):
    assert accuracy(run.bases[1]) < 0.6
    assert accuracy(run.federation.dispatch("alice")) > 0.95


def test_the_final_copy_is_certified_and_the_rounds_add_no_lead(run):
    copy = run.federation.dispatch("dave")
    for suspect in (copy, attacks.pruned(copy, 0.6), attacks.noisy(copy, 0.3)):
        finding = run.registry.trace(suspect)
        assert (finding.verdict, finding.release) == ("certified-attribute", "run")
        assert (names(finding.accused), finding.leads) == (["dave"], ())


def test_the_judge_confirms_a_final_copy(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(CLIENTS)
    federation = tracing.Federation.create(registry, initial_model(), name="run")
    train_round(federation, CLIENTS)
    federation.finish()
    copy, head = federation.dispatch("bob"), registry.head()
    registry.evidence(registry.trace(copy).case, tmp_path / "evidence")
    assert names(tracing.judge(tmp_path / "evidence", copy, head=head).accused) == ["bob"]


def test_a_copy_from_any_round_is_a_lead_to_its_client_and_names_the_round(run):
    for number, copies in run.sent.items():
        client = CLIENTS[number % 4]
        finding = run.registry.trace(copies[client])
        assert (finding.verdict, names(finding.leads)) == ("uncertified-lead", [client])
        [reading] = (each for each in finding.readings if each.carrier == "rounds")
        assert reading.coverage.notes == (f"mark of round {number}",)


@pytest.mark.parametrize("number", [1, 2, 11, 20, ROUNDS])
def test_a_locally_trained_model_is_a_lead_to_its_client(run, number):
    assert leads(run, run.returned[number]["bob"]) == ["bob"]


@pytest.mark.parametrize("client", ["carol", "erin"])
def test_the_mean_of_all_its_copies_is_a_lead_to_a_client(run, client):
    copies = [copies[client] for copies in run.sent.values() if client in copies]
    assert leads(run, attacks.average(copies)) == [client]


@pytest.mark.parametrize("times", [1, 5])
def test_knowing_the_initial_model_does_not_help(run, times):
    first, later = run.sent[1]["alice"], run.sent[19]["alice"]
    assert leads(run, mixed((1, later), (-times, first), (times, run.bases[1]))) == ["alice"]


@pytest.mark.parametrize("number", [1, 11])
@pytest.mark.parametrize("times", [10, -10])
def test_amplifying_the_others_updates_frames_nobody(run, number, times):
    before, after = run.sent[number]["alice"], run.sent[number + 1]["alice"]
    assert leads(run, mixed((1, before), (times, after), (-times, before))) == ["alice"]


@pytest.mark.parametrize("rounds", [(19, 19, 19), (18, 19, 23)])
@pytest.mark.parametrize("merge", [attacks.average, attacks.mid_range])
def test_a_merge_of_three_gives_its_members(run, merge, rounds):
    copies = [run.sent[number][client] for number, client in zip(rounds, CLIENTS, strict=False)]
    assert leads(run, merge(copies)) == CLIENTS[:3]


def test_a_round_copy_cannot_hide_behind_anothers_final_copy(run):
    suspect = attacks.average([run.federation.dispatch("dave"), run.sent[ROUNDS]["bob"]])
    finding = run.registry.trace(suspect)
    assert (names(finding.accused), names(finding.leads)) == (["dave"], ["bob"])


@pytest.mark.parametrize(
    "disguise",
    [
        attacks.rescaled,
        attacks.shuffled,
        lambda copy: attacks.pruned(copy, 0.7),
        lambda copy: attacks.quantised(copy, 4),
        lambda copy: {f"module.{name}": array.T for name, array in copy.items()},
        lambda copy: copy | {"2": np.where(np.arange(192) % 2, copy["2"], np.nan)},
    ],
)
def test_a_disguised_copy_of_a_base_that_was_not_kept_is_still_a_lead(run, disguise):
    assert 19 not in run.registry.get_release("run-rounds").carrier("rounds").folder.rounds()
    assert leads(run, disguise(run.sent[19]["carol"])) == ["carol"]


def test_a_base_that_leaks_from_the_server_points_to_nobody(run):
    for suspect in (*run.bases.values(), attacks.average(list(run.bases.values()))):
        assert run.registry.trace(suspect).verdict == "no-certified-evidence"


def test_another_architecture_is_an_error_and_not_a_verdict(run):
    with pytest.raises(UnsupportedModel, match="no carrier"):
        run.registry.trace(small_model())
