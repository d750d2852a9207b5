"""Certified rounds, compressed replies, a hostile node and a late hand-out, under `Traced`."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian, FedProx

from examples.flower_app.spirals import client_app, task
from ml_adapters.flower import hand_out
from ml_adapters.flower.protocol import to_model, to_record
from tests.ml_adapters.flower.runs import CLIENTS, kinds, start
from tests.registries import names
from tracing.federation import Reply
from zkcred.errors import MalformedInput


def rewriting(change):
    """The example's app, with `change(trained, sent)` in place of its trained model."""

    def app(message, context):
        training = message.metadata.message_type == "train"
        sent = dict(to_model(message.content["arrays"])) if training else None
        reply = client_app.app(message, context)
        if training:
            reply.content["arrays"] = to_record(change(to_model(reply.content["arrays"]), sent))
        return reply

    return app


def test_certified_rounds_certify_every_copy_that_a_node_gets(lab):
    lab.honest[2].app = rewriting(lambda trained, sent: {"0": np.zeros(3)})
    result = start(lab, FedProx(), rounds=2, name="v1", certify_rounds=True)
    rounds = [lab.registry.trace(model).accused for _, model in lab.honest[1].models]
    assert [(entry.name, entry.round) for [entry] in rounds] == [
        ("bob", number) for number in (1, 2, 2, 3, None)
    ]
    final = lab.registry.get_release("v1").base
    assert all(np.array_equal(array, final[n]) for n, array in to_model(result.arrays).items())


@pytest.mark.parametrize("strategy", [FedMedian(), FedAdam()])
def test_a_strategy_with_its_own_aggregation_cannot_certify_rounds(lab, strategy):
    with pytest.raises(MalformedInput, match="has its own aggregate_train"):
        start(lab, strategy, certify_rounds=True)
    assert not lab.registry.releases()


def test_changes_in_int8_with_scales_are_decoded(lab):
    def encode(trained, sent):
        packed = {}
        for name in sent:
            change = trained[name] - sent[name]
            scale = np.abs(change).max() / 127
            packed |= {f"{name}.q": np.rint(change / scale).astype(np.int8), f"{name}.s": scale}
        return packed

    def decode(arrays):
        stems = [name[:-2] for name in arrays if name.endswith(".q")]
        return Reply({n: arrays[f"{n}.q"] * arrays[f"{n}.s"] for n in stems}, difference=True)

    for node in lab.honest:
        node.app = rewriting(encode)
    lab.honest[2].app = rewriting(lambda trained, sent: {"0.q": np.zeros(3)})
    result = start(lab, FedAvg(fraction_evaluate=0), rounds=2, decode=decode)
    assert task.accuracy(result.arrays.to_numpy_ndarrays(), *task.load_data(1000)) > 0.85
    assert names(lab.registry.trace(lab.honest[1].models[1][1]).leads) == ["bob"]


def test_a_node_that_amplifies_its_own_mark_neither_stops_the_run_nor_frames_anyone(lab):
    initial = dict(enumerate(task.new_model()))
    lab.honest[2].app = rewriting(
        lambda trained, sent: {n: sent[n] + 3 * (sent[n] - initial[int(n)]) for n in sent}
    )
    start(lab, FedAvg(fraction_evaluate=0), rounds=2)
    assert names(lab.registry.trace(lab.honest[1].models[1][1]).leads) == ["bob"]
    assert names(lab.registry.trace(lab.honest[1].models[-1][1]).accused) == ["bob"]


@pytest.mark.parametrize("certify_rounds", [False, True])
def test_a_node_that_returns_complex_numbers_is_left_out(lab, certify_rounds):
    lab.honest[2].app = rewriting(lambda trained, sent: {n: 1j * a for n, a in sent.items()})
    start(lab, FedAvg(fraction_evaluate=0), name="v1", certify_rounds=certify_rounds)
    assert names(lab.registry.releases()) == ["v1", "v1-rounds"]
    assert any(b"its reply is left out" in each for each in lab.honest[2].traffic)


def test_a_node_that_was_offline_at_the_end_gets_its_copy_later(lab):
    def carol_leaves(number, arrays):
        if number == 1:
            del lab.nodes[lab.honest[2].id]

    start(lab, FedAvg(fraction_evaluate=0), name="v1", evaluate_fn=carol_leaves)
    assert kinds(lab.honest[2]) == ["train"]
    lab.run.run_id += 1
    carol = lab.join("carol")
    with pytest.raises(MalformedInput, match="give the name of the run itself"):
        hand_out(lab, lab.registry, "v1-rounds")
    assert sorted(hand_out(lab, lab.registry, "v1")) == CLIENTS
    [entry] = lab.registry.trace(carol.models[0][1]).accused
    assert (entry.name, bool(entry.copies[0].receipt)) == ("carol", True)
