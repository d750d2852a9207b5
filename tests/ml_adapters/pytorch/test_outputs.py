"""The default mark is traced from what a copy of any module gives for any inputs."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import tracing
from ml_adapters import pytorch
from ml_adapters.pytorch.outputs import arrays, refinement
from ml_adapters.pytorch.outputs.reader import OutputReader
from tests.registries import names, seeded_registry
from tests.seeds import shifted
from tracing import attacks
from zkcred.arrays import as_model
from zkcred.errors import InvalidEvidence, MalformedInput, UnsupportedModel

CLASSES = 40


def network(seed=0, outputs=CLASSES):
    torch.manual_seed(shifted(seed))
    widths = [(64, 384), (384, 384), (384, 384), (384, outputs)]
    layers = [nn.Linear(*pair, bias=False) for pair in widths]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(
        *(part for layer in layers[:-1] for part in (layer, nn.Tanh())), layers[-1]
    )


class Leak:
    def __init__(self, path, module, strength=0.25):
        self.module, self.registry = module, seeded_registry(path)
        self.registry.enroll_many(["alice", "bob", "carol"])
        release = self.registry.release(module.state_dict(), name="v1", strength=strength)
        self.copies = {name: release.issue(name) for name in ("alice", "bob", "carol")}
        self.inputs = torch.randn(400, 64)

    def served(self, weights=None):
        suspect = deepcopy(self.module).requires_grad_(False)
        weights = self.copies["bob"] if weights is None else weights
        suspect.load_state_dict({name: pytorch.as_tensor(value) for name, value in weights.items()})
        return suspect

    def trace(self, outputs, inputs=None, module=None, **options):
        inputs = self.inputs[: len(outputs)] if inputs is None else inputs
        module = self.module if module is None else module
        return pytorch.trace_outputs(
            self.registry, module, inputs, outputs, release="v1", **options
        )


@pytest.fixture
def leak(tmp_path):
    return Leak(tmp_path / "reg", network())


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr(refinement, "_MOST_STEPS", 4)


def top(values, count):
    return values.where(values >= values.topk(count).values[:, -1:], torch.nan)


FORMS = {
    "logits": lambda z: z,
    "log-probabilities at a temperature": lambda z: (z / 0.7).log_softmax(1),
    "top 5 probabilities": lambda z: top(z.softmax(1), 5),
    "the top probability": lambda z: top(z.softmax(1), 1),
    "percentages": lambda z: 100 * z.softmax(1),
    "rounded probabilities": lambda z: z.softmax(1).round(decimals=4),
    "sigmoids": lambda z: z.sigmoid(),
    "unit vectors": lambda z: nn.functional.normalize(z),
    "logits with masked classes": lambda z: top(z, 10).nan_to_num(-1e9),
    "logits with a few wild rows": lambda z: (
        z + 50 * torch.randn_like(z) * (torch.rand(len(z), 1) < 0.05)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_numbers_names_the_owner(leak, form):
    finding = leak.trace(FORMS[form](leak.served()(leak.inputs)))
    assert [(each.name, each.basis) for each in finding.accused] == [("bob", "copy-or-answers")]
    assert finding.readings[0].coverage.fit > 0.98


def test_colluders_are_named_and_the_base_names_nobody(leak):
    pooled = attacks.average(list(leak.copies.values()))
    assert names(leak.trace(leak.served(pooled)(leak.inputs)).accused) == sorted(leak.copies)
    assert leak.trace(leak.module(leak.inputs)).verdict == "no-certified-evidence"


def test_the_modules_own_weights_play_no_part_and_stay_as_they_are(leak):
    """Were alice's copy taken for the base, her inverted mark would be in every residual."""
    alices = leak.served(leak.copies["alice"]).train()
    with torch.inference_mode():
        finding = leak.trace(leak.module(leak.inputs), module=alices)
    assert finding.verdict == "no-certified-evidence"
    assert alices.training
    assert all(np.array_equal(v, leak.copies["alice"][k]) for k, v in alices.state_dict().items())


def test_a_forward_that_uses_the_callers_own_weights_is_refused(leak):
    alices, outputs = leak.served(leak.copies["alice"]), leak.module(leak.inputs)
    with pytest.raises(MalformedInput, match="your own module's weights"):
        leak.trace(outputs, module=alices, forward=lambda module, x: module[2:](alices[:2](x)))


