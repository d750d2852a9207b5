"""Cut arrays of inputs and of a suspect's outputs into batches."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ml_adapters.pytorch.outputs.network import Network
from ml_adapters.pytorch.outputs.own_weights import weights_unused
from ml_adapters.pytorch.outputs.residuals import Batch, given_numbers
from ml_adapters.pytorch.training import as_tensor
from tracing.progress import track
from tracing.records.suspects import answers_model
from zkcred.arrays import Array, Model, as_array
from zkcred.errors import MalformedInput

# Gives a module's outputs for a batch of inputs: a tensor, or a dict of them.
Forward: TypeAlias = Callable[[nn.Module, Any], Any]

_INPUTS = "inputs/"
_BATCH_VALUES = 1 << 20  # of input, or of output, at a time
_BATCH_TOKENS = 512  # if the inputs are whole numbers, each of which becomes a wide vector
_FIRST_ROWS = {"numbers": 32, "labels": 2048}  # that the comparison is fitted on
_FIRST_SCANT_ROWS = 256  # of one or two numbers; fewer would often fit a wrong reference by luck
_OTHER_GAPS = (
    "; a number 1e6 or more from zero is a gap, as is a row with no two numbers that differ"
)


def stored_arrays(inputs: Any, outputs: Any) -> Model:
    named = inputs if isinstance(inputs, Mapping) else {"": inputs}
    stored = {_INPUTS + key: as_array(value, "`inputs`") for key, value in named.items()}
    return stored | answers_model(outputs)


def _split(stored: Model) -> tuple[dict[str, Array], Array]:
    inputs = {key.removeprefix(_INPUTS): stored[key] for key in stored if key.startswith(_INPUTS)}
    if not inputs or "answers" not in stored:
        raise MalformedInput(
            "these are not a module's inputs and outputs; for a case on an API, use `zkcred judge`"
        )
    answers = stored["answers"]
    counts = {array.shape[:1] for array in (answers, *inputs.values())}
    if len(counts) > 1 or counts & {(), (0,)}:
        shapes = ", ".join(str(array.shape) for array in inputs.values())
        raise MalformedInput(
            f"each input needs its output, but the inputs have the shape {shapes} and the "
            f"outputs {answers.shape}"
        )
    return inputs, answers


def _call(module: nn.Module, inputs: Any) -> Any:
    return module(**inputs) if isinstance(inputs, dict) else module(inputs)


class ArrayBatches:
    """Cuts the arrays into batches, after one trial run has shown what the answers are.

    `own` is the caller's module, whose architecture the `network` has.
    """

    def __init__(
        self, stored: Model, forward: Forward | None, network: Network, own: nn.Module
    ) -> None:
        inputs, answers = _split(stored)
        self._forward, self._inputs, self._device = forward or _call, inputs, network.device
        try:
            with torch.no_grad(), weights_unused(own):
                trial = self._outputs(slice(2), network.module)
        except (RuntimeError, TypeError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            raise MalformedInput(f"the module does not take these inputs: {cause}") from error
        if len(answers) > 1 and len(trial) != 2:
            raise MalformedInput(
                f"the module gives {tuple(trial.shape)} for two inputs; use `forward` to give "
                "each input's outputs along the first axis"
            )
        shape = tuple(trial.shape[1:])
        self._width, self._rows_each = shape[-1], math.prod(shape[:-1])
        self._answers, self._kind = answers, _kind_of(answers, shape)
        sizes = [_BATCH_VALUES // math.prod(shape)]
        for array in inputs.values():
            most = _BATCH_TOKENS if array.dtype.kind in "iu" else _BATCH_VALUES
            sizes.append(most // max(array[0].size, 1))
        self._size = min(max(min(sizes), 1), 1024)

    def first(self) -> list[Batch]:
        """The first inputs that have an answer, since a suspect may have refused some."""
        counts = self._count_answers()
        answered = np.flatnonzero(counts)
        if not len(answered):
            others = _OTHER_GAPS if self._kind == "numbers" else ""
            raise MalformedInput(f"the outputs are all gaps, so nothing was traced{others}")
        rows = _FIRST_ROWS[self._kind]
        if np.median(counts[answered]) <= 2 * self._rows_each:
            rows = max(rows, _FIRST_SCANT_ROWS)
        chosen = answered[: math.ceil(rows / self._rows_each)]
        starts = range(0, len(chosen), self._size)
        return [self._of(chosen[start : start + self._size]) for start in starts]

    def _count_answers(self) -> Array:
        """For each input, the labels or numbers that are not gaps."""
        counts = []
        for start in range(0, len(self._answers), self._size):
            batch = self._of(slice(start, start + self._size))
            given = given_numbers(batch).isfinite() if batch.choices is None else batch.choices >= 0
            counts.append(given.reshape(-1, self._rows_each, given[0].numel()).sum((1, 2)))
        return torch.cat(counts).cpu().numpy()

    def every(self) -> Iterator[Batch]:
        starts = track(range(0, len(self._answers), self._size), "Reading outputs")
        return (self._of(slice(start, start + self._size)) for start in starts)

    @property
    def rows(self) -> int:
        return len(self._answers) * self._rows_each

    @property
    def numbers(self) -> int:
        return self.rows * self._width

    def _of(self, part: slice | Array) -> Batch:
        run, answers = partial(self._rows, part), as_tensor(self._answers[part]).to(self._device)
        if self._kind == "labels":
            return Batch(run, choices=answers.nan_to_num(-1).long().ravel())
        return Batch(run, answers.float().view(-1, self._width))

    def _rows(self, part: slice | Array, module: nn.Module) -> Tensor:
        return self._outputs(part, module).reshape(-1, self._width)

    def _outputs(self, part: slice | Array, module: nn.Module) -> Tensor:
        tensors = {}
        for key, array in self._inputs.items():
            tensor = as_tensor(array[part]).to(self._device)
            tensors[key] = tensor.float() if tensor.is_floating_point() else tensor
        outputs = next(_tensors_in(self._forward(module, tensors.get("", tensors))), None)
        if outputs is None:
            raise MalformedInput("the module gives no tensor of outputs; say which with `forward`")
        # A single output for each input has no axis, and `squeeze` leaves a batch of one none.
        return outputs.reshape(-1, 1) if outputs.ndim < 2 else outputs


def _tensors_in(result: Any) -> Iterator[Tensor]:
    """The logits, if they are named, and then any other tensors of floats."""
    if isinstance(result, Mapping):
        result = [result.get("logits"), *result.values()]
    for each in result if isinstance(result, list | tuple) else [result]:
        if isinstance(each, Tensor) and each.is_floating_point():
            yield each


def _kind_of(answers: Array, shape: tuple[int, ...]) -> str:
    """Whether the answers are "numbers" or "labels", for outputs of this shape."""
    if answers.shape[1:] == shape and shape[-1] > 1:
        return "numbers"
    values, classes = answers[~np.isnan(answers)], max(shape[-1], 2)
    is_label = np.isin(values, np.arange(-1, classes))
    if shape[-1] == 1 and answers.shape[1:] in (shape, shape[:-1]):
        return "labels" if is_label.all() else "numbers"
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
