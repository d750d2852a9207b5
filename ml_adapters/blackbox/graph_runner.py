"""The program that runs a suspect ONNX graph, for `graph_process.py`. It imports nothing of zkcred.

A message is a line of JSON, followed by as many .npy files as its field "arrays" says. Nothing is
pickled, since a graph that had taken this process over could then take over the other.
"""

import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_THREAD_STACK = 8 << 20  # onnxruntime starts a thread for each core, whose stack counts as memory
_GRACE = 2  # seconds, so that the other process is the first to notice that time is up


class GraphFailure(Exception):
    """Another library failed on the graph. Any other error is a bug of ours."""


def send(stream: IO[bytes], fields: dict[str, Any], arrays: Sequence[NDArray[Any]] = ()) -> None:
    stream.write(json.dumps({**fields, "arrays": len(arrays)}).encode() + b"\n")
    for array in arrays:
        file = io.BytesIO()
        np.save(file, array, allow_pickle=False)
        stream.write(file.tell().to_bytes(8, "little"))
        stream.write(file.getbuffer())
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], list[NDArray[Any]]]:
    """Raises EOFError if the other process has ended."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    fields, arrays = json.loads(line), []
    for _ in range(fields["arrays"]):
        length = int.from_bytes(stream.read(8), "little")
        data = stream.read(length)
        if not data or len(data) < length:
            raise EOFError
        arrays.append(np.load(io.BytesIO(data), allow_pickle=False))
    return fields, arrays


class LoadedGraph:
    """With `features`, the input of the graph's last matrix product follows its own outputs."""

    def __init__(self, path: Path, features: bool) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures are raised, and need not be printed too
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.absolute().parent)
        )
        with path.open("rb") as file:
            is_ort = file.read(8).endswith(b"ORTM")
        options.add_session_config_entry("session.load_model_format", "ORT" if is_ort else "ONNX")
        graph = _with_features(path) if features and not is_ort else str(path)
        self._session = _ask(onnxruntime.InferenceSession, graph, options, ["CPUExecutionProvider"])

    def inputs(self) -> list[list[Any]]:
        """The name, shape and type of each. onnxruntime decodes them only now, and may fail to."""
        fields = ("name", "shape", "type")
        inputs = self._session.get_inputs()
        return [[_ask(getattr, each, field) for field in fields] for each in inputs]

    def run(self, name: str, batches: NDArray[Any], most_bytes: int) -> list[NDArray[Any]]:
        """Each output for all the batches together."""
        runs = [_ask(self._session.run, None, {name: batch}) for batch in batches]
        by_output = zip(*(map(_as_output, run) for run in runs), strict=True)
        outputs = [joined(parts, batches.shape[1]) for parts in by_output]
        if sum(output.nbytes for output in outputs) > most_bytes:
            raise MemoryError
        return outputs


def joined(parts: Sequence[NDArray[Any]], rows: int) -> NDArray[Any]:
    """The parts end to end, or a scalar unless each has `rows` rows of one shape."""
    shape = (rows, *parts[0].shape[1:])
    return np.concatenate(parts) if all(part.shape == shape for part in parts) else np.empty(())


def _with_features(path: Path) -> Any:
    import onnx

    model = _ask(onnx.load_model_from_string, path.read_bytes())
    products = [node for node in model.graph.node if node.op_type in ("Gemm", "MatMul")]
    features = products[-1].input[0] if products and products[-1].input else None
    outputs = [output.name for output in model.graph.output]
    if isinstance(features, str) and features not in outputs:
        model.graph.output.add().name = features
    return _ask(model.SerializeToString)


def _as_output(output: Any) -> NDArray[Any]:
    """scikit-learn's exports give a dictionary of classes for each input."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        rows = [list(row.values()) for row in output]
        if all(len(row) == len(rows[0]) for row in rows):
            output = np.array(rows)
    return output if isinstance(output, np.ndarray) and output.dtype.kind in "fiu" else np.empty(())


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Make one call into another library, whose failure is the graph's fault."""
    try:
        return function(*arguments)
    except Exception as error:
        if isinstance(error, MemoryError) or any(
            sign in str(error) for sign in ("bad_alloc", "Failed to allocate")
        ):
            raise MemoryError from error
        raise GraphFailure(" ".join(str(error).split())[:200]) from error


def _memory_in_use() -> int:
    """What Linux counts against a limit on data, and would once every thread had started."""
    if sys.platform != "linux":
        return 0
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    return pages * os.sysconf("SC_PAGE_SIZE") + _THREAD_STACK * (os.cpu_count() or 1)


def _confine(seconds: float, memory: int) -> None:
    """The alarm ends this process even if the other one was killed, and so cannot."""
    if sys.platform != "win32":
        signal.alarm(min(int(seconds) + _GRACE, 2**31 - 1))
    if sys.platform == "linux":  # other systems do not enforce the limit
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        most_allowed = sys.maxsize if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_DATA, (min(memory, most_allowed), most))


def serve(requests: IO[bytes], replies: IO[bytes], path: Path, features: bool) -> None:
    """Say that all is imported. Then the first request loads the graph, and each other runs it."""
    import onnxruntime  # noqa: F401

    if features:
        import onnx  # noqa: F401
    graph, in_use = None, _memory_in_use()
    send(replies, {})
    while True:
        request, arrays = receive(requests)
        _confine(request["seconds"], in_use + request["memory"])
        try:
            if graph is None:
                graph = LoadedGraph(path, features)
                send(replies, {"inputs": graph.inputs()})
            else:
                send(replies, {}, graph.run(request["input"], arrays[0], request["most_bytes"]))
        except GraphFailure as error:
            send(replies, {"failure": str(error)})
        except MemoryError:
            send(replies, {"out_of_memory": True})
        if sys.platform != "win32":
            signal.alarm(0)


if __name__ == "__main__":
    # A library that prints must not write among the replies.
    with os.fdopen(os.dup(1), "wb") as channel, contextlib.suppress(EOFError):
        os.dup2(2, 1)
        serve(sys.stdin.buffer, channel, Path(sys.argv[1]), features=sys.argv[2] == "features")
