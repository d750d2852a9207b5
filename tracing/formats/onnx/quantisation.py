"""Find the scale and zero point of each quantised weight in an ONNX graph, and apply them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tracing.formats.contents import DAMAGE
from tracing.formats.quantisation import dequantise
from tracing.models import TensorSpec
from zkcred.arrays import Array

if TYPE_CHECKING:
    from onnx import NodeProto

_UNQUANTISED = ("float64", "float32", "float16", "bfloat16")
# Operator -> the inputs that are its weight, scale and zero point, and the axis of the channels.
_FUSED = {
    "QLinearConv": (3, 4, 5, 0),
    "QLinearMatMul": (3, 4, 5, -1),
    "QGemm": (3, 4, 5, -1),
    "DynamicQuantizeMatMul": (1, 2, 3, -1),
    "MatMulIntegerToFloat": (1, 3, 5, -1),
    "QAttention": (1, 4, 7, -1),
}
_INTEGER_AXES = {"MatMulInteger": -1, "ConvInteger": 0}
_BIASES = {"QLinearConv": 8, "QGemm": 6}  # scaled by the input's scale times the weight's
_REARRANGING = ("Gather", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_LONGEST_CHAIN = 8
# The sixteen values of FP4 and of NF4 (Dettmers et al., arXiv 2305.14314), by `quant_type`.
_LEVELS = (
    np.outer([1, -1], [0, 1, 128, 192, 64, 96, 32, 48]).ravel() / 192,
    np.concatenate(
        [
            [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0],
            [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1],
        ]
    ),
)


@dataclass(eq=False)
class Constant:
    name: str
    spec: TensorSpec
    load: Callable[[], Array]
    unpacked: int
    absorbed: bool = False  # a scale or zero point, which is no weight of the model


class _Graph:
    def __init__(self, nodes: Sequence[NodeProto], constants: Mapping[str, Constant]) -> None:
        self.constants = constants
        self.producers = {name: node for node in nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def input(self, node: NodeProto, index: int) -> Constant | None:
        return self.constants.get(node.input[index]) if index < len(node.input) else None

    def source(self, node: NodeProto, index: int) -> Constant | None:
        """The constant that an input is, or is picked from, as a row of an embedding is."""
        for _ in range(_LONGEST_CHAIN):
            before = self.producers.get(node.input[index])
            if before is None or before.op_type not in _REARRANGING:
                break
            node, index = before, 0
        return self.input(node, index)

    def after(self, node: NodeProto, operator: str) -> Iterator[NodeProto]:
        return (later for later in self.consumers[node.output[0]] if later.op_type == operator)

    def integer_scale(self, node: NodeProto) -> Constant | None:
        """Dynamic quantisation computes Cast(node) * (the input's scale * the weight's scale)."""
        for cast in self.after(node, "Cast"):
            for product in self.after(cast, "Mul"):
                for factor in filter(None, map(self.producers.get, product.input)):
                    if factor.op_type == "Mul":
                        return self.input(factor, 1) or self.input(factor, 0)
        return None


def restore_weights(nodes: Sequence[NodeProto], constants: Mapping[str, Constant]) -> None:
    """Make each quantised weight load as float32. One whose scale makes no sense stays as it is."""
    graph = _Graph(nodes, constants)
    for node in nodes:
        with suppress(*DAMAGE):
            _restore_inputs(node, graph)


def _restore_inputs(node: NodeProto, graph: _Graph) -> None:
    operator, given = node.op_type, [graph.input(node, index) for index in range(9)]
    options = {attribute.name: attribute.i for attribute in node.attribute}
    if operator.startswith("QLinear") and given[1] and given[1].spec.size == 1:
        _restore(graph.source(node, 0), given[1], given[2], 0)
    if operator in ("QLinearAdd", "QLinearMul"):
        _restore(graph.source(node, 3), given[4], given[5], 0)
    elif operator == "DequantizeLinear":
        weight = graph.source(node, 0) if given[1] and given[1].spec.size == 1 else given[0]
        _restore(weight, given[1], given[2], options.get("axis", 1), options.get("block_size", 0))
    elif operator in _INTEGER_AXES:
        _restore(given[1], graph.integer_scale(node), given[3], _INTEGER_AXES[operator])
    elif operator in _FUSED:
        weights, scales, zero_points, axis = _FUSED[operator]
        axis = 0 if options.get("transB") else axis
        _restore(given[weights], given[scales], given[zero_points], axis)
        if operator in _BIASES and given[1] and (scale := given[scales]):
            _restore(given[_BIASES[operator]], _product(given[1], scale), None, 0)
    elif operator == "QEmbedLayerNormalization":
        for index in range(2, 7):  # three tables, then the norm's gain and shift
            _restore(given[index], graph.input(node, index + 6), graph.input(node, index + 11), 0)
    elif operator == "GatherBlockQuantized" and given[0] and given[2]:
        axis, block = options.get("quantize_axis", 1), options.get("block_size", 128)
        if given[0].spec.dtype != np.uint8:
            _restore(given[0], given[2], given[3], axis, block)
        elif axis in (1, -1):
            (rows, size), bits = given[0].spec.shape, options.get("bits", 4)
            _restore_packed(given[0], given[2], given[3], (rows, size * 8 // bits), block, bits)
    elif operator == "MatMulNBits" and given[1] and given[2]:
        shape, block = (options["N"], options["K"]), options["block_size"]
        _restore_packed(given[1], given[2], given[3], shape, block, options.get("bits", 4), True)
    elif operator == "MatMulBnb4" and given[1] and given[2]:
        _restore_levels(given[1], given[2], options)


def _restore(
    weight: Constant | None,
    scale: Constant | None,
    zero_point: Constant | None,
    axis: int,
    block: int = 0,
) -> None:
    if weight is None or scale is None or weight.spec.dtype.name in _UNQUANTISED:
        return
    shape = list(weight.spec.shape)
    if block:
        shape[axis] = -(-shape[axis] // block)
    for part in filter(None, (scale, zero_point)):
        size = part.spec.size
        if size != 1 and not (part.spec.shape == tuple(shape) if block else size == shape[axis]):
            return
    stored, scales = weight.load, scale.load
    zero_points = zero_point.load if zero_point else lambda: np.zeros(())
    _replace(
        weight,
        weight.spec.shape,
        lambda: dequantise(stored(), scales(), zero_points(), axis, block),
        (scale, zero_point),
    )


def _restore_packed(
    weight: Constant,
    scale: Constant,
    zero_point: Constant | None,
    shape: tuple[int, int],
    block: int,
    bits: int,
    transposed: bool = False,
) -> None:
    """Integers in bytes, low bits first. Each row is cut into blocks, and may be padded to them."""
    rows, columns = shape
    blocks = -(-columns // block)
    fits = weight.spec.nbytes * 8 in (rows * columns * bits, rows * blocks * block * bits)
    if weight.spec.dtype != np.uint8 or bits not in (2, 4, 8) or not fits or min(rows, block) <= 0:
        return
    stored, scales = weight.load, scale.load
    zero_points = zero_point.load if zero_point else lambda: np.full((rows, blocks), 2**bits / 2)

    def unpack(packed: Array, count: int) -> Array:
        if packed.dtype != np.uint8:
            return packed.reshape(rows, count)
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        fields: Array = packed.reshape(rows, -1, 1) >> shifts & (1 << bits) - 1
        return fields.reshape(rows, -1)[:, :count]

    def load() -> Array:
        factors, zeros = scales().reshape(rows, blocks), unpack(zero_points(), blocks)
        real = dequantise(unpack(stored(), columns), factors, zeros, 1, block)
        return real.T if transposed else real

    _replace(weight, shape[::-1] if transposed else shape, load, (scale, zero_point))


def _restore_levels(weight: Constant, scale: Constant, options: Mapping[str, int]) -> None:
    """MatMulBnb4: the N columns end to end, in blocks of four-bit codes, high bits first."""
    columns, rows, block = options["N"], options["K"], options["block_size"]
    size, levels = columns * rows, _LEVELS[options["quant_type"]].astype(np.float32)
    fits = (weight.spec.size, scale.spec.size) == (-(-size // 2), -(-size // block))
    if weight.spec.dtype != np.uint8 or not fits or min(columns, rows, block) <= 0:
        return
    stored, scales = weight.load, scale.load

    def load() -> Array:
        codes = np.stack(np.divmod(stored(), 16), axis=-1).ravel()[:size]
        real = dequantise(levels[codes], scales().ravel(), np.zeros(()), 0, block)
        return real.reshape(columns, rows).T

    _replace(weight, (rows, columns), load, (scale,))


def _replace(
    weight: Constant,
    shape: tuple[int, ...],
    load: Callable[[], Array],
    parts: tuple[Constant | None, ...],
) -> None:
    size = weight.spec.size
    weight.spec, weight.load = TensorSpec(np.dtype(np.float32), shape), load
    for part in filter(None, parts):
        # A real weight must not be hidden by posing as the scale of some junk.
        part.absorbed = part.spec.size < size and len(part.spec.shape) < 2


def _product(first: Constant, second: Constant) -> Constant:
    return Constant("", second.spec, lambda: first.load() * second.load(), 0)
