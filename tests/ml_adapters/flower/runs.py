"""Start a traced run among the in-process nodes of `nodes`."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from examples.flower_app.spirals import client_app, task
from ml_adapters.flower import Traced
from ml_adapters.flower.protocol import to_model, to_record

CLIENTS = ["alice", "bob", "carol"]


def initial():
    return ArrayRecord(task.new_model())


def start(lab, strategy=None, rounds=1, evaluate_fn=None, **options):
    traced = Traced(strategy or FedAvg(), lab.registry, **options)
    return traced.start(lab, initial(), rounds, evaluate_fn=evaluate_fn)


def kinds(node):
    return [kind.removeprefix("query.zkcred_") for kind, _ in node.models]


def stepping(app):
    """An app whose update does not depend on the model, so that two runs can agree exactly."""

    @app.train()
    def train(message, context):
        random = np.random.default_rng(context.node_config["partition-id"])
        model = {
            name: array + (3 if name == "count" else random.normal(0, 0.01, array.shape))
            for name, array in to_model(message.content["arrays"]).items()
        }
        metrics = MetricRecord({"num-examples": context.node_config["partition-id"]})
        return Message(RecordDict({"arrays": to_record(model), "m": metrics}), reply_to=message)

    return app


def with_scales(message, context):
    reply = client_app.app(message, context)
    if "arrays" in reply.content:
        reply.content["arrays"]["scales"] = Array(np.ones(3))
    return reply
