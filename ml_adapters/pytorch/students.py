"""Distillation, and the reference students that show what distilling alone does to a model."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.training import Workbench, placed

BATCH = 128

_EPOCHS = 16
_MOST_STEPS = 2000
_RATE = 3e-3
_TEMPERATURES = (2.0, 1.0, 4.0)  # which cycle against two or three architectures
_SIDE = {1: 1024, 2: 32, 3: 16}  # by the number of axes: larger inputs are averaged down to this


def teach(
    bench: Workbench,
    student: nn.Module,
    loss: Callable[[Tensor], Tensor],
    count: int,
    epochs: float,
    rate: float,
    description: str,
) -> nn.Module:
    """Train every weight of `student` on `loss(indices)`, over `count` examples, and return it."""
    student.train()
    bench.minimise(
        lambda: loss(bench.draw(count, BATCH)),
        student.parameters(),
        steps=math.ceil(epochs * count / BATCH),
        rate=rate,
        description=description,
    )
    return student.eval()


def divergence(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Hinton's loss on the teacher's logits; at a temperature of 0, its top labels alone count."""
    if not temperature:
        return nn.functional.cross_entropy(logits, teacher.argmax(1))
    targets = (teacher / temperature).softmax(1)
    return temperature**2 * nn.functional.cross_entropy(logits / temperature, targets)


def reference_students(
    bench: Workbench, base: Classifier, inputs: Tensor, count: int
) -> list[Classifier]:
    """Distil the unmarked `base` into a convolutional network, its own architecture and an MLP."""
    targets = bench.run(inputs, base.logits)
    shape, classes = tuple(inputs.shape[1:]), targets.shape[1]
    builders = [lambda: replace(base, module=reinitialised(base.module))]
    if inputs.is_floating_point():
        builders.append(lambda: _perceptron(shape, classes))
        if len(shape) - 1 in _SIDE and min(shape[1:]) >= 4:
            builders.insert(0, lambda: _convolutional(shape, classes))

    def distilled(number: int) -> Classifier:
        student = builders[number % len(builders)]()
        temperature = _TEMPERATURES[(number + number // len(builders)) % len(_TEMPERATURES)]
        teach(
            bench,
            placed(student.module, bench.device),
            lambda batch: divergence(student.logits(inputs[batch]), targets[batch], temperature),
            len(inputs),
            epochs=min(_EPOCHS, _MOST_STEPS * BATCH / len(inputs)),
            rate=_RATE,
            description=f"Distilling reference student {number + 1} of {count}",
        )
        return student

    return [distilled(number) for number in range(count)]


def reinitialised(module: nn.Module) -> nn.Module:
    """A copy of `module` in which every layer that knows how has drawn new weights."""
    module = copy.deepcopy(module)
    for layer in module.modules():
        for method in ("reset_parameters", "_reset_parameters"):  # the second is attention's
            if hasattr(layer, method):
                getattr(layer, method)()
    return module


def _convolutional(shape: tuple[int, ...], classes: int) -> Classifier:
    axes = len(shape) - 1
    convolution, norm, pool = (
        getattr(nn, f"{layer}{axes}d") for layer in ("Conv", "BatchNorm", "MaxPool")
    )
    shrink, (channels, *sides) = _shrunk(shape)
    layers = [shrink]
    for width in (16, 32):
        layers += [convolution(channels, width, 3, padding=1), pool(2), norm(width), nn.ReLU()]
        channels, sides = width, [side // 2 for side in sides]
    return _topped(layers, channels * math.prod(sides), classes)


def _perceptron(shape: tuple[int, ...], classes: int) -> Classifier:
    shrink, shape = _shrunk(shape)
    size = math.prod(shape)
    layers = [shrink, nn.Flatten(), nn.BatchNorm1d(size), nn.Linear(size, 256), nn.ReLU()]
    return _topped(layers, 256, classes)


def _shrunk(shape: tuple[int, ...]) -> tuple[nn.Module, tuple[int, ...]]:
    axes = len(shape) - 1
    if axes not in _SIDE or max(shape[1:]) <= _SIDE[axes]:
        return nn.Identity(), shape
    sides = tuple(min(side, _SIDE[axes]) for side in shape[1:])
    return getattr(nn, f"AdaptiveAvgPool{axes}d")(sides), (shape[0], *sides)


def _topped(layers: list[nn.Module], size: int, classes: int) -> Classifier:
    top = [nn.Flatten(), nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, classes)]
    return Classifier(nn.Sequential(*layers, *top), None)
