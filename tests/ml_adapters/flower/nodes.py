"""A grid that runs real ClientApps in this process. Messages are serialised on their way out."""

import os
from dataclasses import dataclass, field
from types import SimpleNamespace

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

import zkcred
from examples.flower_app.spirals import client_app
from ml_adapters.flower.protocol import to_model


@dataclass
class Node:
    name: str
    config: dict
    app: object
    id: int
    models: list = field(default_factory=list)  # (message type, arrays) of all that reached it
    traffic: list = field(default_factory=list)  # every message, as bytes on the wire
    state: RecordDict = field(default_factory=RecordDict)


class Lab(Grid):
    create_message = set_run = None

    def __init__(self, folder, registry, run_id=7):
        self.folder, self.registry, self.nodes = folder, registry, {}
        self._run, self._replies, self._count = SimpleNamespace(run_id=run_id), {}, 0
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, 1, 1

    @property
    def run(self):
        return self._run

    def join(self, name, app=client_app.app, *, enroll=True, **config):
        """Start a node. One of the same name keeps its key, as after a restart, but not its id."""
        path = self.folder / f"{name}.key"
        if not path.exists():
            key = zkcred.SecretKey.generate()
            key.save(path)
            if enroll:
                self.registry.enroll(name, key.public_key)
        self._count += 1
        settings = {"zkcred-key": str(path), "zkcred-registry": self.registry.id}
        node = Node(
            name, settings | {"partition-id": self._count} | config, app, 2**64 - self._count
        )
        self.nodes[node.id] = node
        return node

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            if reply := self._deliver(message_from_proto(message_to_proto(message))):
                self._replies[message.metadata.message_id] = reply
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        return [self._replies.pop(sent) for sent in message_ids if sent in self._replies]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def _deliver(self, message):
        node = self.nodes[message.metadata.dst_node_id]
        node.traffic.append(message_to_proto(message).SerializeToString())
        for record in message.content.array_records.values():
            node.models.append((message.metadata.message_type, dict(to_model(record))))
        try:
            return node.app(message, Context(self.run.run_id, node.id, node.config, node.state, {}))
        except Exception as error:
            return Message(Error(2, str(error)), reply_to=message)
