"""Write the zip format of `torch.save`, which itself needs every tensor in memory at once.

The pickle names only what `torch.load(weights_only=True)` allows.
"""

import math
import pickle
import pickletools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tracing.formats import Layout
from tracing.formats.archive import new_member
from tracing.formats.damage import parsed
from tracing.formats.mapped_file import MappedFile
from tracing.formats.model_file import raw_bytes
from tracing.formats.torch.inert_pickle import Call, PickledName, PickledOrderedDict
from tracing.formats.torch.plain_values import KEY, Constant, is_plain_call, is_plain_name
from tracing.formats.torch.tensors import STORAGE_CLASSES, UNTYPED
from tracing.models import TensorSpec
from zkcred.arrays import Model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.model_digest import tensor_digest

_TENSOR = Call("tensor", ())
_TENSOR_NAMES = {
    *(f"torch.{stem}Storage" for stem in STORAGE_CLASSES.values()),
    *(f"torch._utils._rebuild_tensor_v{version}" for version in (2, 3)),
    *("torch.storage.UntypedStorage", "collections.OrderedDict"),
}
_OTHER_IMPORTS = {"STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"}  # instructions, beside GLOBAL
_FIRST_NAME_AT, _FIRST_NAME = 30, b"archive/data/0"  # in the zip archive


def write_torch(model: Model, layout: Layout, path: Path) -> None:
    specs: dict[str, TensorSpec] = {}
    # Of each tensor that others are tied to, so that it need not be held for comparing them.
    digests = dict.fromkeys(layout.ties.values(), b"")
    with zipfile.ZipFile(path, "w") as archive:

        def record(name: str, data: bytes | memoryview) -> None:
            with new_member(archive, f"archive/{name}") as stream:
                stream.write(data)

        for index, name in enumerate(model):
            array = model[name]
            specs[name] = TensorSpec(array.dtype, array.shape)
            if name in digests:
                digests[name] = tensor_digest(array)
            if name not in layout.ties:
                record(f"data/{index}", raw_bytes(array))
            elif tensor_digest(array) != digests[layout.ties[name]]:
                raise MalformedInput(f"{name!r} is tied to {layout.ties[name]!r}, but they differ")
            del array  # before the next one is made
        for name, data in layout.side_files.items():
            record(name, data)
        record("data.pkl", layout.skeleton or skeleton(dict.fromkeys(specs, _TENSOR), specs, {}))
        record("byteorder", b"little")
        record("version", b"3\n")


def was_written_here(file: MappedFile) -> bool:
    """Whether a checkpoint begins with its first tensor. `torch.save` begins with the pickle."""
    end = _FIRST_NAME_AT + len(_FIRST_NAME)
    return file.size >= end and file.read(_FIRST_NAME_AT, len(_FIRST_NAME)) == _FIRST_NAME


def skeleton(root: Any, specs: Mapping[str, TensorSpec], ties: Mapping[str, str]) -> bytes:
    """Pickle plain values and containers. Its n-th tensor is the n-th of `specs`."""
    keys = {name: str(index) for index, name in enumerate(specs)}
    tensors = (_tensor(name, spec, keys[ties.get(name, name)]) for name, spec in specs.items())
    return pickle.PROTO + b"\2" + _pickled(root, tensors) + pickle.STOP


def is_plain_skeleton(pickled: bytes) -> bool:
    """Whether a pickle from elsewhere names only what `skeleton` may. Nothing in it is run."""
    instructions = parsed(list, pickletools.genops(pickled)) if pickled else []
    for opcode, argument, _ in instructions:
        if opcode.name in _OTHER_IMPORTS:
            return False
        if opcode.name == "GLOBAL":
            name = str(argument).replace(" ", ".")
            if name not in _TENSOR_NAMES and not is_plain_name(name):
                return False
    return True


def _pickled(node: Any, tensors: Iterator[bytes]) -> bytes:
    if isinstance(node, Constant):
        return _tensor(node.key, TensorSpec(node.array.dtype, node.array.shape), node.key)
    if isinstance(node, PickledName):
        return _global(node.dotted)
    if is_plain_call(node):
        arguments = b"".join(_pickled(argument, tensors) for argument in node.arguments)
        return arguments if node.function == KEY else _call(node.function, arguments)
    if isinstance(node, Call):
        return next(tensors)
    if isinstance(node, dict):
        items = b"".join(_pickled(part, tensors) for item in node.items() for part in item)
        ordered = isinstance(node, PickledOrderedDict)
        empty = _call("collections.OrderedDict") if ordered else pickle.EMPTY_DICT
        state = getattr(node, "state", None)
        built = _pickled(state, tensors) + pickle.BUILD if isinstance(state, dict) else b""
        return empty + pickle.MARK + items + pickle.SETITEMS + built
    if isinstance(node, list | tuple):
        items = pickle.MARK + b"".join(_pickled(item, tensors) for item in node)
        if isinstance(node, list):
            return pickle.EMPTY_LIST + items + pickle.APPENDS
        return items + pickle.TUPLE
    return _plain(node)


def _tensor(name: str, spec: TensorSpec, key: str) -> bytes:
    dtype, shape = spec.dtype.name, spec.shape
    if dtype in STORAGE_CLASSES:
        version, kind, count = 2, f"torch.{STORAGE_CLASSES[dtype]}Storage", spec.size
        dtype_argument = b""
    elif dtype in UNTYPED:
        version, kind, count = 3, "torch.storage.UntypedStorage", spec.nbytes
        dtype_argument = _global(f"torch.{dtype}")
    else:
        raise UnsupportedModel(f"tensor {name!r} is {dtype}, which PyTorch lacks; convert it first")
    fields = _plain("storage") + _global(kind) + b"".join(map(_plain, (key, "cpu", count)))
    storage = pickle.MARK + fields + pickle.TUPLE + pickle.BINPERSID
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    view = b"".join(map(_plain, (0, shape, strides, False)))
    hooks = _call("collections.OrderedDict")
    arguments = storage + view + hooks + dtype_argument
    return _call(f"torch._utils._rebuild_tensor_v{version}", arguments)


def _call(function: str, arguments: bytes = b"") -> bytes:
    return _global(function) + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE


def _global(dotted: str) -> bytes:
    module, _, name = dotted.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _plain(value: Any) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]  # without the opcodes that begin and end a pickle
