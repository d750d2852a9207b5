"""Run an ONNX file on probes, in whatever layout and batch size it was exported with."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ml_adapters.blackbox.graph_process import GraphProcess
from ml_adapters.blackbox.graph_runner import joined
from tracing import progress
from tracing.extras import require
from tracing.formats.limits import DEFAULT_LIMITS, Limits
from zkcred.arrays import Array
from zkcred.outputs import PathLike

_BATCH = 64
_LARGEST_BATCH = 4096
_FLOATS = {"float": "float32", "double": "float64", "float16": "float16"}  # by ONNX's names
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)} | {"bool"}
# What a real model needs grows with its size, so a graph gets this much beyond the limits.
_LOADING_SECONDS_PER_BYTE = 30e-9  # of the base
_MEMORY_PER_WEIGHT_BYTE = 4
_MEMORY_PER_INPUT_BYTE = 64


class OnnxGraph:
    """With `features`, the input of the graph's last matrix product follows its own outputs.

    `base_bytes` is the size of the model that it is suspected of imitating.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        features: bool = False,
        limits: Limits = DEFAULT_LIMITS,
        base_bytes: int = 0,
    ) -> None:
        for module in ("onnxruntime", "onnx"):
            require(module, "onnx", "running an ONNX file")
        path = Path(path)
        weights = max(path.stat().st_size, base_bytes)
        self._memory = limits.max_graph_bytes + _MEMORY_PER_WEIGHT_BYTE * weights
        self._base_bytes = base_bytes
        self._process = GraphProcess(path, features, limits)
        self._process.memory = self._memory
        self._process.seconds += _LOADING_SECONDS_PER_BYTE * base_bytes
        try:
            self._inputs = self._process.ask({})[0]["inputs"]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._process.close()

    def __call__(self, probes: Array) -> list[Array]:
        if len(self._inputs) != 1:
            return []
        name, shape, kind = self._inputs[0]
        if not shape:
            return []
        batch, *sides = shape
        dtype = kind.removeprefix("tensor(").removesuffix(")")
        arranged = _arranged(probes, sides)
        if arranged is None or dtype not in (_FLOATS if probes.dtype.kind == "f" else _INTEGERS):
            return []
        size = batch if isinstance(batch, int) and 0 < batch <= _LARGEST_BATCH else _BATCH
        arranged = arranged.astype(_FLOATS.get(dtype, dtype), copy=False)
        if size > _BATCH and size * arranged[0].nbytes > self._memory // 4:
            return []
        # Small batches are sent together, since a message costs more than a small model's run.
        rows = size * math.ceil(min(_BATCH, len(probes)) / size)
        starts = range(0, len(probes), rows)
        self._process.seconds += _seconds_earned(self._base_bytes, probes)
        self._process.memory = self._memory + _MEMORY_PER_INPUT_BYTE * _BATCH * arranged[0].nbytes
        # The outputs are kept here, and copied once.
        request = {"input": name, "most_bytes": self._memory // 4 // len(starts)}
        replies = []
        for start in progress.track(starts, "Running the suspect"):
            # The last batch is filled up, since the graph may have a fixed size.
            part = arranged.take(range(start, start + rows), axis=0, mode="wrap")
            replies.append(self._process.ask(request, [part.reshape(-1, size, *part.shape[1:])])[1])
        outputs = (joined(parts, rows) for parts in zip(*replies, strict=True))
        return [output[: len(probes)] for output in outputs if output.ndim]


def _seconds_earned(base_bytes: int, probes: Array) -> float:
    """Up to 5 ms for each probe and MB. A network uses each weight more often on a larger input."""
    milliseconds = min(0.1 * math.sqrt(probes[0].size), 5)
    return milliseconds / 1000 * base_bytes / 1e6 * max(len(probes), _BATCH)


def _arranged(probes: Array, sides: Sequence[int | str | None]) -> Array | None:
    """The probes as they are, with their channels moved, or reshaped; None if no form fits."""
    forms = [probes]
    if probes.ndim > 2:
        forms += [np.moveaxis(probes, 1, -1), np.moveaxis(probes, -1, 1)]
    for form in forms:
        if form.ndim == len(sides) + 1 and all(
            side == size or not isinstance(side, int)
            for side, size in zip(sides, form.shape[1:], strict=True)
        ):
            return form
    known = [side for side in sides if isinstance(side, int)]
    if len(known) == len(sides) and math.prod(known) == probes[0].size:
        return probes.reshape(len(probes), *known)
    return None
