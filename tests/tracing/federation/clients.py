"""Clients that really train, in NumPy, so that their updates depend on the marks they were sent."""

import numpy as np

from examples.flower_app.spirals import task

CLIENTS = ["alice", "bob", "carol"]


def initial_model():
    return {str(index): array for index, array in enumerate(task.new_model())}


def trained(model, partition, count=60):
    arrays = [np.array(array) for array in model.values()]
    task.train(arrays, *task.load_data(partition, count))
    return dict(zip(model, arrays, strict=True))


def accuracy(model):
    return task.accuracy(list(model.values()), *task.load_data(1000))


def train_round(federation, clients):
    """Returns what each client was sent, and what it returned."""
    sent = {client: federation.dispatch(client) for client in clients}
    returned = {
        client: trained(copy, [federation.round, *client.encode()]) for client, copy in sent.items()
    }
    federation.fold(returned)
    return sent, returned
