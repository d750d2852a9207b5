"""Trace the default mark from what any differentiable module's copy gives for any inputs."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

import tracing
from ml_adapters.pytorch.outputs.network import network_like
from ml_adapters.pytorch.outputs.reader import OutputReader
from ml_adapters.pytorch.outputs.residuals import Batch
from ml_adapters.pytorch.training import Device, as_tensor
from tracing.budget import BudgetLike
from tracing.carriers.interface import Carrier, Readout
from tracing.progress import track
from tracing.records.suspects import Transcript, answers_model
from zkcred.arrays import Array, Model, as_array
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

# Gives a module's outputs for a batch of inputs: a tensor, or a dict of them.
Forward: TypeAlias = Callable[[nn.Module, Any], Any]

_INPUTS = "inputs/"
_BATCH_VALUES = 1 << 20  # of input, or of output, at a time
_BATCH_TOKENS = 512  # if the inputs are whole numbers, each of which becomes a wide vector
_FIRST_ROWS = {"numbers": 32, "labels": 2048}  # that the comparison is fitted on
_LIKELY_CAUSE = (
    "check the module, the inputs' preprocessing and order, and the order of the classes"
)


def trace_outputs(
    registry: tracing.Registry,
    module: nn.Module,
    inputs: Any,
    outputs: Any,
    *,
    release: str,
    forward: Forward | None = None,
    budget: BudgetLike | None = None,
    device: Device = None,
) -> tracing.Finding:
    """Trace a suspect that gave `outputs` for `inputs`. `module` gives only the architecture.

    `inputs` is an array, or a dict of arrays for the module's keywords. `outputs` are logits,
    probabilities or embeddings in the shape of the module's own, with NaN for what the suspect
    left out. Without the last axis they are top labels, with -1 or NaN for a gap.
    """
    named = inputs if isinstance(inputs, Mapping) else {"": inputs}
    stored = {_INPUTS + key: as_array(value, "`inputs`") for key, value in named.items()}
    stored |= answers_model(outputs)
    read = _ArrayPass(module, forward or _call, device)
    transcript = Transcript(release, stored, read, _LIKELY_CAUSE)
    return registry.trace(answers=transcript, budget=budget)


def judge_outputs(
    path: PathLike,
    module: nn.Module,
    *,
    head: str,
    forward: Forward | None = None,
    device: Device = None,
) -> tracing.Judgement:
    """`tracing.judge` for a case of `trace_outputs`, whose evidence holds inputs and outputs."""
    return tracing.judge(path, head=head, rerun=_ArrayPass(module, forward or _call, device))


def _call(module: nn.Module, inputs: Any) -> Any:
    return module(**inputs) if isinstance(inputs, dict) else module(inputs)


@dataclass(frozen=True)
class _ArrayPass:
    module: nn.Module
    forward: Forward
    device: Device

    def __call__(self, carrier: Carrier, stored: Model, notes: tuple[str, ...] | None) -> Readout:
        inputs = {k.removeprefix(_INPUTS): stored[k] for k in stored if k.startswith(_INPUTS)}
        if not inputs or "answers" not in stored:
            raise MalformedInput("these are not inputs and outputs of `trace_outputs`")
        answers = stored["answers"]
        counts = {array.shape[:1] for array in (answers, *inputs.values())}
        if len(counts) > 1 or counts & {(), (0,)}:
            shapes = ", ".join(str(array.shape) for array in inputs.values())
            raise MalformedInput(
                f"each input needs its output, but the inputs have the shape {shapes} and the "
                f"outputs {answers.shape}"
            )
        with network_like(self.module, carrier, self.device) as network:
            batches = _Batches(self.forward, inputs, answers, network.module, network.device)
            reader = OutputReader(network, batches.first(), notes)
            for start in track(range(0, len(answers), batches.size), "Reading outputs"):
                reader.add(batches.of(slice(start, start + batches.size)))
            return reader.readout("outputs", len(answers) * batches.rows_each)


class _Batches:
    """Cuts the arrays into batches, after one trial run has shown what the answers are."""

    def __init__(
        self,
        forward: Forward,
        inputs: Mapping[str, Array],
        answers: Array,
        module: nn.Module,
        device: torch.device,
    ) -> None:
        self._forward, self._inputs, self._device = forward, inputs, device
        try:
            with torch.no_grad():
                shape = tuple(self._outputs(slice(2), module).shape[1:])
        except (RuntimeError, TypeError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            raise MalformedInput(f"the module does not take these inputs: {cause}") from error
        self._width, self.rows_each = shape[-1], math.prod(shape[:-1])
        self._answers, self._kind = answers, _kind_of(answers, shape)
        sizes = [_BATCH_VALUES // math.prod(shape)]
        for array in inputs.values():
            most = _BATCH_TOKENS if array.dtype.kind in "iu" else _BATCH_VALUES
            sizes.append(most // max(array[0].size, 1))
        self.size = min(max(min(sizes), 1), 1024)

    def first(self) -> list[Batch]:
        count = min(-(-_FIRST_ROWS[self._kind] // self.rows_each), len(self._answers))
        starts = range(0, count, self.size)
        return [self.of(slice(start, min(start + self.size, count))) for start in starts]

    def of(self, part: slice) -> Batch:
        run, answers = partial(self._rows, part), as_tensor(self._answers[part]).to(self._device)
        if self._kind == "labels":
            return Batch(run, choices=answers.nan_to_num(-1).long().ravel())
        return Batch(run, answers.float().view(-1, self._width))

    def _rows(self, part: slice, module: nn.Module) -> Tensor:
        return self._outputs(part, module).reshape(-1, self._width)

    def _outputs(self, part: slice, module: nn.Module) -> Tensor:
        tensors = {}
        for key, array in self._inputs.items():
            tensor = as_tensor(array[part]).to(self._device)
            tensors[key] = tensor.float() if tensor.is_floating_point() else tensor
        outputs = next(_tensors_in(self._forward(module, tensors.get("", tensors))), None)
        if outputs is None or not outputs.ndim:
            raise MalformedInput("the module gives no tensor of outputs; say which with `forward`")
        return outputs[:, None] if outputs.ndim == 1 else outputs


def _tensors_in(result: Any) -> Iterator[Tensor]:
    """The logits, if they are named, and then any other tensors of floats."""
    if isinstance(result, Mapping):
        result = [result.get("logits"), *result.values()]
    for each in result if isinstance(result, list | tuple) else [result]:
        if isinstance(each, Tensor) and each.is_floating_point():
            yield each


def _kind_of(answers: Array, shape: tuple[int, ...]) -> str:
    """Whether the answers are "numbers" or "labels", for outputs of this shape."""
    values, classes = answers[~np.isnan(answers)], max(shape[-1], 2)
    is_label = np.isin(values, np.arange(-1, classes))
    if shape[-1] == 1 and answers.shape[1:] in (shape, shape[:-1]):
        return "labels" if is_label.all() else "numbers"
    if answers.shape[1:] == shape:
        return "numbers"
    if answers.shape[1:] not in (shape[:-1], (*shape[:-1], 1)):
        raise MalformedInput(
            f"the module gives {shape} for each input, and the outputs have {answers.shape[1:]}; "
            "put NaN for what the suspect left out, or say what it gives with `forward`"
        )
    if not is_label.all():
        raise MalformedInput(
            f"an output is {values[~is_label][0]:g}, but a label is a whole number from 0 to "
            f"{classes - 1}; count classes from 0, and give -1 for a gap"
        )
    return "labels"
