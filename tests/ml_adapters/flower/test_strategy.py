# isort: off
from tests.ml_adapters.flower.nodes import Lab  # first, since it turns Flower's telemetry off

# isort: on
import difflib
import io
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import fitins_to_recorddict
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    FedAvg,
    FedMedian,
)

import tracing
import zkcred
from examples.flower_app.spirals import client_app, task
from ml_adapters.flower import Traced, TracedClientApp, client, sessions
from ml_adapters.flower.protocol import LOGIN, to_model, to_record
from tests.ml_adapters.traffic import tensors_in
from tests.registries import names, seeded_registry
from tracing.records import Receipted
from zkcred.errors import MalformedInput

CLIENTS = ["alice", "bob", "carol"]
APP = Path(client_app.__file__).parent.parent


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path, seeded_registry(tmp_path / "registry"))
    lab.honest = [lab.join(name) for name in CLIENTS]
    return lab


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


def test_every_outgoing_model_is_its_nodes_own_and_the_last_is_certified(lab):
    result = start(lab, rounds=2)
    assert result.evaluate_metrics_clientapp[2]["accuracy"] > 0.9
    for node in lab.honest:
        assert kinds(node) == ["train", "evaluate", "train", "evaluate", "model"]
        for _, model in node.models[:-1]:
            assert names(lab.registry.trace(model).leads) == [node.name]
        saved = tracing.open_model(lab.folder / f"{node.name}-7.safetensors")
        assert zkcred.digest(saved) == zkcred.digest(node.models[-1][1])
        assert names(lab.registry.trace(saved).accused) == [node.name]


def test_a_node_signs_for_its_first_copy_and_its_last(lab):
    start(lab, rounds=2)
    with lab.registry._store.reading() as log:
        filed = {(receipt.name, receipt.digest) for receipt in log.all(Receipted)}
    assert filed == {
        (node.name, zkcred.digest(node.models[index][1]).hex())
        for node in lab.honest
        for index in (0, -1)
    }


@pytest.mark.parametrize("strategy", [FedAvg, FedAdam, FedMedian])
def test_the_strategy_reaches_the_same_model_as_without_marks(lab, strategy):
    arrays = ArrayRecord({**initial(), "count": Array(np.array(0))})
    results = []
    for app, wrap in (
        (ClientApp, lambda s: s),
        (TracedClientApp, lambda s: Traced(s, lab.registry)),
    ):
        for node in lab.honest:
            node.app = stepping(app())
        results.append(to_model(wrap(strategy(fraction_evaluate=0)).start(lab, arrays, 3).arrays))
    for name in initial():
        np.testing.assert_allclose(results[1][name], results[0][name], atol=1e-4)
    assert lab.honest[0].models[-1][1]["count"].dtype == np.int64


def test_a_loop_of_ones_own_is_marked_too(lab):
    traced, arrays = Traced(FedAvg(), lab.registry), initial()
    messages = traced.configure_train(1, arrays, ConfigRecord(), lab)
    arrays, _ = traced.aggregate_train(1, lab.send_and_receive(messages))
    messages = traced.configure_evaluate(1, arrays, ConfigRecord(), lab)
    assert traced.aggregate_evaluate(1, lab.send_and_receive(messages))["accuracy"] > 0.6
    traced.hand_out(lab, arrays)
    findings = [lab.registry.trace(model) for _, model in lab.honest[1].models]
    assert [names((*each.leads, *each.accused)) for each in findings] == [["bob"]] * 3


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


def with_scales(message, context):
    reply = client_app.app(message, context)
    if "arrays" in reply.content:
        reply.content["arrays"]["scales"] = Array(np.ones(3))
    return reply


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


def test_a_broken_reply_is_left_out_and_the_run_goes_on(lab):
    def diverging(message, context):
        reply = client_app.app(message, context)
        if "arrays" in reply.content:
            reply.content["arrays"]["1"] = Array(np.full(192, np.nan))
        return reply

    lab.join("dave", diverging)
    assert task.accuracy(start(lab, rounds=2).arrays.to_numpy_ndarrays(), *task.load_data(9)) > 0.9


def test_a_restarted_server_resumes_from_the_stored_base(lab):
    seen = []

    def crash(server_round, arrays):
        seen.append(zkcred.digest(to_model(arrays)))
        if len(seen) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(lab, rounds=5, evaluate_fn=crash, name="v1")
    start(lab, evaluate_fn=crash, name="v1")
    assert seen[0] != seen[1] == seen[2]
    assert lab.registry.trace(lab.honest[0].models[-1][1]).release == "v1"


def test_a_registry_inside_the_app_is_refused(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.flwr.app]\n")
    seeded_registry(tmp_path / "data" / "registry")
    with pytest.raises(MalformedInput, match="inside the Flower app"):
        Traced(FedAvg(), tmp_path / "data" / "registry")


def test_a_node_without_a_key_says_which_setting_it_lacks(lab):
    message = Message(RecordDict({"zkcred": ConfigRecord({"challenge": b""})}), 5, LOGIN)
    with pytest.raises(MalformedInput, match=r"--node-config .zkcred-key="):
        client_app.app(message, Context(7, 5, {}, RecordDict(), {"zkcred-key": "the server's"}))


def test_the_example_is_four_lines_away_from_a_plain_app(lab, monkeypatch, capsys):
    changed = 0
    for source in APP.glob("spirals/*.py"):
        traced = source.read_text()
        plain = re.sub(r'.*# zkcred(?:: was "(.*)")?$', r"\1", traced, flags=re.MULTILINE)
        assert "ml_adapters" not in plain
        difference = difflib.ndiff(plain.splitlines(), traced.splitlines())
        changed += sum(line.startswith("+ ") for line in difference)
        target = lab.folder / source.relative_to(APP)
        target.parent.mkdir(exist_ok=True)
        target.write_text(plain)
    assert changed == 4
    monkeypatch.syspath_prepend(lab.folder)
    import spirals.client_app
    import spirals.server_app

    for node in lab.honest:
        node.app = spirals.client_app.app
    spirals.server_app.app(lab, Context(7, 1, {}, RecordDict(), {"rounds": 2}))
    assert float(capsys.readouterr().out.split()[-1]) > 0.9


def test_a_node_imports_nothing_heavy_for_an_ordinary_message():
    code = "import sys; from ml_adapters.flower import TracedClientApp; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "scipy", "torch", "tracing.registry"} & set(modules)
