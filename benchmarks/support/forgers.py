"""A recipient who moves its own copy towards another's, knowing only that other's answers.

J is the Jacobian of the observed outputs in the forger's copy, and r is how the answers differ from
that copy's. `layers` maps each marked matrix's name to its module: the survey is no secret.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Matrices: TypeAlias = dict[str, Tensor]


def transposed_product(layers: Mapping[str, nn.Module], outputs: Tensor, r: Tensor) -> Matrices:
    """J^T r. The graph of `outputs` is kept, for further products."""
    weights = [layer.weight for layer in layers.values()]
    gradients = torch.autograd.grad(outputs, weights, r, retain_graph=True)
    return dict(zip(layers, gradients, strict=True))


class Whitener:
    """Divides out the second moments of each layer's inputs, and of its outputs' gradients.

    With both, it is K-FAC's estimate of the inverse of J^T J (Martens and Grosse, 2015).
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], run: Callable[[Any], Tensor], batches: Sequence[Any]
    ) -> None:
        self.layers, seen = layers, {}

        def remember(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            seen[layer] = inputs[0].detach(), output

        hooks = [layer.register_forward_hook(remember) for layer in layers.values()]
        inputs, outputs = dict.fromkeys(layers, 0), dict.fromkeys(layers, 0)
        for batch in batches:
            observed = run(batch)
            produced = [seen[layer][1] for layer in layers.values()]
            gradients = torch.autograd.grad(observed, produced, torch.randn_like(observed))
            for (name, layer), gradient in zip(layers.items(), gradients, strict=True):
                inputs[name] += _moments(seen[layer][0])
                outputs[name] += _moments(gradient)
        for hook in hooks:
            hook.remove()
        self.inputs = {name: _inverse(moments, 0.03) for name, moments in inputs.items()}
        self.outputs = {name: _inverse(moments, 0.1) for name, moments in outputs.items()}

    def of_inputs(self, steps: Matrices) -> Matrices:
        return {name: self._input_side(name, step) for name, step in steps.items()}

    def of_both(self, steps: Matrices) -> Matrices:
        steps = self.of_inputs(steps)
        return {name: self._output_side(name, step) for name, step in steps.items()}

    def _input_side(self, name: str, step: Tensor) -> Tensor:
        # GPT-2's matrices have the inputs first, and torch's own have them last.
        last = isinstance(self.layers[name], nn.Linear)
        return step @ self.inputs[name] if last else self.inputs[name] @ step

    def _output_side(self, name: str, step: Tensor) -> Tensor:
        first = isinstance(self.layers[name], nn.Linear)
        return self.outputs[name] @ step if first else step @ self.outputs[name]


def _moments(vectors: Tensor) -> Tensor:
    rows = vectors.flatten(0, -2)
    return rows.T @ rows / len(rows)


def _inverse(moments: Tensor, damping: float) -> Tensor:
    damped = moments + damping * moments.diagonal().mean() * torch.eye(len(moments))
    return torch.cholesky_inverse(torch.linalg.cholesky(damped))


def conjugate_gradients(whitener: Whitener, outputs: Tensor, r: Tensor, steps: int) -> Matrices:
    """Approach the smallest change of the weights, once whitened, for which J times it is r."""
    layers = whitener.layers
    # J^T is linear, so differentiating J^T u by u gives products with J.
    u = torch.zeros_like(outputs, requires_grad=True)
    weights = [layer.weight for layer in layers.values()]
    pulled_back = torch.autograd.grad(outputs, weights, u, create_graph=True)
    change = {name: torch.zeros_like(layer.weight) for name, layer in layers.items()}
    direction, previous = {name: zero.clone() for name, zero in change.items()}, 1.0
    for _ in range(steps):
        gradient = transposed_product(layers, outputs, r)
        whitened = whitener.of_both(gradient)
        size = sum(float((gradient[name] * whitened[name]).sum()) for name in layers)
        direction = {name: whitened[name] + size / previous * direction[name] for name in layers}
        (moved,) = torch.autograd.grad(pulled_back, u, list(direction.values()), retain_graph=True)
        length, previous = size / float(moved.square().sum()), size
        change = {name: change[name] + length * direction[name] for name in layers}
        r = r - length * moved
    return change


def least_squares(
    network: nn.Module,
    layers: Mapping[str, nn.Module],
    inputs: Tensor,
    answers: Tensor,
    rate: float,
) -> Iterator[None]:
    """Train `network` to give `answers`, by whitened gradients. It yields after every epoch."""
    whitener = Whitener(layers, network, [inputs[:8000]])
    optimiser = torch.optim.SGD([layer.weight for layer in layers.values()], rate, momentum=0.9)
    while True:
        for batch in torch.randperm(len(inputs)).split(500):
            outputs = network(inputs[batch])
            errors = (outputs.detach() - answers[batch]) / len(batch)
            for name, step in whitener.of_both(transposed_product(layers, outputs, errors)).items():
                layers[name].weight.grad = step
            optimiser.step()
        yield


def levelled(step: Tensor) -> Tensor:
    """Give every row and column a mean square of 1, so that the reader discounts none of them."""
    for axis in (0, 1, 0, 1):
        step = step / step.square().mean(axis, keepdim=True).sqrt().clamp(min=1e-30)
    return step
