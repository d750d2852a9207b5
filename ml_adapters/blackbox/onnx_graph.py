"""Run an ONNX file on probes, in whatever layout and batch size it was exported with."""

import math
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from tracing import progress
from tracing.extras import require
from tracing.formats.damage import Damage, parsed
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
        graph = self._with_features() if features else str(self._path)
        providers = ["CPUExecutionProvider"]
        self._session = self._ask(self._runtime.InferenceSession, graph, options, providers)

    def __call__(self, probes: Array) -> list[Array]:
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            return []
        # onnxruntime decodes these only now, and a name in a suspect need not be UTF-8.
        name, shape, kind = self._ask(attrgetter("name", "shape", "type"), inputs[0])
        if not shape:
            return []
        batch, *sides = shape
        dtype = kind.removeprefix("tensor(").removesuffix(")")
        floating = dtype in ("float", "double", "float16")
        arranged = _arranged(probes, sides)
        if arranged is None or floating != (probes.dtype.kind == "f"):
            return []
        size = batch if isinstance(batch, int) and 0 < batch <= _LARGEST_BATCH else _BATCH
        arranged = arranged.astype(self._ask(np.dtype, _NUMPY_NAMES.get(dtype, dtype)), copy=False)
        parts = []
        for start in progress.track(range(0, len(probes), size), "Running the suspect"):
            # The last batch is filled up, since the graph may have a fixed size.
            part = arranged.take(range(start, start + size), axis=0, mode="wrap")
            parts.append(list(map(_as_output, self._run({name: part}))))
        return [
            np.concatenate(batches)[: len(probes)]
            for batches in zip(*parts, strict=True)
            if _has_a_row_for_each_probe(batches, size)
        ]

    def _run(self, feed: dict[str, Array]) -> list[Any]:
        options = self._runtime.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(_PATIENCE, setattr, (options, "terminate", True))
        timer.start()
        try:
            return list(self._ask(self._session.run, None, feed, options))
        finally:
            timer.cancel()

    def _with_features(self) -> Any:
        onnx = require("onnx", "onnx", "running an ONNX file")
        model = self._ask(onnx.load_model_from_string, self._path.read_bytes())
        products = [node for node in model.graph.node if node.op_type in ("Gemm", "MatMul")]
        features = products[-1].input[0] if products and products[-1].input else None
        outputs = [output.name for output in model.graph.output]
        if isinstance(features, str) and features not in outputs:
            model.graph.output.add().name = features
        return self._ask(model.SerializeToString)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make one call into another library, whose failure is the graph's fault."""
        try:
            return parsed(function, *arguments)
        except (Damage, MemoryError) as error:  # a graph can ask for any amount of memory
            raise UnsupportedModel(f"{self._path} cannot be run ({str(error)[:200]})") from error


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
        rows = [list(row.values()) for row in output]
        if all(len(row) == len(rows[0]) for row in rows):
            return np.array(rows)
    return output if isinstance(output, np.ndarray) else np.empty(())


def _has_a_row_for_each_probe(batches: Sequence[Array], size: int) -> bool:
    shape = (size, *batches[0].shape[1:])
    return all(batch.shape == shape and batch.dtype.kind in "fiu" for batch in batches)