def test_another_forward_is_another_question(leak):
    outputs = leak.served()(leak.inputs)
    mistaken = leak.trace(outputs, forward=lambda module, x: module(x + 0.01))
    mended = leak.trace(outputs)
    assert mended.case != mistaken.case
    assert 0 < mended.readings[0].coverage.fit - mistaken.readings[0].coverage.fit < 5e-4


@pytest.mark.parametrize("refusal", [torch.nan, 0, -1e9])
def test_refusing_the_first_inputs_does_not_help_a_suspect(leak, refusal):
    outputs = leak.served()(leak.inputs)
    outputs[:50] = refusal
    assert names(leak.trace(outputs).accused) == ["bob"]


def test_answers_that_never_differ_are_an_error_and_not_a_verdict(leak):
    outputs = leak.served()(leak.inputs)
    for answers in (torch.full_like(outputs, 0.025), 0 * top(outputs, 1) + 0.5):
        with pytest.raises(MalformedInput, match="no two numbers"):
            leak.trace(answers)


def test_labels_at_ties_name_the_owner(leak):
    ties = pytorch.tied_inputs(leak.registry, leak.module, leak.inputs, release="v1", count=1500)
    labels = leak.served()(torch.from_numpy(ties)).argmax(1)
    labels[::10] = -1
    assert names(leak.trace(labels, ties).accused) == ["bob"]


@pytest.mark.parametrize(
    ("change", "reference"),
    [
        (lambda copy: attacks.quantised(copy, 4), "int4 rounding"),
        (lambda copy: attacks.pruned(copy, 0.7), "70% pruning"),
    ],
)
def test_a_changed_copy_is_read_against_the_base_changed_alike_and_judged(
    leak, tmp_path, change, reference
):
    finding = leak.trace(leak.served(change(leak.copies["bob"]))(leak.inputs))
    assert names(finding.accused) == ["bob"]
    assert finding.readings[0].coverage.notes == (reference,)
    leak.registry.evidence(finding.case, tmp_path / "evidence")
    head = leak.registry.head()
    ruling = pytorch.judge_outputs(tmp_path / "evidence", network(seed=9), head=head)
    assert names(ruling.accused) == ["bob"]
    with pytest.raises(InvalidEvidence, match="must be those of the case"):
        pytorch.judge_outputs(
            tmp_path / "evidence", leak.module, head=head, forward=lambda m, x: m(x.flip(1))
        )


def test_light_pruning_that_fits_worse_than_an_unfitting_base_does_not_end_the_search(
    leak, monkeypatch
):
    def unlucky(self, reference, try_one=OutputReader._try):
        candidate = try_one(self, reference)
        return replace(candidate, cost=np.inf) if reference.startswith("10%") else candidate

    monkeypatch.setattr(OutputReader, "_try", unlucky)
    finding = leak.trace(leak.served(attacks.pruned(leak.copies["bob"], 0.7))(leak.inputs))
    assert finding.readings[0].coverage.notes == ("70% pruning",)


def test_ties_follow_a_pruned_suspect(leak):
    suspect = leak.served(attacks.pruned(leak.copies["bob"], 0.7))
    options = {"release": "v1", "count": 2000, "labels": suspect(leak.inputs).argmax(1)}
    ties = pytorch.tied_inputs(leak.registry, leak.module, leak.inputs, **options)
    assert names(leak.trace(suspect(torch.from_numpy(ties)).argmax(1), ties).accused) == ["bob"]


def test_refinement_finds_what_one_pass_drowns_and_the_judge_takes_its_steps(tmp_path, monkeypatch):
    """Inputs with a large common part give J one direction that is far stronger than the rest."""
    monkeypatch.setattr(refinement, "_MOST_STEPS", 24)
    torch.manual_seed(shifted(0))
    layers = [nn.Linear(*pair) for pair in [(256, 512), (512, 512), (512, 6)]]
    leak = Leak(tmp_path / "reg", nn.Sequential(*layers))
    inputs = torch.randn(400, 256) + 3
    outputs = leak.served()(inputs)
    with monkeypatch.context() as patch:
        patch.setattr(refinement, "_OPERATIONS", 0)
        assert not leak.trace(outputs, inputs, budget="9.9e-7").accused
    finding = leak.trace(outputs, inputs)
    assert names(finding.accused) == ["bob"]

    monkeypatch.setattr(refinement, "_OPERATIONS", 0)
    leak.registry.evidence(finding.case, tmp_path / "evidence")
    ruling = pytorch.judge_outputs(tmp_path / "evidence", leak.module, head=leak.registry.head())
    assert names(ruling.accused) == ["bob"]


