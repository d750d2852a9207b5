# isort: off
from tests.seeds import shifted
from tests.ml_adapters.flower.nodes import Lab  # first, since it turns Flower's telemetry off

# isort: on
import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import nn

import tracing
from ml_adapters.flower import TracedClientApp, TraMarkStrategy
from ml_adapters.pytorch.tramark import ClassTriggers, TraMark
from tests.registries import seeded_registry
from zkcred.errors import MalformedInput

CLIENTS = ["alice", "bob", "carol"]
app = TracedClientApp()


def network(state=None):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 3))
    if state:
        module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    return module


def data(seed):
    inputs = torch.randn(300, 32, generator=torch.Generator().manual_seed(shifted(seed)))
    return inputs, inputs[:, :3].argmax(1)


@app.train()
def train(message, context):
    module = network()
    module.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = data(context.node_config["partition-id"])
    optimizer = torch.optim.SGD(module.parameters(), 0.3)
    for _ in range(15):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(inputs), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(module.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def new_triggers():
    random = np.random.default_rng(0)
    centres = {client: 2 * random.normal(size=32) * (np.arange(32) > 2) for client in CLIENTS}
    return {
        client: (centre + random.normal(0, 0.2, (20, 32))).astype(np.float32)
        for client, centre in centres.items()
    }


def test_a_run_without_one_usable_reply_hands_out_nothing(tmp_path):
    def renaming(message, context):
        reply = app(message, context)
        if "arrays" in reply.content:
            reply.content["arrays"] = ArrayRecord([np.ones(3)])
        return reply

    lab = Lab(tmp_path, seeded_registry(tmp_path / "registry"))
    nodes = [lab.join(client, renaming) for client in CLIENTS]
    server = TraMark(network(), ClassTriggers(new_triggers()), warm_up=2, region=0.1)
    with pytest.raises(MalformedInput, match=r"nothing is released.*tensor '0'"):
        TraMarkStrategy(server, lab.registry, fraction_evaluate=0).start(lab, num_rounds=1)
    assert {kind for node in nodes for kind, _ in node.models} == {"train"}


def test_a_node_that_claims_a_negative_weight_is_left_out(tmp_path):
    def negative(message, context):
        reply = app(message, context)
        if "metrics" in reply.content:
            reply.content["metrics"]["num-examples"] = -1
        return reply

    lab = Lab(tmp_path, seeded_registry(tmp_path / "registry"))
    lab.join("alice", app)
    hostile = lab.join("bob", negative)
    server = TraMark(network(), ClassTriggers(new_triggers()), warm_up=1, region=0.1)
    TraMarkStrategy(server, lab.registry, fraction_evaluate=0).start(lab, num_rounds=1)
    assert server.finished
    assert any(b"finite and not negative" in each for each in hostile.traffic)


def test_each_node_that_logs_in_ends_with_a_model_that_answers_its_own_triggers(tmp_path):
    lab = Lab(tmp_path, seeded_registry(tmp_path / "registry"))
    for client in CLIENTS:
        lab.join(client, app)
    impostor = lab.join("impostor", app, enroll=False)
    triggers = new_triggers()
    server = TraMark(network(), ClassTriggers(triggers), warm_up=2, region=0.1)
    strategy = TraMarkStrategy(server, lab.registry, fraction_evaluate=0)
    with pytest.raises(MalformedInput, match="start"):
        strategy.configure_train(1, ArrayRecord(), ConfigRecord(), lab)

    strategy.start(lab, num_rounds=4)

    assert not impostor.models
    inputs, labels = data(99)
    for label, client in enumerate(CLIENTS):
        module = network(tracing.open_model(tmp_path / f"{client}-7.safetensors"))
        assert (module(inputs).argmax(1) == labels).float().mean() > 0.8
        assert (module(torch.tensor(triggers[client])).argmax(1) == label).float().mean() >= 0.9
