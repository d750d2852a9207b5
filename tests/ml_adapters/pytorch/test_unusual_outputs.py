"""Modules, inputs and settings that are out of the ordinary neither frame nor spoil a trace."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn

from ml_adapters import pytorch
from ml_adapters.pytorch.outputs import arrays, refinement
from ml_adapters.pytorch.outputs.backends import full_precision
from ml_adapters.pytorch.outputs.network import network_like
from ml_adapters.pytorch.outputs.own_weights import weights_unused
from tests.ml_adapters.pytorch.test_outputs import CLASSES, Leak, network, top
from tests.registries import names
from tests.seeds import shifted
from tracing import attacks
from zkcred.errors import InvalidEvidence, MalformedInput


@pytest.fixture(autouse=True)
def _seeded_with_few_steps(monkeypatch):
    torch.manual_seed(shifted(0))
    monkeypatch.setattr(refinement, "_MOST_STEPS", 3)


@pytest.fixture
def leak(tmp_path):
    return Leak(tmp_path / "reg", network())


def named_by_sum(finding):
    """The first reader is the one that a spoilt refinement would leave with nothing."""
    return [each.name for each in finding.accused if each.reader == "sum"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(16, 64, num_layers=3, dropout=0.5, batch_first=True)

    def forward(self, inputs):
        return self.layers(inputs)[0][:, -1]


class InBuffers(nn.Module):
    """Computes as `network` does, with frozen weights that are no parameters."""

    def __init__(self, layers):
        super().__init__()
        for name, weight in layers.state_dict().items():
            self.add_module(name.split(".")[0], holder := nn.Module())
            holder.register_buffer("weight", weight.clone())

    def forward(self, values):
        *inner, last = self.buffers()
        for weight in inner:
            values = nn.functional.linear(values, weight).tanh()
        return nn.functional.linear(values, last)


def test_own_weights_are_noticed_in_lists_in_tuples_and_as_views():
    own = nn.ModuleList([Recurrent(), nn.MultiheadAttention(16, 2), InBuffers(network())])
    inputs, view = torch.randn(2, 3, 16), own.state_dict()["1.in_proj_weight"][:4]
    uses = [
        lambda: own[0](inputs),
        lambda: own[1](inputs, inputs, inputs),
        lambda: own[2](torch.randn(2, 64)),
        lambda: inputs @ view.T,
    ]
    for use in uses:
        with pytest.raises(MalformedInput, match="your own module's"), weights_unused(own):
            use()
    other = deepcopy(own)
    with weights_unused(own):
        other[0](inputs.to(own[1].in_proj_weight.device))


def test_an_input_that_holds_nan_is_an_error_and_not_a_verdict(leak):
    left, outputs = leak.registry.budget_left(), leak.served()(leak.inputs)
    leak.inputs[200, 3] = torch.nan
    for answers, inputs in [(outputs, leak.inputs), (outputs.argmax(1), leak.inputs * torch.nan)]:
        with pytest.raises(MalformedInput, match="gradient is not finite"):
            leak.trace(answers, inputs)
    assert leak.registry.budget_left() == left


def test_a_masked_class_does_not_spoil_the_refinement_of_labels(leak):
    def masked(module, batch):
        return module(batch).index_fill(1, torch.tensor([3]), -torch.inf)

    ties = pytorch.tied_inputs(leak.registry, leak.module, leak.inputs, release="v1", count=1000)
    labels = masked(leak.served(), torch.from_numpy(ties)).argmax(1)
    assert leak.trace(labels, ties, forward=masked).readings[0].erased == 0


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_weights_in_buffers_or_in_a_script_are_read_as_parameters_are(leak):
    outputs = leak.served()(leak.inputs)
    score = leak.trace(outputs).accused[0].score
    for module, budget in [
        (InBuffers(leak.module), "9e-7"),
        (torch.jit.script(leak.module), "8e-7"),
    ]:
        finding = leak.trace(outputs, module=module, budget=budget)
        assert finding.accused[0].score == pytest.approx(score, rel=0.01)


def test_an_embedding_with_sparse_gradients_is_traced(tmp_path):
    layers = [nn.Linear(8, 8), nn.Embedding(400, 256, sparse=True), nn.Linear(256, CLASSES)]
    leak, tokens = Leak(tmp_path / "reg", nn.Sequential(*layers), strength=1), torch.arange(400)
    finding = leak.trace(leak.served()[1:](tokens), tokens, forward=lambda m, x: m[1:](x))
    assert named_by_sum(finding) == ["bob"]


def test_a_recurrent_layer_runs_in_the_mode_that_a_gpu_needs_but_without_dropout(tmp_path):
    leak, inputs = Leak(tmp_path / "reg", Recurrent().eval(), strength=1), torch.randn(100, 4, 16)

    def forward(module, batch):
        assert module.layers.training
        return module(batch)

    assert named_by_sum(leak.trace(leak.served()(inputs), inputs, forward=forward)) == ["bob"]


def test_a_last_batch_of_one_may_be_squeezed_but_a_batch_must_not_be_pooled(tmp_path, monkeypatch):
    leak = Leak(tmp_path / "reg", network(outputs=1))
    monkeypatch.setattr(arrays, "_BATCH_VALUES", 64 * 399)
    outputs = leak.served()(leak.inputs)
    finding = leak.trace(outputs, forward=lambda module, x: module(x).squeeze())
    assert finding.readings[0].coverage.read == 400
    with pytest.raises(MalformedInput, match="for two inputs"):
        leak.trace(outputs, forward=lambda module, x: module(x).mean())


@pytest.mark.parametrize(
    "build", [Recurrent, lambda: nn.TransformerEncoderLayer(16, 2, batch_first=True)]
)
def test_fused_layers_are_not_taken_to_cost_nothing(build):
    module, inputs = build().eval(), torch.randn(1, 20, 16)
    assert refinement.affordable_steps(lambda: module(inputs).view(1, -1)[:, :1], 1) > 0
    assert refinement.affordable_steps(lambda: module(inputs).view(1, -1)[:, :1], 10**6) == 0


@pytest.mark.parametrize(("limit", "value"), [("_MOST_STEPS", 2), ("_MOST_NUMBERS", 1000)])
def test_a_judge_takes_no_more_steps_than_a_trace_may(leak, tmp_path, monkeypatch, limit, value):
    finding = leak.trace(leak.served()(leak.inputs[:100]))
    assert names(finding.accused) == ["bob"]
    leak.registry.evidence(finding.case, tmp_path / "evidence")
    monkeypatch.setattr(refinement, limit, value)
    with pytest.raises(InvalidEvidence, match="steps, not 3"):
        pytorch.judge_outputs(tmp_path / "evidence", leak.module, head=leak.registry.head())


def test_the_callers_lower_precision_is_set_aside_and_comes_back():
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # a newer setting, at odds with the older
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(KeyboardInterrupt), full_precision():  # noqa: PT012
            assert torch.get_float32_matmul_precision() == "highest"
            assert torch.backends.cudnn.rnn.fp32_precision == "ieee"
            raise KeyboardInterrupt
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cudnn.rnn.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("rows", [slice(1), [0] * 1000])
def test_a_site_of_another_size_than_its_tensor_reaches_no_kernel(leak, rows):
    """A judge takes the sites from evidence, and the kernels of references check no bounds."""
    carrier = leak.registry.get_release("v1").carrier("spread")
    carrier.sites = [replace(site, rows=site.rows[rows]) for site in carrier.sites]
    with pytest.raises(MalformedInput, match="size"), network_like(leak.module, carrier, "cpu"):
        pass


def test_a_reference_that_silences_the_module_does_not_end_the_search(tmp_path):
    """Heavy pruning of all layers removes the only weights that meet these inputs."""
    module = network()
    module[0].weight.data[:, :32] *= 0.1
    leak = Leak(tmp_path / "reg", module)
    leak.inputs[:, 32:] = 0
    copy = leak.copies["bob"]
    spared = {name: copy[name] for name in ("0.weight", "6.weight")}
    finding = leak.trace(leak.served({**attacks.pruned(copy, 0.7), **spared})(leak.inputs))
    assert finding.readings[0].coverage.notes == ("70% pruning of inner layers",)


@pytest.mark.parametrize("outputs", [1, 2])
def test_rows_of_few_numbers_are_fitted_on_more_inputs(tmp_path, outputs):
    """A few dozen of them often fit a wrong reference by luck, or as here a wrong scale."""
    leak = Leak(tmp_path / "reg", network(outputs=outputs), strength=1)
    answers = leak.served()(leak.inputs)
    answers[:20] *= 2
    finding = leak.trace(answers)
    assert finding.readings[0].coverage.fit > 0.95


def test_a_few_fuller_rows_do_not_cut_the_first_inputs_short(leak):
    logits = leak.served()(leak.inputs)
    answers = top(logits, 1)
    answers[-1] = logits[-1]
    answers[:20] *= 2
    assert leak.trace(answers).readings[0].coverage.fit > 0.95
