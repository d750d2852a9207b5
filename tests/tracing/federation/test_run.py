from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tracing
import zkcred
from tests.registries import names, seeded_registry, small_model
from tests.tracing.federation.clients import CLIENTS, accuracy, initial_model, train_round, trained
from tracing import attacks
from tracing.federation import FedAdam, FedAvg, Federation, Median
from zkcred.errors import MalformedInput, UnsupportedModel

SIZES = {"alice": 1, "bob": 2, "carol": 5}


def steps(model, seed):
    random = np.random.default_rng(seed)
    return {
        client: {name: random.normal(0, 0.003, array.shape) for name, array in model.items()}
        for client in CLIENTS
    }


def stepped(federation, moves):
    return {
        client: {name: array + move[name] for name, array in federation.dispatch(client).items()}
        for client, move in moves.items()
    }


def assert_close(model, expected):
    assert list(model) == list(expected)
    for name, array in model.items():
        np.testing.assert_allclose(array, expected[name], atol=5e-6)


@pytest.mark.parametrize("aggregator", [FedAvg(), Median(), FedAdam(rate=0.02, tau=0.01)])
def test_the_base_moves_as_in_an_unmarked_run_across_restarts(registry, aggregator):
    expected = {name: array.astype(float) for name, array in initial_model().items()}
    first, second = dict.fromkeys(expected, 0), dict.fromkeys(expected, 0)
    Federation.create(registry, initial_model(), name="run", aggregator=aggregator)
    for seed in range(3):
        moves = steps(expected, seed)
        returned = stepped(Federation.open(registry, "run"), moves)
        restarted = Federation.open(tracing.Registry.open(registry.path), "run")
        assert restarted.fold(returned, SIZES) == CLIENTS
        for name in expected:
            stack = [moves[client][name] for client in CLIENTS]
            mean = np.average(stack, axis=0, weights=list(SIZES.values()))
            first[name] = 0.9 * first[name] + 0.1 * mean
            second[name] = 0.99 * second[name] + 0.01 * mean**2
            expected[name] += {
                FedAvg: mean,
                Median: np.sort(stack, axis=0)[1],
                FedAdam: 0.02 * first[name] / (np.sqrt(second[name]) + 0.01),
            }[type(aggregator)]
        assert restarted.round == seed + 2
        assert_close(restarted.base, expected)


@pytest.mark.parametrize("aggregator", [Median(), FedAdam()])
def test_other_aggregators_learn_and_stay_traceable(registry, aggregator):
    federation = Federation.create(registry, initial_model(), name="run", aggregator=aggregator)
    history = [train_round(federation, CLIENTS) for _ in range(16)]
    assert accuracy(federation.base) > 0.9
    for _, returned in history[::3]:
        assert names(registry.trace(returned["bob"]).leads) == ["bob"]


@pytest.mark.parametrize("decay", [0.001, 0.03])
def test_weight_decay_with_nothing_left_to_learn_frames_nobody(registry, federation, decay):
    """Each update is then nothing but an echo of the marks."""
    history = []
    for _ in range(14):
        sent = {client: federation.dispatch(client) for client in CLIENTS}
        federation.fold({c: {n: (1 - decay) * a for n, a in sent[c].items()} for c in CLIENTS})
        history.append(sent["bob"])
    for suspect in (*history, attacks.average(history)):
        assert names(registry.trace(suspect).leads) == ["bob"]


def test_the_median_survives_a_client_whose_update_is_nonsense(registry):
    federation = Federation.create(registry, initial_model(), name="run", aggregator=Median())
    noise = steps(initial_model(), 0)["bob"]
    for scale in (10, 100):
        returned = {client: federation.dispatch(client) for client in CLIENTS}
        wild = {name: scale * (copy + noise[name]) for name, copy in returned["bob"].items()}
        federation.fold(returned | {"bob": wild})
        assert_close(federation.base, initial_model())


def test_each_round_has_fresh_coefficients_and_a_copy_is_repeatable_within_it(federation):
    base, first = federation.base, federation.dispatch("alice")
    assert zkcred.digest(first) == zkcred.digest(federation.dispatch("alice"))
    federation.fold({"alice": first})
    assert zkcred.digest(federation.base) == zkcred.digest(base)
    marks = [(copy["2"] - base["2"]).ravel() for copy in (first, federation.dispatch("alice"))]
    assert abs(np.corrcoef(marks)[0, 1]) < 0.03


def test_training_a_copy_in_place_touches_nothing_else(federation):
    copy, base = federation.dispatch("alice"), federation.base
    for array in (*copy.values(), *federation.base.values()):
        array += np.float32(0.01)
    federation.fold({"alice": copy})
    assert_close(federation.base, {name: array + 0.01 for name, array in base.items()})


