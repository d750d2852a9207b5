"""Only a node that has logged in, and signs, is served."""

from dataclasses import replace

import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import (
    FedAvg,
)

import zkcred
from examples.flower_app.spirals import client_app
from ml_adapters.flower import client, sessions
from ml_adapters.flower.protocol import LOGIN
from tests.ml_adapters.flower.runs import kinds, start, with_scales
from tests.registries import names
from zkcred.errors import MalformedInput


def test_a_refused_node_is_told_why_once_in_its_own_log(lab, monkeypatch):
    logs = {}

    def logging(app):
        def call(message, context):
            lines = logs.setdefault(context.node_id, [])
            monkeypatch.setattr(client, "log", lambda _, text, *args: lines.append(text % args))
            return app(message, context)

        return call

    def between(server_round, arrays):
        if server_round == 1:
            lab.registry.revoke("bob")
            lab.join("carol")

    alice, bob, carol = lab.honest
    reasons = [
        (lab.join("stranger", enroll=False), "not enrolled"),
        (lab.join("elsewhere", **{"zkcred-registry": "ab" * 32}), "the server refused"),
        (lab.join("dave", with_scales), "its reply is left out"),
        (bob, "revoked"),
        (carol, "another node has logged in with its key"),
    ]
    for node in lab.nodes.values():
        node.app = logging(node.app)
    start(lab, FedAvg(fraction_evaluate=0), rounds=2, evaluate_fn=between)
    assert logs[alice.id] == []
    for node, reason in reasons:
        [line] = logs[node.id]
        assert reason in line


def test_a_node_that_fails_to_log_in_gets_no_model(lab, monkeypatch):
    monkeypatch.setattr(sessions, "_PATIENCE", 0.05)  # so that each is also tried again
    alice, logins = lab.honest[0], []

    def overheard(message, context):
        reply = client_app.app(message, context)
        if message.metadata.message_type == LOGIN:
            logins.append(dict(reply.content["zkcred"]))
        return reply

    def replay(message, context):
        return Message(RecordDict({"zkcred": ConfigRecord(logins[0])}), reply_to=message)

    def relay(message, context):
        """Has Alice's node answer this node's challenge."""
        return client_app.app(message, replace(context, node_id=alice.id, node_config=alice.config))

    alice.app = overheard
    strangers = [
        lab.join("impostor", enroll=False),
        lab.join("replayer", replay),
        lab.join("relay", relay),
        lab.join("plain", ClientApp()),
        lab.join("silent", lambda message, context: None),
        lab.join("elsewhere", **{"zkcred-registry": "ab" * 32}),
        lab.join("revoked"),
    ]
    lab.registry.revoke("revoked")
    start(lab)
    assert [node.name for node in strangers if node.models] == []
    assert kinds(alice) == ["train", "evaluate", "model"]


def test_a_node_that_will_not_sign_gets_nothing_more(lab):
    def withholding(message, context):
        reply = client_app.app(message, context)
        if message.metadata.message_type != LOGIN:
            del reply.content["zkcred"]
        return reply

    node = lab.join("dave", withholding)
    start(lab, rounds=2)
    assert kinds(node) == ["train"]


def test_restarts_late_enrolment_and_revocation_take_effect_between_rounds(lab):
    alice, bob, _ = lab.honest
    dave, later = lab.join("dave", enroll=False), []

    def between(server_round, arrays):
        if server_round == 1:
            later.append(lab.join("alice"))  # the old node is still listed
            lab.registry.enroll("dave", zkcred.SecretKey.load(dave.config["zkcred-key"]).public_key)
            lab.registry.revoke("bob")

    start(lab, rounds=2, evaluate_fn=between)
    assert kinds(alice) == kinds(bob) == ["train", "evaluate"]
    for node in (later[0], dave):
        assert kinds(node) == ["train", "evaluate", "model"]
        assert names(lab.registry.trace(node.models[0][1]).leads) == [node.name]


def test_a_node_without_a_key_says_which_setting_it_lacks(lab):
    message = Message(RecordDict({"zkcred": ConfigRecord({"challenge": b""})}), 5, LOGIN)
    with pytest.raises(MalformedInput, match=r"--node-config .zkcred-key="):
        client_app.app(message, Context(7, 5, {}, RecordDict(), {"zkcred-key": "the server's"}))
