"""Run an ONNX file on probes, in whatever layout and batch size it was exported with."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tracing import progress
from tracing.extras import require
from zkcred.arrays import Array
from zkcred.errors import UnsupportedModel
from zkcred.outputs import PathLike

_BATCH = 64
_LARGEST_BATCH = 4096
_PATIENCE = 120  # seconds for one batch: a graph may hold an endless loop
_NUMPY_NAMES = {"float": "float32", "double": "float64"}  # ONNX's other names are NumPy's too


class OnnxGraph:
    """With `features`, the input of the graph's last matrix product follows its own outputs."""

    def __init__(self, path: PathLike, *, features: bool = False) -> None:
        self._runtime = require("onnxruntime", "onnx", "running an ONNX file")
        self._path = Path(path)
        options = self._runtime.SessionOptions()
        options.log_severity_level = 4  # failures are raised, and need not be printed too
        folder = str(self._path.absolute().parent)
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        with self._refusing():
            graph = _with_features(self._path) if features else str(self._path)
            self._session = self._runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __call__(self, probes: Array) -> list[Array]:
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or not inputs[0].shape:
            return []
        batch, *sides = inputs[0].shape
        dtype = inputs[0].type.removeprefix("tensor(").removesuffix(")")
        floating = dtype in ("float", "double", "float16")
        arranged = _arranged(probes, sides)
        if arranged is None or floating != (probes.dtype.kind == "f"):
            return []
        size = batch if isinstance(batch, int) and 0 < batch <= _LARGEST_BATCH else _BATCH
        parts = []
        with self._refusing():
            for start in progress.track(range(0, len(probes), size), "Running the suspect"):
                # The last batch is filled up, since the graph may have a fixed size.
                part = arranged.take(range(start, start + size), axis=0, mode="wrap")
                parts.append(
                    self._run({inputs[0].name: part.astype(_NUMPY_NAMES.get(dtype, dtype))})
                )
            outputs = [list(map(_as_output, each)) for each in zip(*parts, strict=True)]
            return [
                np.concatenate(batches)[: len(probes)]
                for batches in outputs
                if batches[0].shape[:1] == (size,) and batches[0].dtype.kind in "fiu"
            ]

    def _run(self, feed: dict[str, Array]) -> list[Any]:
        options = self._runtime.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(_PATIENCE, setattr, (options, "terminate", True))
        timer.start()
        try:
            return list(self._session.run(None, feed, options))
        finally:
            timer.cancel()

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's errors share no other base
            cause = " ".join(str(error).split())[:200]
            raise UnsupportedModel(f"{self._path} cannot be run ({cause})") from error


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


def _as_output(output: Any) -> Array:
    """scikit-learn's exports give a dictionary of classes for each input."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([list(row.values()) for row in output])
    return output if isinstance(output, np.ndarray) else np.empty(())


def _with_features(path: Path) -> bytes:
    onnx = require("onnx", "onnx", "running an ONNX file")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    products = [node.input[0] for node in model.graph.node if node.op_type in ("Gemm", "MatMul")]
    if products and products[-1] not in [output.name for output in model.graph.output]:
        model.graph.output.add().name = products[-1]
    serialised: bytes = model.SerializeToString()
    return serialised