def test_a_late_joiner_is_traced_and_a_revoked_client_is_shut_out_but_traceable(
    registry, federation
):
    train_round(federation, CLIENTS[:2])
    registry.enroll("dave")
    sent = {client: federation.dispatch(client) for client in ("bob", "dave")}
    registry.revoke("bob")
    before = federation.base
    assert federation.fold(sent | {"bob": trained(sent["bob"], 0)}) == ["dave"]
    assert_close(federation.base, before)
    for client, copy in sent.items():
        assert names(registry.trace(copy).leads) == [client]
    for _ in range(2):
        with pytest.raises(MalformedInput, match="revoked"):
            federation.dispatch("bob")
        federation.finish()
    assert names(registry.trace(federation.dispatch("dave")).accused) == ["dave"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda copy, old: old, "not trained from its copy of round 2"),
        (lambda copy, old: {n: copy[n] - old[n] for n in copy}, "not their differences"),
        (
            lambda copy, old: copy | {"1": copy["1"] * np.nan},
            "NaN or infinite values in the model of 'bob'",
        ),
        (lambda copy, old: copy | {"1": copy["1"][:1]}, "shape"),
        (lambda copy, old: {f"module.{n}": copy[n] for n in copy}, "keep its names"),
        (lambda copy, old: {}, "no tensors"),
    ],
)
def test_a_bad_reply_is_refused_and_the_round_can_go_on(federation, spoil, message):
    _, returned = train_round(federation, CLIENTS)
    copy, base = federation.dispatch("bob"), zkcred.digest(federation.base)
    with pytest.raises(MalformedInput, match=message):
        federation.fold({"bob": spoil(copy, returned["bob"])})
    assert (federation.round, zkcred.digest(federation.base)) == (2, base)
    assert federation.fold({"bob": copy}) == ["bob"]


def test_one_clients_model_under_every_name_is_refused(federation):
    """That is what `state_dict()` gives a loop that trains all clients in one module."""
    sent = {client: federation.dispatch(client) for client in CLIENTS}
    with pytest.raises(MalformedInput, match="of 'alice' was not trained from its copy"):
        federation.fold(dict.fromkeys(CLIENTS, trained(sent["carol"], 0)))


@pytest.mark.parametrize("weights", [{}, {"bob": -1}, {"bob": np.nan}])
def test_a_missing_or_senseless_weight_is_refused(federation, weights):
    with pytest.raises(MalformedInput, match="'bob' needs a weight"):
        federation.fold({"bob": federation.dispatch("bob")}, weights)


def test_a_round_without_replies_stays_open(federation):
    assert (federation.fold({}), federation.round) == ([], 1)