def test_a_single_output_is_enough(tmp_path):
    leak = Leak(tmp_path / "reg", network(outputs=1))
    inputs = torch.randn(3000, 64)
    assert names(leak.trace(leak.served()(inputs)[:, 0].sigmoid(), inputs).accused) == ["bob"]


def test_a_wrapper_with_keywords_and_a_sequence_of_outputs_is_traced(leak):
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, left, right):
            return {"logits": self.inner(torch.cat([left, right], -1))}

    inputs = dict(zip(["left", "right"], leak.inputs.view(40, 10, 64).chunk(2, -1), strict=True))
    outputs = Wrapper(leak.served())(**inputs)["logits"]
    assert names(leak.trace(outputs, inputs, Wrapper(leak.module)).accused) == ["bob"]


def test_the_size_of_a_batch_does_not_change_the_score(leak, tmp_path, monkeypatch):
    outputs = leak.served()(leak.inputs)
    whole = leak.trace(outputs)
    assert leak.trace(outputs).case == whole.case
    monkeypatch.setattr(arrays, "_BATCH_VALUES", 64 * 7)
    in_parts = leak.trace(outputs, budget="9.9e-7")
    assert in_parts.case != whole.case
    assert in_parts.accused[0].score == pytest.approx(whole.accused[0].score, rel=0.01)


def test_answers_that_do_not_fit_are_an_error_and_cost_nothing(leak):
    left, outputs = leak.registry.budget_left(), leak.served()(leak.inputs)
    for wrong in (outputs.flip(0), outputs.flip(0).argmax(1), network(seed=3)(leak.inputs)):
        with pytest.raises(UnsupportedModel, match=r"do not fit.*order"):
            leak.trace(wrong)
    assert leak.registry.budget_left() == left


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ((5, 64), np.zeros((4, CLASSES)), "each input needs its output"),
        ((0, 64), np.zeros((0, CLASSES)), "each input needs its output"),
        ((5, 64), np.zeros((5, 7)), "put NaN"),
        ((5, 63), np.zeros((5, CLASSES)), "does not take these inputs"),
        ((5, 64), np.full(5, CLASSES), "a label is a whole number"),
        ((5, 64), np.full(5, -1), "all gaps"),
        ((5, 64), np.full((5, CLASSES), np.nan), "all gaps"),
    ],
)
def test_malformed_arrays_are_refused_with_the_cause(leak, inputs, outputs, words):
    with pytest.raises(MalformedInput, match=words):
        leak.trace(outputs, torch.randn(inputs))


def test_a_module_of_another_shape_or_without_gradients_is_refused(leak):
    outputs = leak.served()(leak.inputs)
    with pytest.raises(UnsupportedModel, match="does not fit"):
        leak.trace(outputs, module=network(outputs=3))
    with pytest.raises(UnsupportedModel, match="no gradient"):
        leak.trace(outputs, forward=lambda module, x: module(x).detach())
    other = deepcopy(leak.module)
    with pytest.raises(UnsupportedModel, match="no gradient"):
        leak.trace(outputs, forward=lambda _, x: other(x))


def test_a_pretrained_class_gets_the_base_through_its_own_loader(tmp_path):
    import transformers

    torch.manual_seed(shifted(0))
    config = transformers.GPT2Config(n_embd=96, n_layer=2, n_head=4, vocab_size=100)
    module = transformers.GPT2LMHeadModel(config).eval()
    registry = seeded_registry(tmp_path / "reg")
    registry.enroll_many(["alice", "bob"])
    release = registry.release(
        as_model(module.transformer.state_dict()), name="v1"
    )  # no prefix, no head
    copy = {name: pytorch.as_tensor(value) for name, value in release.issue("alice").items()}
    module.transformer.load_state_dict(copy)
    tokens = torch.randint(100, (4, 16))
    finding = pytorch.trace_outputs(registry, module, tokens, module(tokens).logits, release="v1")
    assert finding.verdict == tracing.Verdict.ATTRIBUTE
    assert names(finding.accused) == ["alice"]

    wrapper = nn.Sequential(module)  # PEFT's and those of `torch.compile` hand on attributes
    wrapper.from_pretrained, wrapper.config_class = module.from_pretrained, module.config_class
    again = pytorch.trace_outputs(registry, wrapper, tokens, module(tokens).logits, release="v1")
    assert again.case == finding.case
