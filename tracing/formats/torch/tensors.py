"""How `torch.save` spells a tensor: a strided view of a storage that lies outside the pickle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tracing.formats.damage import MOST_AXES, MOST_ELEMENTS, Damage, check_shape, parsed
from tracing.formats.quantisation import dequantise
from tracing.formats.torch.inert_pickle import PERSISTENT, Call, PickledName
from tracing.models import TensorSpec, dtype_named
from zkcred.arrays import Array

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
# Newer types have no storage class. Their tensors name a dtype, and lie in an untyped storage.
UNTYPED = {
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    *(f"uint{bits}" for bits in (8, 16, 32, 64)),
}
_ELEMENTS = {
    **{f"{stem}Storage": dtype for dtype, stem in STORAGE_CLASSES.items()},
    **{f"Q{stem}Storage": stem.lower() for stem in ("Int8", "UInt8", "Int32")},
    "UntypedStorage": "uint8",
}
_REBUILD = "torch._utils._rebuild_"
_WRAPPERS = (_REBUILD + "parameter", _REBUILD + "device_tensor_from_cpu_tensor")
_SUBCLASS = "torch._tensor._rebuild_from_type"
_MOST_WRAPPERS = 4
_MOST_ARGUMENTS = 16
_DENSE = {_REBUILD + kind for kind in ("tensor", "tensor_v2", "tensor_v3", "qtensor")}


class StorageView(NamedTuple):
    """Offset and strides count elements. Two tensors with equal views are tied."""

    storage: str
    spec: TensorSpec
    offset: int
    strides: tuple[int, ...]
    negated: bool
    conjugated: bool
    span: int  # how many elements lie from the first to the last, both included

    def over(self, elements: Array) -> Array:
        """Lay the view over its `span` elements. NumPy checks that it stays inside them."""
        dtype, shape = self.spec
        byte_strides = [stride * dtype.itemsize for stride in self.strides]
        array: Array = np.ndarray(shape, dtype, elements, 0, byte_strides)
        array = np.asarray(array.conj()) if self.conjugated else array
        return np.asarray(-array) if self.negated else array


@dataclass(frozen=True)
class Checkpoint:
    """What the pickle holds, and the way to the storages that lie outside it."""

    root: Any
    pickle_size: int
    sizes: dict[str, int]  # of each storage, in bytes
    read: Callable[[str, int, TensorSpec], Array]  # a storage's elements, from a byte onwards
    deflated: dict[str, int] = field(default_factory=dict)  # the size on disk of those that are

    def load(self, view: StorageView) -> Array:
        dtype = view.spec.dtype
        if not view.span:  # its offset may lie anywhere
            return np.empty(view.spec.shape, dtype)
        start = view.offset * dtype.itemsize
        return view.over(self.read(view.storage, start, TensorSpec(dtype, (view.span,))))

    def checked_view(self, tensor: Call) -> StorageView:
        return self.checked(view_of(tensor))

    def checked(self, view: StorageView) -> StorageView:
        end = (view.offset + view.span) * view.spec.dtype.itemsize
        if view.storage not in self.sizes or (view.span and end > self.sizes[view.storage]):
            raise Damage("its storage is missing or too short")
        return view

    def load_quantised(self, view: StorageView, quantiser: tuple[Any, Any, int]) -> Array:
        scale, zero_point, axis = quantiser
        scale, zero_point = (self._number(node, view.spec) for node in (scale, zero_point))
        return dequantise(self.load(view), scale, zero_point, axis)

    def _number(self, node: Any, weight: TensorSpec) -> Array:
        tensor = tensor_call(node)
        if not tensor:
            return np.array(parsed(float, node))
        view = self.checked_view(tensor)
        if view.storage in self.deflated and self.sizes[view.storage] > 8 * weight.size:
            raise Damage("its scales or zero points do not fit its shape")
        return self.load(view)


def tensor_call(node: Any) -> Call | None:
    """The call that builds a tensor, without its wrappers; None if `node` is something else."""
    for _ in range(_MOST_WRAPPERS):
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


def storage_of(reference: Any) -> tuple[str, np.dtype[Any]]:
    """The key of the storage behind a persistent id, and the type of its elements."""
    if isinstance(reference, Call) and reference.function == PERSISTENT:
        match reference.arguments:
            case ["storage", PickledName() as kind, str() | int() as key, *_]:
                class_name = kind.dotted.rpartition(".")[2]
                if class_name not in _ELEMENTS:
                    raise Damage(f"its storage {class_name[:30]!r} is not supported")
                return parsed(str, key), dtype_named(_ELEMENTS[class_name])
    raise Damage("it has no storage")


def view_of(tensor: Call) -> StorageView:
    if tensor.function not in _DENSE:
        raise Damage("it is sparse, nested or without data; save it as a dense tensor")
    match tensor.arguments:
        case [reference, offset, list() | tuple() as shape, list() | tuple() as strides, *_]:
            rest = tensor.arguments[4:_MOST_ARGUMENTS]
            key, dtype = storage_of(reference)
        case _:
            raise Damage("it has no shape and strides")
    if tensor.function.endswith("_v3"):
        name = rest[2].dotted if len(rest) > 2 and isinstance(rest[2], PickledName) else ""
        name = name.removeprefix("torch.")
        if name not in UNTYPED:
            raise Damage(f"its type {name[:20]!r} is not supported")
        dtype = dtype_named(name)
    # PyTorch puts off negating and conjugating, and saves a flag instead.
    flags = rest[-1] if rest and type(rest[-1]) is dict and dtype.kind != "b" else {}
    view = strided_view(key, dtype, offset, shape, strides)
    return view._replace(negated="neg" in flags, conjugated="conj" in flags) if flags else view


def strided_view(
    key: str, dtype: np.dtype[Any], offset: Any, shape: Sequence[Any], strides: Sequence[Any]
) -> StorageView:
    """Check the numbers that a file gives for a view."""
    if not len(shape) == len(strides) <= MOST_AXES:
        raise Damage("its shape is impossible")
    if not all(type(n) is int and 0 <= n < MOST_ELEMENTS for n in (offset, *shape, *strides)):
        raise Damage("its shape is impossible")
    spec = TensorSpec(dtype, tuple(shape))
    check_shape(spec.shape)
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = 0 if 0 in shape else last + 1
    return StorageView(key, spec, offset, tuple(strides), False, False, span)


def size_of(node: Any) -> tuple[int, ...]:
    """The lengths in a pickled `torch.Size`."""
    match node:
        case Call(function="torch.Size", arguments=[tuple() as size]) if len(size) <= MOST_AXES:
            if all(type(length) is int for length in size):
                check_shape(size)
                return size
    raise Damage("its shape is impossible")


def quantiser_of(tensor: Call) -> tuple[Any, Any, int] | None:
    """A quantised tensor's scale and zero point (numbers or tensors), and their axis."""
    if not tensor.function.endswith("qtensor"):
        return None
    match tensor.arguments[4:5]:
        case [[_scheme, scale, zero_point], *_]:
            return scale, zero_point, 0
        case [[_scheme, scale, zero_point, int() as axis, *_], *_]:
            return scale, zero_point, axis
    raise Damage("it is quantised, but has no scale")
