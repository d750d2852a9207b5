"""One client tries to get unmarked weights, to learn its mark, or to stop the run unnamed."""

import numpy as np
import pytest

from tests.registries import names, small_model
from tests.tracing.federation.clients import CLIENTS
from tracing import Federation
from tracing.federation import Median, Reply
from zkcred.errors import MalformedInput

MARKED = "layers.1.weight"


def start(registry, model=None, **options):
    return Federation.create(registry, model or small_model(), name="run", **options)


def copies(federation):
    return {client: federation.dispatch(client) for client in CLIENTS}


def is_marked(federation, name):
    return not np.array_equal(federation.dispatch("bob")[name], federation.base[name])


def test_a_matrix_that_a_client_makes_look_like_a_table_stays_marked(registry):
    sines = np.sin(np.outer(np.arange(192), np.geomspace(1e-3, 0.1, 192)), dtype=np.float32)
    federation = start(registry, small_model() | {"positions": sines})
    replies = copies(federation)
    hostile = replies["bob"][MARKED]
    hostile[:64] += np.linspace(-30, 30, 64, dtype=np.float32)[:, None] * hostile.std()
    federation.fold(replies)
    federation = Federation.open(registry, "run")
    assert is_marked(federation, MARKED)
    assert not is_marked(federation, "positions")


@pytest.mark.parametrize("options", [{"certify_rounds": True}, {"aggregator": Median()}])
def test_clipping_or_a_median_keeps_a_heavy_client_from_shrinking_the_base(registry, options):
    federation, random = start(registry, **options), np.random.default_rng(0)
    before, replies = federation.base[MARKED], copies(federation)
    for reply in replies.values():
        reply[MARKED] += random.normal(0, before.std() / 1000, before.shape)
    replies["bob"] = {name: 0.7 * array for name, array in replies["bob"].items()}
    federation.fold(replies, {"alice": 1, "bob": 1000, "carol": 1})
    assert federation.base[MARKED].std() > 0.98 * before.std()


def test_a_difference_or_a_sum_that_would_shrink_the_base_and_so_its_marks_is_refused(registry):
    federation = start(registry)
    shrinking = {name: -0.95 * array for name, array in federation.dispatch("bob").items()}
    with pytest.raises(MalformedInput, match="'bob' is a difference that takes away"):
        federation.fold({"bob": Reply(shrinking, difference=True)})
    with pytest.raises(MalformedInput, match="the sum takes away"):
        federation.fold_sum(shrinking, {"bob": 1})


@pytest.mark.parametrize("direction", [-1, 1])
def test_a_reply_that_is_called_quantised_cannot_have_its_mark_amplified(registry, direction):
    federation = start(registry)
    before, reply = federation.base[MARKED], federation.dispatch("bob")
    mark = reply[MARKED] - before
    # A spike in one weight passes for a large gain or loss of the whole mark.
    spiked = np.argmax(direction * mark[0] * np.sign(before[0]))
    reply[MARKED][0, spiked] += 1e4 * np.sign(before[0, spiked])
    federation.fold({"bob": Reply(reply, quantised=True)})
    step = federation.base[MARKED] - before
    assert -0.01 < np.vdot(mark[1:], step[1:]) / np.vdot(mark[1:], mark[1:]) < 1.01


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("value", [np.float32(3e38), np.float64(1e300), np.complex64(1j)])
def test_a_value_that_no_arithmetic_survives_is_refused_by_name(registry, value):
    federation = start(registry)
    copy = federation.dispatch("bob")
    for name in (MARKED, "layers.1.bias"):
        tensor = copy[name].astype(value.dtype)
        tensor.flat[0] = value
        for form in ({}, {"quantised": True}, {"difference": True}):
            with pytest.raises(MalformedInput, match=r"(huge|complex) values in .* 'bob'"):
                federation.fold({"bob": Reply({name: tensor}, **form)})


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_base_that_overflows_is_refused_and_not_taken_for_a_mask(registry):
    model = {name: array.astype(np.float16) for name, array in small_model().items()}
    federation = start(registry, model)
    reply = federation.dispatch("bob")
    reply[MARKED] = reply[MARKED].astype(np.float32)
    reply[MARKED][::4] *= 1e9
    with pytest.raises(MalformedInput, match="infinite values in the next base"):
        federation.fold({"bob": reply})
    assert federation.round == 1


def test_a_client_that_puts_its_own_mark_into_the_last_base_stays_certified(registry):
    federation = start(registry, certify_rounds=True)
    base, copy = federation.base, federation.dispatch("bob")
    federation.fold({"bob": {name: copy[name] + 5 * (copy[name] - base[name]) for name in copy}})
    federation.finish()
    assert names(registry.trace(copy).accused) == ["bob"]
