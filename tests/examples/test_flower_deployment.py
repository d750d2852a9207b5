"""The example app on a real SuperLink, with three honest SuperNodes and two that are not."""

import re
import shutil

import numpy as np

import tracing
import zkcred
from examples import flower_on_loopback as loopback
from tests.registries import names

HONEST = ["alice", "bob", "carol"]

# Appended to the client app: every node keeps all that reaches it, and one replays Alice's login.
SPY = """

import time
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord


class Spy(TracedClientApp):
    def __call__(self, message, context):
        name, kind = Path(context.node_config["zkcred-key"]).stem, message.metadata.message_type
        for record in message.content.array_records.values():
            path = Path.home() / "seen" / f"{name}-{time.time_ns()}-{kind}.npz"
            np.savez(path, **{key: array.numpy() for key, array in record.items()})
        stolen = Path.home() / "login"
        if name == "replayer":
            while not stolen.exists():
                time.sleep(0.2)
            answer = ConfigRecord({"answer": stolen.read_bytes()})
            return Message(RecordDict({"zkcred": answer}), reply_to=message)
        reply = honest(message, context)
        if name == "alice" and kind.endswith("login"):
            stolen.with_suffix(".part").write_bytes(reply.content["zkcred"]["answer"])
            stolen.with_suffix(".part").rename(stolen)
        return reply


honest, app = app, Spy()
"""


def test_a_real_deployment_marks_every_message_refuses_strangers_and_traces_a_node(tmp_path):
    home, app = tmp_path / "home", shutil.copytree(loopback.APP, tmp_path / "app")
    (home / "seen").mkdir(parents=True)
    with (app / "spirals" / "client_app.py").open("a") as source:
        source.write(SPY)
    registry, configs = loopback.set_up(home, HONEST)
    zkcred.SecretKey.generate().save(home / "impostor.key")
    for name in ("impostor", "replayer"):
        configs[name] = configs["alice"].replace("alice.key", f"{name}.key")

    log = loopback.run(app, home, configs)

    accuracy = re.search(r"Final accuracy: ([\d.]+)", log)
    assert accuracy, log
    assert float(accuracy[1]) > 0.9
    assert "is refused: its key is not enrolled" in log
    assert "is refused: the login answers no open challenge on this channel" in log
    assert "the server refused this node" in (home / "impostor.log").read_text()

    seen = sorted([*path.stem.split("-"), path] for path in (home / "seen").iterdir())
    course = ["train", "evaluate", "train", "evaluate", "query.zkcred_model"]
    assert [(name, kind) for name, _, kind, _ in seen] == [(n, k) for n in HONEST for k in course]
    for name, _, kind, path in seen:
        finding = registry.trace(dict(np.load(path)))
        final = kind == course[-1]
        assert (names(finding.accused), names(finding.leads)) == (
            ([name], []) if final else ([], [name])
        )

    [saved] = home.glob("bob-*.safetensors")
    finding = registry.trace(tracing.open_model(saved, suspect=True))
    assert (finding.verdict, names(finding.accused)) == ("certified-attribute", ["bob"])
    assert log.count("signed for its final copy") == 3
