"""Find the scale and zero point of each quantised weight in an ONNX graph, and apply them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tracing.formats.damage import Damage
from tracing.formats.junk import Origin
from tracing.formats.quantisation import dequantise, dequantise_levels, scales_fit, unpack_bits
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
_QUANTISED = re.compile("^Q|[Qq]uantize|Integer|NBits|Bnb4")  # every operator named below
_LONGEST_CHAIN = 8
_MOST_CONSUMERS = 8
_PACKED_BITS = (2, 4, 8)
_FOUR_BIT_KINDS = ("fp4", "nf4")  # by `quant_type`


@dataclass(eq=False)
class OnnxConstant:
    """A tensor as the graph stores it."""

    name: str
    spec: TensorSpec
    load: Callable[[], Array]
    unpacked: int = 0
    origin: Callable[[], Origin] = lambda: Origin(object(), 0)
    dequantised: OnnxConstant | None = None
    is_scale: bool = False  # or a zero point: either way, no weight of the model


class _NodeLinks:
    """Which node makes each value, and which nodes use it."""

    def __init__(self, nodes: Sequence[NodeProto], constants: Mapping[str, OnnxConstant]) -> None:
        self.constants = constants
        self.producers = {name: node for node in nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def input(self, node: NodeProto, index: int) -> OnnxConstant | None:
        return self.constants.get(node.input[index]) if index < len(node.input) else None

    def source(self, node: NodeProto, index: int) -> OnnxConstant | None:
        """The constant that an input is, or is picked from, as a row of an embedding is."""
        for _ in range(_LONGEST_CHAIN):
            before = self.producers.get(node.input[index]) if index < len(node.input) else None
            if before is None or before.op_type not in _REARRANGING:
                break
            node, index = before, 0
        return self.input(node, index)

    def after(self, node: NodeProto, operator: str) -> Iterator[NodeProto]:
        consumers = self.consumers[node.output[0]][:_MOST_CONSUMERS] if node.output else []
        return (later for later in consumers if later.op_type == operator)

    def integer_scale(self, node: NodeProto) -> OnnxConstant | None:
        """Dynamic quantisation computes Cast(node) * (the input's scale * the weight's scale)."""
        for cast in self.after(node, "Cast"):
            for product in self.after(cast, "Mul"):
                for factor in filter(None, map(self.producers.get, product.input[:2])):
                    if factor.op_type == "Mul":
                        return self.input(factor, 1) or self.input(factor, 0)
        return None


def restore_weights(nodes: Sequence[NodeProto], constants: Mapping[str, OnnxConstant]) -> None:
    """Make each quantised weight load as float32. One whose scale makes no sense stays as it is."""
    graph = _NodeLinks(nodes, constants)
    for node in nodes:
        if _QUANTISED.search(str(node.op_type)):
            _restore_inputs(node, graph)


def _restore_inputs(node: NodeProto, graph: _NodeLinks) -> None:
    """`given[i]` is the node's input i, as its operator numbers them, if that is a constant."""
    operator = str(node.op_type)  # protobuf gives bytes for a name that is not UTF-8
    given = [graph.input(node, index) for index in range(9)]
    options = {attribute.name: attribute.i for attribute in node.attribute}
    bits = options.get("bits", 4)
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
        if operator in _BIASES:
            _restore(given[_BIASES[operator]], _bias_scale(given[1], given[scales]), None, 0)
    elif operator == "QEmbedLayerNormalization":
        for index in range(2, 7):  # three tables, then the norm's gain and shift
            _restore(given[index], graph.input(node, index + 6), graph.input(node, index + 11), 0)
    elif operator == "GatherBlockQuantized" and given[0] and given[2]:
        axis, block = options.get("quantize_axis", 1), options.get("block_size", 128)
        if given[0].spec.dtype != np.uint8:
            _restore(given[0], given[2], given[3], axis, block)
        elif axis in (1, -1) and len(given[0].spec.shape) == 2 and bits in _PACKED_BITS:
            rows, size = given[0].spec.shape
            _restore_packed(given[0], given[2], given[3], (rows, size * 8 // bits), block, bits)
    elif operator == "MatMulNBits" and given[1] and given[2]:
        shape, block = (options.get("N", 0), options.get("K", 0)), options.get("block_size", 0)
        _restore_packed(
            given[1], given[2], given[3], shape, block, bits, transposed=True, block_of=given[4]
        )
    elif operator == "MatMulBnb4" and given[1] and given[2]:
        _restore_levels(given[1], given[2], options)


def _restore(
    weight: OnnxConstant | None,
    scale: OnnxConstant | None,
    zero_point: OnnxConstant | None,
    axis: int,
    block: int = 0,
) -> None:
    if weight is None or scale is None or weight.spec.dtype.name in _UNQUANTISED:
        return
    for part in filter(None, (scale, zero_point)):
        if not scales_fit(part.spec.shape, weight.spec.shape, axis, block):
            return

    def load() -> Array:
        zeros = zero_point.load() if zero_point else np.zeros(())
        return dequantise(weight.load(), scale.load(), zeros, axis, block)

    _set_dequantised(weight, weight.spec.shape, load, (scale, zero_point))


def _restore_packed(
    weight: OnnxConstant,
    scale: OnnxConstant,
    zero_point: OnnxConstant | None,
    shape: tuple[int, int],
    block: int,
    bits: int,
    transposed: bool = False,
    block_of: OnnxConstant | None = None,
) -> None:
    """Integers in bytes, low bits first. Each row is cut into blocks, and may be padded to them.

    With `block_of`, which GPTQ calls g_idx, the columns of a block may lie anywhere.
    """
    rows, columns = shape
    if weight.spec.dtype != np.uint8 or bits not in _PACKED_BITS or min(rows, columns, block) <= 0:
        return
    blocks = math.ceil(columns / block)
    if weight.spec.nbytes * 8 not in (rows * columns * bits, rows * blocks * block * bits):
        return

    def as_rows(values: Array, count: int) -> Array:
        if values.size != rows * count:
            raise Damage("its scales or zero points do not fit its shape")
        return values.reshape(rows, count)

    def unpack(packed: Array, count: int) -> Array:
        if packed.dtype != np.uint8:
            return as_rows(packed, count)
        return as_rows(unpack_bits(as_rows(packed, packed.size // rows), bits)[:, :count], count)

    def load() -> Array:
        middle = np.array(2**bits / 2)
        zeros = unpack(zero_point.load(), blocks) if zero_point else middle
        scales = as_rows(scale.load(), blocks)
        codes = unpack(weight.load(), columns)
        if block_of is None:
            real = dequantise(codes, scales, zeros, 1, block)
        else:
            places = _block_numbers(block_of.load(), columns, blocks)
            zeros = zeros[:, places] if zero_point else zeros
            real = dequantise(codes, scales[:, places], zeros, 1, block=1)
        return real.T if transposed else real

    parts = scale, zero_point, block_of
    _set_dequantised(weight, shape[::-1] if transposed else shape, load, parts)


def _block_numbers(stored: Array, columns: int, blocks: int) -> Array:
    """Each column's block. The list may be padded to whole blocks."""
    numbers = stored.ravel()[:columns]
    complete = numbers.dtype.kind in "iu" and len(numbers) == columns
    if not complete or numbers.min() < 0 or numbers.max() >= blocks:
        raise Damage("its g_idx does not give each column a block")
    return numbers


def _restore_levels(weight: OnnxConstant, scale: OnnxConstant, options: Mapping[str, int]) -> None:
    """MatMulBnb4: the N columns end to end, in blocks of four-bit codes, high bits first."""
    columns, rows, block = (options.get(key, 0) for key in ("N", "K", "block_size"))
    size, kind = columns * rows, options.get("quant_type", -1)
    if weight.spec.dtype != np.uint8 or kind not in (0, 1) or min(columns, rows, block) <= 0:
        return
    if weight.spec.size != math.ceil(size / 2) or scale.spec.size != math.ceil(size / block):
        return

    def load() -> Array:
        real = dequantise_levels(weight.load(), _FOUR_BIT_KINDS[kind], scale.load(), block, size)
        return real.reshape(columns, rows).T

    _set_dequantised(weight, (rows, columns), load, (scale,))


def _set_dequantised(
    weight: OnnxConstant,
    shape: tuple[int, ...],
    load: Callable[[], Array],
    parts: tuple[OnnxConstant | None, ...],
) -> None:
    if weight.dequantised:
        return
    weight.dequantised = OnnxConstant(weight.name, TensorSpec(np.dtype(np.float32), shape), load)
    for part in filter(None, parts):
        # A real weight must not be hidden by posing as the scale of some junk.
        part.is_scale = part.spec.size < weight.spec.size and len(part.spec.shape) < 2


def _bias_scale(
    of_input: OnnxConstant | None, of_weight: OnnxConstant | None
) -> OnnxConstant | None:
    if of_input is None or of_weight is None or of_input.spec.size != 1:
        return None

    def load() -> Array:
        return dequantise(of_weight.load(), of_input.load(), np.zeros(()), 0)

    return OnnxConstant("", of_weight.spec, load)
