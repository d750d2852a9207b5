"""No unmarked model leaves the server, and no node trains on one."""

import io

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import fitins_to_recorddict
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
)

from examples.flower_app.spirals import client_app, task
from ml_adapters.flower import Traced, TracedClientApp
from ml_adapters.flower.protocol import to_model, to_record
from tests.ml_adapters.flower.runs import initial, kinds, start, stepping, with_scales
from tests.ml_adapters.traffic import tensors_in
from tests.registries import names
from zkcred.errors import MalformedInput


def test_a_strategy_that_uses_the_grid_directly_cannot_send_a_bare_model(lab):
    stranger = lab.join("stranger", enroll=False)

    class Direct(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            content = RecordDict({"arrays": arrays})
            ids = grid.push_messages(Message(content, node, "evaluate") for node in lab.nodes)
            assert [sent is None for sent in ids] == [False, False, False, True]
            assert len(grid.pull_messages(ids[:3])) == 3
            return super().configure_train(server_round, arrays, config, grid)

    start(lab, Direct(fraction_evaluate=0))
    assert names(lab.registry.trace(lab.honest[0].models[0][1]).leads) == ["alice"]
    assert not stranger.models


def test_a_second_array_record_is_refused_unless_it_is_declared_no_model(lab):
    class WithExtra(FedAvg):
        def _construct_messages(self, record, node_ids, message_type):
            record["control"] = ArrayRecord([np.ones(3)])
            return super()._construct_messages(record, node_ids, message_type)

    with pytest.raises(MalformedInput, match="unmarked="):
        start(lab, WithExtra())
    assert not any(node.models for node in lab.honest)
    start(lab, WithExtra(), unmarked=["control"])
    assert lab.honest[0].models[1][1]["0"].tolist() == [1, 1, 1]


def test_no_traffic_holds_a_marked_tensor_of_any_base(lab):
    bases, stranger = [], lab.join("stranger", enroll=False)
    start(lab, rounds=2, evaluate_fn=lambda _, arrays: bases.append(dict(to_model(arrays))))
    assert len(bases) == 3
    for node in (*lab.honest, stranger):
        assert [tensors_in(node.traffic, base) for base in bases] == [[], [], []]
    alice = lab.honest[0]
    assert tensors_in(alice.traffic, alice.models[0][1])  # so the search can find a tensor


def as_file(model):
    file = io.BytesIO()
    np.savez(file, **model)
    return file.getvalue()


def tensorwise(change):
    return lambda model: to_record({name: change(array) for name, array in model.items()})


@pytest.mark.parametrize(
    "disguise",
    [
        to_record,
        tensorwise(lambda array: array + np.random.default_rng(0).normal(0, 0.02, array.shape)),
        tensorwise(lambda array: (100 * array / abs(array).max()).astype(np.int8).ravel()),
        lambda model: ConfigRecord({"file": as_file(model)}),
        lambda model: MetricRecord({"values": model["2"].ravel().tolist()}),
    ],
    ids=["equal", "noisy", "int8", "bytes", "list"],
)
def test_another_record_that_holds_the_base_is_refused(lab, disguise):
    class WithPrevious(FedAvg):
        def _construct_messages(self, record, node_ids, message_type):
            record["prev"] = disguise(dict(to_model(record["arrays"])))
            return super()._construct_messages(record, node_ids, message_type)

    with pytest.raises(MalformedInput, match="record 'prev' holds the unmarked tensor"):
        start(lab, WithPrevious(), unmarked=["prev"])
    assert [len(node.traffic) for node in lab.honest] == [1, 1, 1]  # the login


def test_the_model_itself_cannot_be_declared_no_model(lab):
    with pytest.raises(MalformedInput, match="record 'arrays' holds the unmarked tensor"):
        start(lab, unmarked=["arrays"])
    assert not any(node.models for node in lab.honest)


@pytest.mark.parametrize("kind", ["train", "evaluate", "train.custom", "query"])
def test_a_node_refuses_a_model_from_a_server_that_does_not_mark(lab, kind):
    content = RecordDict({"arrays": initial()})
    [reply] = lab.send_and_receive([Message(content, lab.honest[0].id, kind)])
    assert "the server did not mark" in reply.error.reason


def test_a_legacy_client_refuses_a_legacy_servers_instructions(lab):
    class Legacy(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    def client_fn(context):
        return Legacy().to_client()

    def answer(app, content):
        [reply] = lab.send_and_receive([Message(content, lab.join("dave", app).id, "train")])
        return reply

    fit = fitins_to_recorddict(FitIns(ndarrays_to_parameters(task.new_model()), {}), True)
    assert answer(ClientApp(client_fn), fit).has_content()
    assert "did not mark" in answer(TracedClientApp(client_fn), fit).error.reason
    # SecAgg+ begins with a training message that holds no model, so none is ever sent.
    setup = RecordDict({"secaggplus_configs": ConfigRecord({"stage": "setup"})})
    assert "did not mark" in answer(TracedClientApp(client_fn), setup).error.reason


def test_an_app_gets_its_own_records_only_and_may_be_asked_questions_directly(lab):
    app, seen = stepping(TracedClientApp()), []

    @app.query()
    @app.evaluate()
    def note(message, context):
        seen.append(sorted(message.content))
        return Message(RecordDict({"m": MetricRecord({"num-examples": 1})}), reply_to=message)

    class Asking(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            grid.send_and_receive([Message(RecordDict({"a": config}), dave.id, "evaluate")])
            return super().configure_train(server_round, arrays, config, grid)

    dave = lab.join("dave", app)
    for node in lab.honest:
        node.app = stepping(TracedClientApp())
    lab.send_and_receive([Message(RecordDict({"q": ConfigRecord()}), dave.id, "query")])
    start(lab, Asking(fraction_evaluate=0))
    assert seen == [["q"], ["a"]]


def failing(message, context):
    if message.metadata.message_type == "train":
        raise RuntimeError("out of memory")
    return client_app.app(message, context)


@pytest.mark.parametrize(("app", "cause"), [(with_scales, "'scales'"), (failing, "out of memory")])
def test_a_run_without_one_usable_reply_releases_and_hands_out_nothing(lab, app, cause):
    for node in lab.honest:
        node.app = app
    with pytest.raises(MalformedInput, match=f"nothing is released.*{cause}"):
        start(lab, FedAvg(fraction_evaluate=0), rounds=2, name="v1")
    assert [release.name for release in lab.registry.releases()] == ["v1-rounds"]
    assert [kinds(node) for node in lab.honest] == 3 * [["train", "train"]]


def test_a_privacy_wrapper_is_refused_outside_traced_and_runs_inside(lab):
    def private(strategy):
        return DifferentialPrivacyServerSideFixedClipping(strategy, 0.001, 10.0, 3)

    with pytest.raises(MalformedInput, match=r"FixedClipping wraps Traced.*outermost"):
        private(Traced(FedAvg(), lab.registry)).start(lab, initial(), 1)
    assert not lab.registry.releases()
    assert not any(node.traffic for node in lab.honest)
    start(lab, private(FedAvg(fraction_evaluate=0)))
    assert kinds(lab.honest[0]) == ["train", "model"]
