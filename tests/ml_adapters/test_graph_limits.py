"""A suspect's graph runs in a process of its own, within bounds on its total time and memory."""

import os
import sys
from contextlib import closing
from unittest import mock

import numpy as np
import onnx
import pytest

from benchmarks.support import junk
from ml_adapters.blackbox import graph_process
from ml_adapters.blackbox.onnx_graph import OnnxGraph
from tests.registries import small_model
from tests.tracing.formats.exports import perceptron, write_ort
from tracing.formats import Limits
from zkcred.errors import UnsupportedModel

MODEL = small_model(width=8)
PROBES = np.ones((3, 20), np.float32)
ONE_SECOND, PATIENT = Limits(max_graph_seconds=1), Limits(max_graph_seconds=600)


def test_a_graph_that_never_finishes_loading_is_ended(tmp_path):
    junk.folded_products(MODEL, tmp_path / "m")
    with pytest.raises(UnsupportedModel, match=r"more time.*--max-graph-seconds"):
        OnnxGraph(tmp_path / "m", limits=ONE_SECOND)(PROBES)


def test_a_graph_of_batch_size_1_is_sent_many_probes_at_once(tmp_path):
    onnx.save(perceptron(MODEL), tmp_path / "m")
    probes = np.random.default_rng(0).normal(size=(200, 20)).astype(np.float32)
    graph, expected = OnnxGraph(tmp_path / "m", limits=PATIENT), probes
    with closing(graph), mock.patch.object(graph._process, "ask", wraps=graph._process.ask) as ask:
        [found] = graph(probes)
    for name, array in MODEL.items():
        expected = expected @ array.T if name.endswith("weight") else expected + array
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert ask.call_count == 4


def test_the_time_is_for_all_batches_together(tmp_path):
    """By this clock, every request takes 100 seconds."""
    junk.slow_loop(MODEL, tmp_path / "m", turns=1)
    clock = mock.Mock(**{"monotonic.side_effect": range(0, 10**6, 100)})
    unknown = mock.patch.object(graph_process, "_processor_seconds", return_value=None)
    with mock.patch.object(graph_process, "time", clock), unknown:
        graph = OnnxGraph(tmp_path / "m", limits=PATIENT)
        assert graph(np.ones((3 * 64, 20), np.float32))[0].shape == (3 * 64, 10)
        with closing(graph), pytest.raises(UnsupportedModel, match="--max-graph-seconds"):
            graph(np.ones((3 * 64, 20), np.float32))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's own time")
def test_waiting_for_a_busy_processor_counts_for_a_tenth(tmp_path):
    onnx.save(perceptron(MODEL), tmp_path / "m")
    clock = mock.Mock(**{"monotonic.side_effect": range(0, 10**6, 100)})
    with mock.patch.object(graph_process, "time", clock):
        graph = OnnxGraph(tmp_path / "m", limits=PATIENT)
        assert graph(np.ones((50 * 64, 20), np.float32))[0].shape == (50 * 64, 10)
        with closing(graph), pytest.raises(UnsupportedModel, match="--max-graph-seconds"):
            graph(np.ones((10 * 64, 20), np.float32))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on memory")
def test_a_graph_gets_no_more_memory_than_its_limit(tmp_path):
    junk.expansion(MODEL, tmp_path / "m", size=(2 << 30) + os.cpu_count() * (8 << 20))
    with pytest.raises(UnsupportedModel, match=r"more memory.*--max-graph-bytes"):
        OnnxGraph(tmp_path / "m", limits=PATIENT)(PROBES)


def test_outputs_cannot_fill_the_memory_of_the_process_that_asks(tmp_path):
    junk.expansion(MODEL, tmp_path / "m", size=1 << 20)
    model = onnx.load(tmp_path / "m")
    model.graph.node.append(onnx.helper.make_node("Flatten", ["large"], ["row"], axis=0))
    model.graph.output.add().name = "row"
    onnx.save(model, tmp_path / "m")
    with closing(OnnxGraph(tmp_path / "m", limits=PATIENT)) as graph:
        assert len(graph(PROBES)) == 2
        with pytest.raises(UnsupportedModel, match="--max-graph-bytes"):
            graph(np.ones((1000, 20), np.float32))


def test_a_crash_is_survived_and_no_process_is_left(tmp_path):
    onnx.save(perceptron(MODEL), tmp_path / "m")
    crashing, closed = (OnnxGraph(tmp_path / "m", limits=PATIENT) for _ in range(2))
    crashing._process._process.kill()
    with pytest.raises(UnsupportedModel, match="onnxruntime crashed"):
        crashing(PROBES)
    closed.close()
    assert closed._process._process.returncode is not None


def test_an_ort_file_is_run_too(tmp_path):
    onnx.save(perceptron(MODEL), tmp_path / "m")
    write_ort(perceptron(MODEL), tmp_path / "ort")
    expected, found = (OnnxGraph(tmp_path / name, limits=PATIENT)(PROBES) for name in ("m", "ort"))
    np.testing.assert_allclose(found, expected, atol=1e-5)
