import threading

import numpy as np
import pytest
import torch
from torch import nn

from ml_adapters.pytorch import training
from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.cost import CostMeter
from ml_adapters.pytorch.training import workbench
from tests.ml_adapters.pytorch import blobs
from zkcred.errors import MalformedInput, UnsupportedModel

X = blobs.OPERATOR[:256]


def fitted(bench):
    """Train the bench's module to answer 1, and return its mean squared error."""
    x = bench.tensor(X)

    def loss():
        return (bench.module(x[bench.draw(len(x), 64)]).float() - 1).square().mean()

    bench.minimise(loss, bench.module.parameters(), steps=60, rate=0.02, description="Fitting")
    return float((bench.run(X) - 1).square().mean())


def test_training_leaves_the_module_its_modes_and_the_random_state_alone():
    module = blobs.network(8, norm=True).train()
    module[1].eval()
    module[0].weight.requires_grad_(False)
    weights, state = {k: v.clone() for k, v in module.state_dict().items()}, torch.get_rng_state()
    with workbench(module) as bench:
        assert fitted(bench) < 0.1
    torch.testing.assert_close(dict(module.state_dict()), weights, rtol=0, atol=0)
    assert [layer.training for layer in module] == [True, False, True, True]
    assert not module[0].weight.requires_grad
    assert all(parameter.grad is None for parameter in module.parameters())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_reach_in(mode):
    with workbench(blobs.network(8)) as bench:
        expected = fitted(bench)
    with mode(), workbench(blobs.network(8)) as bench:
        assert fitted(bench) == expected


def test_mixed_precision_sees_each_steps_weights(monkeypatch):
    monkeypatch.setattr(training, "_MIXED_PRECISION", ("cpu",))
    module, dtypes = blobs.network(8), set()
    module.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    with workbench(module) as bench:
        assert fitted(bench) < 0.1
    assert dtypes == {torch.bfloat16, torch.float32}


def test_a_bfloat16_module_is_trained_in_float32_and_returned_as_it_came():
    with workbench(blobs.network(8, norm=True).bfloat16()) as bench:
        assert fitted(bench) < 0.1
        assert {array.dtype.name for array in bench.state().values()} == {"bfloat16", "int64"}


def test_what_cannot_be_worked_on_is_refused_in_one_line():
    locked = blobs.network(8)
    locked.lock = threading.Lock()
    cases = [
        (UnsupportedModel, "deepcopy", lambda: workbench(locked)),
        (
            MalformedInput,
            "cannot use the device",
            lambda: workbench(blobs.network(8), device="cuda:99"),
        ),
        (MalformedInput, "not a OrderedDict", lambda: workbench(blobs.network(8).state_dict())),
        (UnsupportedModel, "'0.weight'", lambda: workbench(blobs.network(8), {})),
    ]
    for error, message, enter in cases:
        with pytest.raises(error, match=message) as raised, enter():
            pass
        assert "\n" not in str(raised.value)


class Wrapped(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.spare, self.finish = blobs.network(8), nn.Linear(blobs.WIDTH, 10), finish

    def forward(self, x):
        scores = self.finish(self.body(x))
        self.spare(x)  # an auxiliary head, which runs last
        return scores


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: (z, None),
        lambda z: {"logits": z},
    ],
)
def test_the_head_is_found_behind_a_softmax_or_in_a_container(finish):
    with workbench(Wrapped(finish)) as bench:
        model = Classifier.of(bench, X)
        features, logits = model.observe(bench, X)
    assert model.tensor_name("weight") == "body.2.weight"
    assert features.shape == (256, 8)
    np.testing.assert_allclose(logits, blobs.logits(blobs.network(8), X), atol=1e-5)


def test_a_module_that_rescales_its_logits_has_no_head_to_mark():
    with workbench(Wrapped(lambda z: z * 3)) as bench:
        assert Classifier.of(bench, X).head is None


def test_the_yardstick_matches_the_true_loss_of_a_calibrated_model_and_of_a_timid_one():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (100_000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    copy = logits + rng.normal(0, 1, logits.shape)
    accuracy = np.mean(logits.argmax(1) == labels)
    lost = accuracy - np.mean(copy.argmax(1) == labels)
    assert CostMeter.from_confidence(logits).cost(copy) == pytest.approx(lost, rel=0.1)
    assert CostMeter.from_confidence(logits / 10).cost(copy) < lost / 3
    assert CostMeter.from_confidence(logits / 10, accuracy).cost(copy) == pytest.approx(
        lost, rel=0.1
    )
