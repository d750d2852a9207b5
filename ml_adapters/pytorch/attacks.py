"""Attacks that train. Each takes modules, leaves them untouched, and returns the attacker's."""

from typing import Any

import torch
from torch import Tensor, nn

from ml_adapters.pytorch.classifier import Classifier, norm_layers
from ml_adapters.pytorch.students import divergence, teach
from ml_adapters.pytorch.training import Device, workbench
from zkcred.errors import UnsupportedModel

_NOISE_INPUTS = 4096


def fine_tune(
    module: nn.Module,
    inputs: Any,
    labels: Any,
    *,
    epochs: float = 3,
    rate: float = 1e-3,
    new_head: bool = False,
    device: Device = None,
    seed: int = 0,
) -> nn.Module:
    """Train on true labels with Adam, perhaps after replacing the head."""
    with workbench(module, device=device, seed=seed) as bench:
        model = Classifier.of(bench, inputs)
        x, y = bench.tensor(inputs), bench.tensor(labels).long()
        if new_head:
            model.layer.reset_parameters()

        def loss(batch: Tensor) -> Tensor:
            return nn.functional.cross_entropy(model.logits(x[batch]), y[batch])

        return teach(bench, bench.module, loss, len(x), epochs, rate, "Fine-tuning")


def distil(
    teacher: nn.Module,
    student: nn.Module,
    inputs: Any,
    *,
    temperature: float = 2,
    epochs: float = 20,
    rate: float = 3e-3,
    device: Device = None,
    seed: int = 0,
) -> nn.Module:
    """Train `student` on the teacher's logits or, at a temperature of 0, on its top labels."""
    with workbench(teacher, device=device) as bench:
        targets = bench.run(inputs, Classifier.of(bench, inputs).logits)
    with workbench(student, device=bench.device, seed=seed) as bench:
        model, x = Classifier.of(bench, inputs), bench.tensor(inputs)

        def loss(batch: Tensor) -> Tensor:
            return divergence(model.logits(x[batch]), targets[batch], temperature)

        return teach(bench, bench.module, loss, len(x), epochs, rate, "Distilling")


def match_features(
    teacher: nn.Module,
    student: nn.Module,
    inputs: Any,
    *,
    isometry: bool = False,
    epochs: float = 20,
    rate: float = 3e-3,
    device: Device = None,
    seed: int = 0,
) -> nn.Module:
    """Train `student` on the teacher's logits and features, or on a random `isometry` of those."""
    with workbench(teacher, device=device) as bench:
        features, logits = map(bench.tensor, Classifier.of(bench, inputs).observe(bench, inputs))
    with workbench(student, device=bench.device, seed=seed) as bench:
        model, x = Classifier.of(bench, inputs), bench.tensor(inputs)
        width, variance = features.shape[1], features.var(0).mean()
        if model.layer.in_features != width:
            raise UnsupportedModel(f"to match features, the student's head needs {width} inputs")
        if isometry:  # of all isometries, a ReLU's outputs can follow only a permutation
            features = features[:, torch.randperm(width)]

        def loss(batch: Tensor) -> Tensor:
            found, scores = model.both(x[batch])
            distance = nn.functional.mse_loss(found, features[batch]) / variance
            return distance + divergence(scores, logits[batch], 1) / 4

        return teach(bench, bench.module, loss, len(x), epochs, rate, "Matching")


def retune_batch_norm(
    module: nn.Module,
    shape: tuple[int, ...],
    *,
    epochs: float = 10,
    device: Device = None,
    seed: int = 0,
) -> nn.Module:
    """Reset BatchNorm's scales and shifts, and relearn them without data.

    The teacher is the module as it was, on standard noise of the inputs' `shape`.
    """
    with workbench(module, device=device, seed=seed) as bench:
        if not (layers := norm_layers(bench.module).values()):
            raise UnsupportedModel("the module has no BatchNorm layer to reset")
        noise = torch.randn(_NOISE_INPUTS, *shape, device=bench.device)
        model = Classifier.of(bench, noise)
        targets = bench.run(noise, model.logits)
        for layer in layers:
            nn.init.ones_(layer.weight)
            nn.init.zeros_(layer.bias)

        def loss() -> Tensor:
            batch = bench.draw(_NOISE_INPUTS, 128)
            return nn.functional.mse_loss(model.logits(noise[batch]), targets[batch])

        tuned = [parameter for layer in layers for parameter in layer.parameters()]
        steps = round(epochs * _NOISE_INPUTS / 128)
        bench.minimise(loss, tuned, steps=steps, rate=1e-2, description="Retuning BatchNorm")
        return bench.module