def test_a_tensor_that_clients_keep_to_themselves_is_averaged_over_the_rest(federation):
    moves = steps(federation.base, 0)
    returned = stepped(federation, {client: moves[client] for client in CLIENTS[:2]})
    del returned["bob"]["5"]
    federation.fold(returned)
    np.testing.assert_allclose(
        federation.base["5"], initial_model()["5"] + moves["alice"]["5"], atol=1e-6
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_dtypes_counters_and_statistics_survive_fedadam(registry, dtype):
    model = {name: array.astype(dtype) for name, array in small_model().items()}
    model |= {
        "norm.running_var": np.full(4, 0.004, np.float32),
        "norm.num_batches_tracked": np.array(7),
        "mask": np.array([True, False]),
        "causal": np.triu(np.full((3, 3), -np.inf, np.float32), 1),
        "seed": np.array(2**62 + 1),
    }
    federation = Federation.create(registry, model, name="run", aggregator=FedAdam())
    returned = {client: federation.dispatch(client) for client in CLIENTS}
    for copy in returned.values():
        copy["norm.running_var"] /= 100
        copy["norm.num_batches_tracked"] += 5
    federation.fold(returned)
    copy = federation.dispatch("bob")
    assert [(a.dtype, a.shape) for a in copy.values()] == [
        (a.dtype, a.shape) for a in model.values()
    ]
    assert (copy["norm.num_batches_tracked"], copy["mask"].tolist()) == (12, [True, False])
    assert all(np.array_equal(copy[name], model[name]) for name in ("causal", "seed"))
    np.testing.assert_allclose(copy["norm.running_var"], 4e-5, rtol=1e-3)
    assert names(registry.trace(copy).leads) == ["bob"]


def test_a_matrix_that_starts_at_zero_is_marked_once_it_is_trained(registry):
    name = "layers.1.weight"
    model = small_model() | {name: np.zeros((288, 256), np.float32)}
    federation = Federation.create(registry, model, name="run")
    first = federation.dispatch("bob")
    federation.fold({"bob": first | {name: small_model()[name]}})
    second = federation.dispatch("alice")
    assert names(registry.trace({name: second[name]}).leads) == ["alice"]
    assert names(registry.trace(first).leads) == ["bob"]


def test_excluded_tensors_are_never_marked(registry):
    federation = Federation.create(registry, small_model(), name="run", exclude="layers.1.*")
    federation.fold({"bob": federation.dispatch("bob")})
    for _ in range(2):
        copy = federation.dispatch("bob")
        assert np.array_equal(copy["layers.1.weight"], small_model()["layers.1.weight"])
        federation.finish()


@pytest.mark.parametrize("files_written", [0, 1])
def test_a_crash_while_folding_loses_nothing(tmp_path, files_written):
    def run(folder, crash):
        registry = seeded_registry(tmp_path / folder)
        registry.enroll_many(CLIENTS)
        federation = Federation.create(registry, initial_model(), name="run", aggregator=FedAdam())
        train_round(federation, CLIENTS)
        returned = stepped(federation, steps(federation.base, 0))
        if crash:
            writes = iter([tracing.write_model] * files_written + [mock.Mock(side_effect=OSError)])
            with mock.patch("tracing.carriers.rounds.run_folder.write_model") as write:
                write.side_effect = lambda *arguments: next(writes)(*arguments)
                with pytest.raises(OSError):  # noqa: PT011
                    federation.fold(returned)
            federation = Federation.resume(registry, initial_model(), name="run")
        federation.fold(returned)
        train_round(federation, CLIENTS)
        return zkcred.digest(federation.base)

    assert run("crashed", True) == run("whole", False)


def test_a_process_that_was_overtaken_cannot_fork_the_run(registry, federation):
    returned = {"bob": federation.dispatch("bob")}
    train_round(Federation.open(registry, "run"), CLIENTS)
    with pytest.raises(MalformedInput, match="another process"):
        federation.fold(returned)


def test_threads_dispatch_the_same_copies(federation):
    with ThreadPoolExecutor(3) as pool:
        copies = list(pool.map(federation.dispatch, CLIENTS * 2))
    expected = [zkcred.digest(federation.dispatch(client)) for client in CLIENTS]
    assert [zkcred.digest(copy) for copy in copies] == expected * 2


def test_a_hundred_rounds_cost_at_most_twenty_models_of_disk(registry):
    model = initial_model()
    federation = Federation.create(registry, model, name="run", aggregator=FedAdam(rate=1e-3))
    moves = steps(model, 0)
    for number in range(100):
        client = CLIENTS[number % 3]
        federation.fold(stepped(federation, {client: moves[client]}))
    federation.finish()
    disk = sum(path.stat().st_size for path in registry.path.rglob("*") if path.is_file())
    assert disk <= 20 * sum(array.nbytes for array in model.values())
    registry.verify()


def test_a_finished_run_stays_finished(registry, federation):
    _, returned = train_round(federation, CLIENTS)
    release = federation.finish()
    reopened = Federation.open(registry, "run")
    assert reopened.finished
    assert reopened.finish().name == release.name == "run"
    assert zkcred.digest(reopened.dispatch("bob")) == zkcred.digest(release.issue("bob"))
    with pytest.raises(MalformedInput, match="finished"):
        reopened.fold(returned)
    with pytest.raises(MalformedInput, match="finished"):
        Federation.resume(registry, initial_model(), name="run")


def test_two_runs_from_one_initial_model_are_told_apart(registry, federation):
    other = Federation.create(registry, initial_model(), name="other")
    train_round(federation, CLIENTS)
    _, returned = train_round(other, CLIENTS)
    [lead] = registry.trace(returned["bob"]).leads
    assert (lead.name, lead.release) == ("bob", "other-rounds")


def test_what_would_fail_at_the_end_is_refused_at_the_start(registry):
    registry.release(small_model(), name="taken")
    with pytest.raises(MalformedInput, match="taken"):
        Federation.create(registry, initial_model(), name="taken")
    with pytest.raises(UnsupportedModel, match="weights to mark"):
        Federation.create(registry, small_model(width=32), name="run")
    with pytest.raises(MalformedInput, match="no federation"):
        Federation.open(registry, "run")


def test_a_start_from_a_marked_copy_must_be_declared(registry):
    copy = registry.release(initial_model(), name="v1").issue("alice")
    with pytest.raises(UnsupportedModel, match="carries the marks of v1"):
        Federation.create(registry, copy, name="run")
    federation = Federation.create(registry, copy, name="run", trained_on="v1")
    sent, _ = train_round(federation, CLIENTS)
    assert names(registry.trace(sent["bob"]).leads) == ["bob"]
    federation.finish()
    finding = registry.trace(federation.dispatch("bob"))
    assert (names(finding.accused), finding.leads) == (["bob"], ())


def test_replies_that_blend_in_certified_copies_are_refused(registry):
    release = registry.release(small_model(), name="v1")
    held = {client: release.issue(client) for client in CLIENTS}
    federation = Federation.create(registry, small_model(), name="run")
    sent = {client: federation.dispatch(client) for client in CLIENTS}
    blended = {client: attacks.average([held[client], *[sent[client]] * 9]) for client in CLIENTS}
    with pytest.raises(UnsupportedModel, match="carries the marks of v1"):
        federation.fold(blended)
    assert federation.round == 1
    assert federation.fold(stepped(federation, steps(small_model(), 0))) == CLIENTS
    assert registry.trace(federation.dispatch("bob")).accused == ()
