"""Replies that are not simply the copy, trained a little: folded, or refused with their cause."""

import numpy as np
import pytest

import zkcred
from tests.registries import names, small_model
from tests.tracing.federation.clients import CLIENTS, accuracy, train_round, trained
from tracing import attacks
from tracing.federation import FedAdam, FedAvg, Federation, Median
from zkcred.errors import MalformedInput

HEAD = ["layers.3.weight", "layers.3.bias"]


def copies(federation):
    return {client: federation.dispatch(client) for client in CLIENTS}


def scaled(model, factor):
    return {name: factor * array for name, array in model.items()}


def difference(copy):
    moved = attacks.noisy(copy, 0.1)
    return {name: moved[name] - copy[name] for name in copy}


def test_a_run_that_folded_nothing_releases_nothing(registry, federation):
    sent = copies(federation)
    with pytest.raises(MalformedInput, match="does not derive"):
        federation.fold({client: difference(copy) for client, copy in sent.items()})
    federation.fold({})
    federation.fold(sent, dict.fromkeys(CLIENTS, 0))
    federation.advance(federation.base)
    for run in (federation, Federation.open(registry, "run")):
        with pytest.raises(MalformedInput, match="folded no reply"):
            run.finish()
    assert names(registry.releases()) == ["run-rounds"]
    federation.fold(sent)
    assert Federation.open(registry, "run").finish().name == "run"


SPOILT = {
    "a difference": (difference, "does not derive from its copy of round 1"),
    "a difference from the base": (
        lambda copy: {name: copy[name] - array for name, array in small_model().items()},
        "does not derive",
    ),
    "zeros": (lambda copy: scaled(copy, 0), "does not derive"),
    "another model": (lambda copy: small_model(1), "does not derive"),
    "a quantised difference": (
        lambda copy: attacks.quantised(difference(copy), 4),
        "does not derive",
    ),
    "the difference of an unmarked head": (
        lambda copy: difference({name: copy[name] for name in HEAD}),
        "does not derive",
    ),
    "one layer of zeros": (
        lambda copy: copy | {"layers.1.weight": 0 * copy["layers.1.weight"]},
        r"do not come from its copy of round 1 \('layers.1.weight'\)",
    ),
    "a personal layer": (
        lambda copy: copy | {"layers.2.weight": small_model(1)["layers.2.weight"]},
        r"\('layers.2.weight'\); leave personal layers out",
    ),
    "heavy weight decay": (lambda copy: scaled(copy, 0.4), "has shrunk to 40% of its copy"),
    "the base": (lambda copy: small_model(), "not trained from its copy of round 1"),
}


@pytest.mark.parametrize(("spoil", "cause"), SPOILT.values(), ids=SPOILT)
def test_one_bad_reply_of_three_is_refused_with_its_cause(registry, spoil, cause):
    federation = Federation.create(registry, small_model(), name="run")
    sent = copies(federation)
    _, delivery = federation.relay("bob", small_model())
    with pytest.raises(MalformedInput, match=f"the model of 'bob' .*{cause}"):
        federation.fold(sent | {"bob": spoil(sent["bob"])})
    with pytest.raises(MalformedInput, match=cause):
        delivery.restore(spoil(sent["bob"]))
    assert (federation.round, zkcred.digest(federation.base)) == (1, zkcred.digest(small_model()))
    assert federation.fold(sent) == CLIENTS


@pytest.mark.parametrize("aggregator", [FedAvg(), FedAdam(), Median()])
def test_no_aggregator_takes_differences_among_whole_models(registry, aggregator):
    federation = Federation.create(registry, small_model(), name="run", aggregator=aggregator)
    sent = copies(federation)
    with pytest.raises(MalformedInput, match="of 'bob' does not derive"):
        federation.fold(sent | {client: difference(sent[client]) for client in CLIENTS[1:]})


def test_a_personal_layer_kept_from_an_earlier_copy_is_named_and_may_be_left_out(registry):
    federation, name = Federation.create(registry, small_model(), name="run"), "layers.2.weight"
    first = copies(federation)
    federation.fold(first)
    returned = {c: copy | {name: first[c][name]} for c, copy in copies(federation).items()}
    with pytest.raises(MalformedInput, match=f"{name}.*leave personal layers out"):
        federation.fold(returned)
    for reply in returned.values():
        del reply[name]
    assert federation.fold(returned) == CLIENTS


def test_personal_heads_that_carry_no_mark_are_folded_whole(registry):
    federation = Federation.create(registry, small_model(), name="run")
    heads = [{name: small_model(seed)[name] for name in HEAD} for seed in (1, 2, 3)]
    for _ in range(2):
        returned = {c: federation.dispatch(c) | h for c, h in zip(CLIENTS, heads, strict=True)}
        assert federation.fold(returned) == CLIENTS
    for name in HEAD:
        mean = np.mean([head[name] for head in heads], axis=0)
        np.testing.assert_allclose(federation.base[name], mean, atol=1e-6)
    assert names(registry.trace(returned["bob"]).leads) == ["bob"]


def test_four_bit_models_are_refused_as_such_once_rounding_erases_their_mark(federation):
    """The first fold leaves the base near the quantiser's grid, to which copies then round."""

    def replies():
        sent = copies(federation)
        return {c: attacks.quantised(trained(sent[c], n), 4) for n, c in enumerate(CLIENTS)}

    federation.fold({"bob": replies()["bob"]})
    with pytest.raises(MalformedInput, match=r"quantised so coarsely.*8 bits or more"):
        federation.fold(replies())


@pytest.mark.parametrize("compressed", ["8-bit model", "4-bit change"])
def test_both_remedies_for_coarse_replies_learn_and_stay_traceable(
    registry, federation, compressed
):
    def reply(copy, partition):
        model = trained(copy, partition)
        if compressed == "8-bit model":
            return attacks.quantised(model, 8)
        change = attacks.quantised({name: model[name] - copy[name] for name in copy}, 4)
        return {name: copy[name] + change[name] for name in copy}

    for number in range(12):
        sent = copies(federation)
        returned = {c: reply(sent[c], [number, *c.encode()]) for c in CLIENTS}
        assert federation.fold(returned) == CLIENTS
    assert accuracy(federation.base) > 0.9
    assert names(registry.trace(returned["bob"]).leads) == ["bob"]


def test_the_operator_is_told_when_training_washes_a_mark_out(registry, federation, caplog):
    for _ in range(3):
        train_round(federation, CLIENTS)
    assert not caplog.messages
    sent = copies(federation)
    # A random walk of twice the weights' size, with no pull towards zero or away from it.
    wandered = dict(attacks.noisy(sent["bob"], 2))
    assert federation.fold(sent | {"bob": wandered}) == CLIENTS
    [message] = caplog.messages
    assert "washed the mark of round 4 out of the model of 'bob'" in message
