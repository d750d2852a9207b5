"""`Traced` marks each node's model, and trains as the strategy alone would."""

import difflib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import (
    FedAdam,
    FedAvg,
    FedMedian,
)

import tracing
import zkcred
from examples.flower_app.spirals import client_app, task
from ml_adapters.flower import Traced, TracedClientApp
from ml_adapters.flower.protocol import to_model
from tests.ml_adapters.flower.runs import initial, kinds, start, stepping
from tests.registries import names, seeded_registry
from tracing.records import Receipted
from zkcred.errors import MalformedInput

APP = Path(client_app.__file__).parent.parent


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


def test_the_example_is_four_lines_away_from_a_plain_app(lab, monkeypatch, capsys):
    changed = 0
    for source in APP.glob("spirals/*.py"):
        if source.name.startswith("secure_"):  # a second app, for SecAgg+
            continue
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
