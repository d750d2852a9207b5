"""`relay`, `restore` and `advance`, for a framework that aggregates by itself."""

import numpy as np
import pytest

import tracing
import zkcred
from tests.registries import names, small_model
from tests.tracing.federation.clients import CLIENTS, accuracy, train_round, trained
from tracing import attacks
from tracing.federation import Federation
from zkcred.errors import MalformedInput


def relay_round(federation, state):
    """What the clients returned, and the same without their marks."""
    returned, restored = [], []
    for client in CLIENTS:
        copy, delivery = federation.relay(client, state)
        returned.append(trained(copy, [federation.round, *client.encode()]))
        restored.append(delivery.restore(returned[-1]))
    return returned, restored


@pytest.mark.parametrize("merge", [attacks.average, attacks.mid_range, lambda models: models[0]])
def test_a_merge_of_returned_models_is_refused_in_every_round(federation, merge):
    for number in range(1, 6):
        returned, restored = relay_round(federation, federation.base)
        with pytest.raises(MalformedInput, match=f"holds the marks of round {number}'s copies"):
            federation.advance(merge(returned))
        with pytest.raises(MalformedInput, match="holds the marks"):
            federation.relay("alice", merge(returned))
        assert federation.round == number
        federation.advance(merge(restored))


def test_a_mean_that_is_only_partly_restored_is_refused(federation):
    returned, restored = relay_round(federation, federation.base)
    with pytest.raises(MalformedInput, match="holds the marks"):
        federation.advance(attacks.average([*returned[:2], restored[2]]))


def test_a_mean_of_replies_that_were_already_folded_is_refused(federation):
    _, returned = train_round(federation, CLIENTS)
    for _ in range(2):
        with pytest.raises(MalformedInput, match="holds the marks of round 1's"):
            federation.advance(attacks.average(list(returned.values())))
        train_round(federation, CLIENTS)


def test_bases_made_from_restored_replies_or_from_other_bases_are_accepted(federation):
    bases = []
    for _ in range(12):
        bases.append(federation.base)
        federation.advance(attacks.average(relay_round(federation, bases[-1])[1]))
    assert accuracy(federation.base) > 0.9
    own = [
        bases[-1],
        attacks.average(bases),
        trained(bases[-1], 0),
        attacks.pruned(bases[-1], 0.5),
        attacks.noisy(bases[-1], 1),
        bases[0],
    ]
    for state in own:
        federation.advance(state)
        assert zkcred.digest(federation.base) == zkcred.digest(state)


def test_an_older_base_is_accepted_after_training_undid_much_of_a_mark(federation):
    older = federation.base
    federation.fold({"bob": {name: 0.7 * a for name, a in federation.dispatch("bob").items()}})
    federation.advance(older)
    assert zkcred.digest(federation.base) == zkcred.digest(older)


@pytest.mark.parametrize("personal", ["layers.3.weight", "layers.1.weight"])
def test_a_tensor_that_every_reply_omits_stays_as_it_is(registry, personal):
    state = initial = small_model()
    federation = Federation.create(registry, initial, name="run")
    for _ in range(3):
        restored = []
        for client in CLIENTS:
            copy, delivery = federation.relay(client, state)
            assert list(copy) == list(state)
            reply = {name: array + 0.001 for name, array in copy.items() if name != personal}
            restored.append(delivery.restore(reply))
        state = attacks.average(restored)
    federation.advance(state)
    assert names(registry.trace(copy).leads) == ["carol"]
    final = federation.finish().base
    for name, array in initial.items():
        expected = array if name == personal else array + 0.003
        np.testing.assert_allclose(final[name], expected, atol=1e-6)


def test_no_mark_is_subtracted_from_a_tensor_that_was_not_sent(registry):
    federation, name = Federation.create(registry, small_model(), name="run"), "layers.1.weight"
    copy, delivery = federation.relay("bob", {n: a for n, a in small_model().items() if n != name})
    own = small_model(1)[name]
    np.testing.assert_allclose(delivery.restore(copy | {name: own})[name], own, atol=1e-6)


def test_a_part_of_the_model_without_any_mark_is_not_relayed(federation):
    with pytest.raises(MalformedInput, match="would leave unmarked"):
        federation.relay("bob", {"1": federation.base["1"]})


def test_a_client_can_sign_for_a_part_of_the_model(registry, federation):
    key = zkcred.SecretKey.generate()
    registry.enroll("dave", key.public_key)
    copy, _ = federation.relay("dave", {n: a for n, a in federation.base.items() if n != "5"})
    receipt = tracing.Receipt.sign(key, zkcred.digest(copy), registry.head())
    assert registry.file_receipt(receipt) == "dave"
