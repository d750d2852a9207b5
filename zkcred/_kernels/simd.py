"""Vector code for kernels, written as Python expressions and emitted as portable LLVM IR.

Numba's own vectoriser gives up on short lane loops and cannot hold a block of rows in registers.
The body of a `vector_code` function runs at compile time: its Python loops unroll, and each
operator on a `Value` emits one instruction. None of them branches or indexes on a value.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from zkcred.jit import processor

VECTOR_BITS = 512 if "+avx512f" in processor()[2] else 256
LANES = VECTOR_BITS // 32  # rounds of the protocol that are worked on at once, one in each lane


@dataclass(frozen=True)
class Value:
    """An unsigned integer, or a vector of them. A Python int beside it goes to every lane."""

    builder: Any
    ir: Any

    def _emit(self, instruction: str, other: "Value | int") -> "Value":
        return self._new(getattr(self.builder, instruction)(self.ir, self._operand(other)))

    __add__ = partialmethod(_emit, "add")
    __sub__ = partialmethod(_emit, "sub")
    __mul__ = partialmethod(_emit, "mul")
    __and__ = partialmethod(_emit, "and_")
    __or__ = partialmethod(_emit, "or_")
    __xor__ = partialmethod(_emit, "xor")
    __lshift__ = partialmethod(_emit, "shl")
    __rshift__ = partialmethod(_emit, "lshr")
    signed_shift = partialmethod(_emit, "ashr")

    def __invert__(self) -> "Value":
        return self._new(self.builder.not_(self.ir))

    def compare(self, relation: str, other: "Value | int") -> "Value":
        return self._new(self.builder.icmp_unsigned(relation, self.ir, self._operand(other)))

    def signed_above(self, other: "Value") -> "Value":
        return self._new(self.builder.icmp_signed(">", self.ir, other.ir))

    def select(self, if_set: "Value", if_clear: "Value") -> "Value":
        return self._new(self.builder.select(self.ir, if_set.ir, if_clear.ir))

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`."""
        order = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return self._new(self.builder.shuffle_vector(self.ir, (other or self).ir, order))

    def view(self, bits: int, lanes: int) -> "Value":
        """The same bits as `lanes` integers of another width."""
        return self._new(self.builder.bitcast(self.ir, ir.VectorType(ir.IntType(bits), lanes)))

    def resize(self, bits: int) -> "Value":
        """Truncate or zero-extend each lane."""
        wanted = ir.VectorType(ir.IntType(bits), self.ir.type.count)
        change = self.builder.trunc if bits < self.ir.type.element.width else self.builder.zext
        return self._new(change(self.ir, wanted))

    def _new(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def _operand(self, other: "Value | int") -> Any:
        if isinstance(other, Value):
            return other.ir
        kind = self.ir.type
        return kind([other] * kind.count if isinstance(kind, ir.VectorType) else other)


@dataclass(frozen=True)
class Memory:
    """A C-contiguous array, addressed by flat element index."""

    code: "Emitter"
    data: Any
    size: Any

    def as_bytes(self) -> "Memory":
        builder = self.code.builder
        size = builder.mul(self.size, cgutils.intp_t(self.data.type.pointee.width // 8))
        return Memory(self.code, builder.bitcast(self.data, ir.IntType(8).as_pointer()), size)

    def load(self, index: Value | int, lanes: int) -> Value:
        builder = self.code.builder
        return Value(builder, builder.load(self._pointer(index, lanes), align=1))

    def store(self, index: Value | int, value: Value) -> None:
        self.code.builder.store(value.ir, self._pointer(index, value.ir.type.count), align=1)

    def broadcast(self, index: Value | int, lanes: int) -> Value:
        return self.load(index, 1).pick([0] * lanes)

    def index_at(self, index: Value | int) -> Value:
        """An element of a public table, to use as an index."""
        builder = self.code.builder
        return Value(builder, builder.bitcast(self.load(index, 1).resize(64).ir, cgutils.intp_t))

    def _pointer(self, index: Value | int, lanes: int) -> Any:
        context, builder = self.code.context, self.code.builder
        first = self.code.index(index)
        if context.enable_boundscheck:
            for end in (first, first + (lanes - 1)):
                cgutils.do_boundscheck(context, builder, end.ir, self.size)
        vector = ir.VectorType(self.data.type.pointee, lanes)
        return builder.bitcast(builder.gep(self.data, [first.ir]), vector.as_pointer())


@dataclass(frozen=True)
class Variable:
    """A public index that branches may change."""

    builder: Any
    slot: Any

    def get(self) -> Value:
        return Value(self.builder, self.builder.load(self.slot))

    def set(self, value: Value) -> None:
        self.builder.store(value.ir, self.slot)


@dataclass(frozen=True)
class Emitter:
    """Control flow, which only ever depends on public sizes and tables."""

    context: Any
    builder: Any

    def index(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else Value(self.builder, cgutils.intp_t(value))

    def variable(self, value: Value | int) -> Variable:
        return Variable(self.builder, cgutils.alloca_once_value(self.builder, self.index(value).ir))

    def constant(self, bits: int, lanes: Sequence[int]) -> Value:
        return Value(self.builder, ir.VectorType(ir.IntType(bits), len(lanes))(list(lanes)))

    @contextmanager
    def loop(
        self, stop: Value | int, step: int = 1, *, carried: list[Value] | None = None
    ) -> Iterator[Value]:
        """Count from 0 to `stop`. The body may update the list `carried` in place."""
        builder, values = self.builder, carried or []
        slots = [cgutils.alloca_once_value(builder, value.ir) for value in values]
        bounds = (self.index(bound).ir for bound in (0, stop, step))
        with cgutils.for_range_slice(builder, *bounds) as (counter, _):
            values[:] = [Value(builder, builder.load(slot)) for slot in slots]
            yield Value(builder, counter)
            for value, slot in zip(values, slots, strict=True):
                builder.store(value.ir, slot)
        values[:] = [Value(builder, builder.load(slot)) for slot in slots]

    def align_stack(self) -> None:
        """LLVM does not align the registers that it spills, unless the frame holds aligned data."""
        slot = cgutils.alloca_once(self.builder, ir.IntType(8))
        slot.align = VECTOR_BITS // 8
        _zero(self.builder, slot, cgutils.intp_t(1))

    @contextmanager
    def when(self, index: Value, equals: int) -> Iterator[None]:
        with self.builder.if_then(index.compare("==", equals).ir):
            yield


def vector_code(emit: Callable[..., None]) -> Callable[..., None]:
    """Make `emit(code, *arguments)` callable from a kernel, without its first argument.

    An array arrives as Memory, an integer as a Value, and None as None.
    """

    def declare(typing_context: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            code = Emitter(context, builder)
            values = zip(kinds, cgutils.unpack_tuple(builder, packed[0]), strict=True)
            emit(code, *(_argument(code, kind, value) for kind, value in values))
            return context.get_dummy_value()

        if any(isinstance(kind, types.Array) and kind.layout != "C" for kind in kinds):
            return None
        return types.void(types.StarArgTuple.from_types(kinds)), generate

    declare.__name__, declare.__module__ = emit.__name__, emit.__module__
    compiled: Callable[..., None] = intrinsic(declare)
    return compiled


def _argument(code: Emitter, kind: Any, value: Any) -> Memory | Value | None:
    if isinstance(kind, types.Array):
        array = code.context.make_array(kind)(code.context, code.builder, value)
        return Memory(code, array.data, array.nitems)
    if isinstance(kind, types.NoneType):
        return None
    return Value(code.builder, code.context.cast(code.builder, value, kind, types.intp))


@vector_code
def wipe(code: Emitter, *arrays: Memory) -> None:
    """Zero arrays, by writes that the compiler may not drop as dead."""
    for array in map(Memory.as_bytes, arrays):
        _zero(code.builder, array.data, array.size)


def _zero(builder: Any, data: Any, size: Any) -> None:
    byte = ir.IntType(8)
    memset = builder.module.declare_intrinsic("llvm.memset", (byte.as_pointer(), cgutils.intp_t))
    builder.call(memset, [data, byte(0), size, cgutils.true_bit])


@intrinsic  # type: ignore[untyped-decorator]
def trailing_zeros(typing_context: Any, word: Any) -> Any:
    """The position of a uint64's lowest set bit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.intp(types.uint64), generate
