import json

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

import tracing
from ml_adapters import blackbox
from ml_adapters.blackbox.onnx_graph import OnnxGraph
from ml_adapters.pytorch import attacks
from tests.ml_adapters.pytorch import blobs
from tests.registries import names
from zkcred.errors import MalformedInput
from zkcred_cli.main import main


@pytest.fixture(scope="module")
def leak(tmp_path_factory):
    """A registry, Bob's copy, and the average of Alice's and Bob's."""
    registry, release = blobs.released(tmp_path_factory.mktemp("api"), students=1)
    alice, bob, _ = map(release.issue, blobs.PEOPLE)
    return registry, blobs.holding(bob), blobs.holding(alice, bob)


def softmax(logits):
    return torch.as_tensor(logits).softmax(1).numpy()


def top_three(logits):
    return np.where(logits >= np.sort(logits)[:, -3:-2], softmax(logits), np.nan)


FORMS = {
    "logits": lambda logits: logits,
    "cooled and shifted logits": lambda logits: logits / 3 + np.arange(10),
    "probabilities as lists": lambda logits: softmax(logits).round(3).tolist(),
    "percentages": lambda logits: (100 * softmax(logits)).round(1),
    "the top three": top_three,
    "every third refused": lambda logits: [
        None if n % 3 == 0 else row for n, row in enumerate(logits)
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_64_answers_of_any_form_name_the_owner(leak, form):
    registry, copy, _ = leak
    asked = []

    def api(inputs):
        asked.append(len(inputs))
        return FORMS[form](blobs.logits(copy, inputs))

    finding = blackbox.trace(registry, api, release="v1", count=64, batch=30, budget=1e-5)
    assert names(finding.accused) == ["bob"]
    assert asked == [30, 30, 4]


def test_top_labels_name_the_owner_and_a_pair_but_not_for_the_base(leak):
    registry, copy, pair = leak
    cases = [(copy, 500, ["bob"]), (pair, 1000, ["alice", "bob"]), (blobs.base(), 1000, [])]
    for model, count, accused in cases:
        finding = blackbox.trace(
            registry,
            lambda inputs, model=model: blobs.logits(model, inputs).argmax(1),
            release="v1",
            count=count,
            labels=True,
        )
        assert names(finding.accused) == accused


@pytest.mark.parametrize(
    ("api", "labels", "message"),
    [
        (lambda x: None, False, "answered no probe"),
        (lambda x: np.ones((3, 10)), False, "3 answers to a batch of 20"),
        (lambda x: np.ones((len(x), 7)), False, "10 classes, and these hold 7"),
        (lambda x: np.ones(len(x)), False, "--labels"),
        (lambda x: np.eye(10)[np.zeros(len(x), int)], False, "--labels"),
        (lambda x: np.full(len(x), 10), True, "count classes from 0"),
        (lambda x: ["cat"] * len(x), True, "not an array of numbers"),
    ],
)
def test_answers_that_cannot_be_read_are_an_error_and_cost_nothing(leak, api, labels, message):
    spent = leak[0].status().spent
    with pytest.raises(MalformedInput, match=message):
        blackbox.trace(leak[0], api, release="v1", count=20, labels=labels)
    assert leak[0].status().spent == spent


def export(model, path, shape=("n", blobs.WIDTH), last=None):
    """Write a perceptron as ONNX. `last` is one more operator and its attributes."""
    nodes, weights = [helper.make_node("Flatten", ["x"], ["0"])], []
    for at, layer in enumerate(model):
        own = [f"{at}.{name}" for name in layer.state_dict() if "tracked" not in name]
        weights += [numpy_helper.from_array(model.state_dict()[name].numpy(), name) for name in own]
        kind = {"Linear": "Gemm", "ReLU": "Relu"}.get(type(layer).__name__, "BatchNormalization")
        options = {"transB": 1} if kind == "Gemm" else {}
        nodes.append(helper.make_node(kind, [str(at), *own], [str(at + 1)], **options))
    operator, options = last or ("Identity", {})
    nodes.append(helper.make_node(operator, [str(len(model))], ["y"], **options))
    x, y = (
        helper.make_tensor_value_info("x", TensorProto.FLOAT, shape),
        onnx.ValueInfoProto(name="y"),
    )
    graph = helper.make_graph(nodes, "suspect", [x], [y], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path


def test_the_command_traces_an_onnx_student_of_another_architecture(leak, tmp_path):
    registry, copy, _ = leak
    student = attacks.distil(copy, blobs.network(48, 40, 32), blobs.ATTACKER)
    path = export(student, tmp_path / "student.onnx", last=("Softmax", {}))
    result = CliRunner().invoke(main, ["trace", str(registry.path), str(path), "--json"])
    assert [entry["name"] for entry in json.loads(result.stdout)["accused"]] == ["bob"]


def test_a_judge_replays_cases_on_answers_and_on_an_onnx_file(tmp_path, monkeypatch):
    def run(line, status=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output if status or "--json" not in line else json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    registry, release = blobs.released(tmp_path, students=0)
    copy, head = blobs.holding(release.issue("bob")), registry.head()
    run("probes registry v1 --count 128 -o probes.npy")
    for name, model in {"bob.csv": copy, "base.csv": blobs.base()}.items():
        np.savetxt(name, softmax(blobs.logits(model, np.load("probes.npy"))), delimiter=",")
    export(copy, tmp_path / "bob.onnx")
    cases = {
        "bob.csv": run("trace registry --probes probes.npy --answers bob.csv --json")["case"],
        "bob.onnx": run("trace registry bob.onnx --json")["case"],
    }
    for suspect, case in cases.items():
        run(f"evidence registry {case} -o {suspect}.evidence")
        ruling = run(f"judge {suspect}.evidence --suspect {suspect} --head {head} --json")
        assert [entry["name"] for entry in ruling["accused"]] == ["bob"]
        assert any("not asked again" in gap for gap in ruling["not_checked"])
    assert "not the ones" in run(f"judge bob.csv.evidence --suspect base.csv --head {head}", 1)


@pytest.mark.parametrize(
    "options",
    [{"shape": (1, 16)}, {"shape": (7, 4, 4)}, {"last": ("ArgMax", {"axis": 1, "keepdims": 0})}],
)
def test_onnx_files_with_fixed_batches_other_shapes_or_labels_alone_are_run(
    leak, tmp_path, options
):
    registry, copy, _ = leak
    answers = blackbox.onnx_answers(registry, export(copy, tmp_path / "copy.onnx", **options))
    assert names(registry.trace(answers=answers).accused) == ["bob"]


def test_a_channels_last_graph_gets_its_images_transposed(tmp_path):
    model, images = blobs.network(8), blobs.OPERATOR[:5].reshape(5, 4, 2, 2)
    [scores, features] = OnnxGraph(
        export(model, tmp_path / "m.onnx", ("n", 2, 2, 4)), features=True
    )(images)
    flat = images.transpose(0, 2, 3, 1).reshape(5, -1)
    np.testing.assert_allclose(scores, blobs.logits(model, flat), atol=1e-5)
    np.testing.assert_allclose(features, blobs.logits(model[:-1], flat), atol=1e-5)


def test_a_graph_for_another_task_is_not_asked_and_one_that_cannot_run_says_so(
    leak, tmp_path, caplog
):
    registry, copy, _ = leak
    other = export(blobs.network(8, outputs=3), tmp_path / "other.onnx")
    assert blackbox.onnx_answers(registry, other) == []
    broken = export(copy, tmp_path / "broken.onnx", last=("Unheard", {}))
    assert blackbox.onnx_answers(registry, broken) == []
    assert "cannot be run" in caplog.text
    assert "Unheard" in caplog.text
    with tracing.open_model(broken, suspect=True) as weights:
        blackbox.onnx_answers(registry, broken, unread=weights.unread)
        assert "cannot be run" in registry.trace(weights).cautions[-1]
