"""How `torch.save` spells a tensor: a strided view of a storage that lies outside the pickle."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tracing.formats.torch.inert_pickle import PERSISTENT, Call
from tracing.models import TensorSpec, dtype_named
from zkcred.arrays import Array

# Newer types have no storage class. Their tensors name a dtype, and lie in an untyped storage.
STORAGE_CLASSES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_ELEMENTS = {
    **{f"{stem}Storage": dtype for dtype, stem in STORAGE_CLASSES.items()},
    **{f"Q{stem}Storage": stem.lower() for stem in ("Int8", "UInt8", "Int32")},
    "UntypedStorage": "uint8",
}
_REBUILD = "torch._utils._rebuild_"
_WRAPPERS = (_REBUILD + "parameter", _REBUILD + "device_tensor_from_cpu_tensor")
_SUBCLASS = "torch._tensor._rebuild_from_type"
_DENSE = {_REBUILD + kind for kind in ("tensor", "tensor_v2", "tensor_v3", "qtensor")}


@dataclass(frozen=True)
class View:
    """Offset and strides count elements. Two tensors with equal views are tied."""

    storage: str
    spec: TensorSpec
    offset: int
    strides: tuple[int, ...]
    negated: bool
    conjugated: bool

    @property
    def span(self) -> int:
        """How many elements lie from the first to the last, both included."""
        steps = zip(self.spec.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if self.spec.size else 0

    def over(self, elements: Array) -> Array:
        """Lay the view over its `span` elements. NumPy checks that it stays inside them."""
        dtype, shape = self.spec
        array: Array = np.ndarray(
            shape, dtype, elements, 0, [n * dtype.itemsize for n in self.strides]
        )
        array = np.asarray(array.conj()) if self.conjugated else array
        return np.asarray(-array) if self.negated else array


def as_tensor(node: Any) -> Call | None:
    """The call that builds a tensor, without its wrappers; None if `node` is something else."""
    for _ in range(4):
        if not isinstance(node, Call) or not isinstance(node.arguments, tuple):
            return None
        if node.function.startswith(_WRAPPERS) and node.arguments:
            node = node.arguments[0]
        elif node.function.startswith(_SUBCLASS) and len(node.arguments) == 4:
            node = Call(getattr(node.arguments[0], "dotted", ""), node.arguments[2])
        elif node.function.endswith("wrapper_subclass"):
            return None  # it has no data of its own, but holds tensors as any object does
        else:
            return node if node.function.startswith(_REBUILD) else None
    return None


def storage_of(reference: Call) -> tuple[str, np.dtype[Any]]:
    """The key of the storage behind a persistent id, and the type of its elements."""
    if reference.function != PERSISTENT or reference.arguments[0] != "storage":
        raise ValueError("it has no storage")
    _, kind, key, *_ = reference.arguments
    if not isinstance(key, str):
        raise ValueError("its storage has no name")
    return key, dtype_named(_ELEMENTS[kind.dotted.rpartition(".")[2]])


def view_of(tensor: Call) -> View:
    if tensor.function not in _DENSE:
        raise ValueError("it is sparse, nested or without data; save it as a dense tensor")
    reference, offset, shape, strides, *rest = tensor.arguments
    key, dtype = storage_of(reference)
    if tensor.function.endswith("_v3"):
        name = rest[2].dotted.removeprefix("torch.")
        if not name.startswith(("float8_", "uint")):
            raise ValueError(f"its type {name[:20]!r} is not supported")
        dtype = dtype_named(name)
    counts = (offset, *shape, *strides)
    if len(counts) > 129 or not all(type(n) is int and 0 <= n < 1 << 62 for n in counts):
        raise ValueError("its shape is impossible")
    # PyTorch puts off negating and conjugating, and saves a flag instead.
    flags = rest[-1] if rest and type(rest[-1]) is dict else {}
    spec = TensorSpec(dtype, tuple(shape))
    return View(key, spec, offset, tuple(strides), "neg" in flags, "conj" in flags)


def quantiser_of(tensor: Call) -> tuple[Any, ...] | None:
    """A quantised tensor's scale and zero point (numbers or tensors), and their axis."""
    return (*tensor.arguments[4][1:], 0)[:3] if tensor.function.endswith("qtensor") else None
