"""Flower's legacy API, with and without SecAgg+, among in-process nodes."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAdam, FedAvg, FedMedian
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from examples.flower_app.spirals import task
from ml_adapters.flower import TracedClientApp, TracedServerApp, TracedWorkflow, protocol
from tests.ml_adapters.flower.runs import kinds
from tests.ml_adapters.traffic import tensors_in
from tests.registries import names
from tracing import Federation
from zkcred.arrays import as_model
from zkcred.errors import MalformedInput


def step(partition):
    random = np.random.default_rng(partition)
    return [random.normal(0, 0.003, array.shape) for array in task.new_model()]


class Stepping(NumPyClient):
    def __init__(self, config):
        self.partition, self.fails = config["partition-id"], config.get("fails")

    def get_parameters(self, config):
        return task.new_model()

    def fit(self, parameters, config):
        if self.fails:
            raise RuntimeError("out of memory")
        moved = [a + b for a, b in zip(parameters, step(self.partition), strict=True)]
        return moved, 100 * self.partition, {}

    def evaluate(self, parameters, config):
        return 0.0, 1, {}


def client_fn(context):
    return Stepping(context.node_config).to_client()


def with_apps(lab, mods=()):
    for node in lab.nodes.values():
        node.app = TracedClientApp(client_fn, list(mods))


def strategy(kind=FedAvg, **options):
    return kind(initial_parameters=ndarrays_to_parameters(task.new_model()), **options)


def server_context():
    return Context(7, 1, {}, RecordDict(), {})


def run_workflow(lab, own, fit=None, rounds=2, **options):
    context = LegacyContext(server_context(), ServerConfig(rounds), own)
    TracedWorkflow(DefaultWorkflow(fit), lab.registry, name="v1", **options)(lab, context)


def run_app(lab, own, rounds=2, **options):
    parts = ServerAppComponents(strategy=own, config=ServerConfig(rounds))
    TracedServerApp(lambda _: parts, lab.registry, name="v1", **options)(lab, server_context())


def assert_moved(lab, rounds, tolerance=1e-6):
    """The final base is where the honest nodes alone would have taken an unmarked run."""
    partitions = [node.config["partition-id"] for node in lab.honest]
    mean = np.average([step(each)[2] for each in partitions], axis=0, weights=partitions)
    expected = task.new_model()[2] + rounds * mean
    np.testing.assert_allclose(lab.registry.get_release("v1").base["2"], expected, atol=tolerance)


def assert_traced(lab):
    first, *_, final = (lab.registry.trace(model) for _, model in lab.honest[1].models)
    assert (names(first.leads), names(final.accused)) == (["bob"], ["bob"])


@pytest.mark.parametrize("run", [run_workflow, run_app])
def test_a_legacy_app_trains_as_if_unmarked_and_no_traffic_holds_a_base(lab, run):
    bases, stranger = [], lab.join("stranger", enroll=False)
    with_apps(lab)
    run(lab, FedAvg(evaluate_fn=lambda _, arrays, __: bases.append(dict(as_model(arrays)))))
    assert_moved(lab, 2)
    assert_traced(lab)
    assert kinds(lab.honest[0]) == ["train", "evaluate", "train", "evaluate", "model"]
    assert not stranger.models
    for node in lab.nodes.values():
        assert [tensors_in(node.traffic, base) for base in bases] == [[], [], []]


def test_secaggplus_sums_updates_without_marks_and_survives_drop_outs(lab):
    lab.join("dave", fails=True)
    forgetful = lab.join("erin")
    with_apps(lab, [secaggplus_mod])
    # Behind a wrapper, the mod is not recognised, so this node masks its whole model.
    forgetful.app = TracedClientApp(client_fn, [lambda *arguments: secaggplus_mod(*arguments)])
    run_workflow(lab, strategy(fraction_evaluate=0), SecAggPlusWorkflow(5, 3))
    assert_moved(lab, 2, tolerance=1e-4)
    assert_traced(lab)
    assert any(b"list update_mod right after secaggplus_mod" in each for each in forgetful.traffic)


def test_a_node_cannot_stop_a_plain_run_by_calling_its_reply_masked(lab):
    def pretending(message, context, call_next):
        reply = call_next(message, context)
        reply.content[RECORD_KEY_CONFIGS] = ConfigRecord({Key.MASKED_PARAMETERS: b""})
        reply.content[protocol.UPDATE] = ConfigRecord()
        return reply

    with_apps(lab)
    lab.honest[2].app = TracedClientApp(client_fn, [pretending])
    run_app(lab, strategy(fraction_evaluate=0))
    assert_moved(lab, 2)


def test_a_secure_run_in_which_too_many_drop_out_releases_nothing(lab):
    with_apps(lab, [secaggplus_mod])
    for node in lab.honest[:2]:
        node.config["fails"] = True
    with pytest.raises(MalformedInput, match="nothing is released"):
        run_workflow(lab, strategy(fraction_evaluate=0), SecAggPlusWorkflow(3, 2), rounds=1)
    assert names(lab.registry.releases()) == ["v1-rounds"]


@pytest.mark.parametrize("kind", [FedAvg, FedAdam])
def test_a_legacy_run_resumes_from_the_stored_base(lab, kind):
    federation = Federation.create(lab.registry, task.new_model(), name="v1")
    federation.fold({"bob": {n: a + 1 for n, a in federation.dispatch("bob").items()}})
    with_apps(lab)
    run_app(lab, strategy(kind, fraction_evaluate=0), rounds=1)
    moved = lab.registry.get_release("v1").base["2"] - task.new_model()[2]
    assert moved.mean() == pytest.approx(1, abs=0.01)


def test_a_legacy_run_certifies_its_rounds_unless_it_cannot_keep_the_premises(lab):
    with_apps(lab)
    with pytest.raises(MalformedInput, match="forge the divisor"):
        run_workflow(lab, strategy(), SecAggPlusWorkflow(3, 2), certify_rounds=True)
    with pytest.raises(MalformedInput, match="FedMedian has its own aggregate_fit"):
        run_app(lab, strategy(FedMedian), certify_rounds=True)
    run_app(lab, strategy(fraction_evaluate=0), certify_rounds=True)
    [entry] = lab.registry.trace(lab.honest[1].models[1][1]).accused
    assert (entry.name, entry.round) == ("bob", 2)
