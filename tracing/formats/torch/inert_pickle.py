"""Read a pickle as data. Nothing that it names is imported, and nothing is called.

Where an unpickler would call something, this leaves a `Call` that records the request. So a
checkpoint with custom objects can be read, which `torch.load(weights_only=True)` refuses.
"""

import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from tracing.formats.damage import Damage

PERSISTENT = "persistent id"
INLINE_STORAGE = "torch.storage._load_from_bytes"  # how `pickle` alone saves a tensor's data

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if any(word in opcode.name for word in ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTE"))
} - {"LONG_BINGET", "LONG_BINPUT"}
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
_COUNTED_TOGETHER = 256  # instructions
# A pickle can use one text a million times over, so a name or a key that is copied must be short.
_LONGEST_DOTTED, _LONGEST_KEY = 256, 4096


@dataclass(frozen=True, slots=True)
class PickledName:
    """A class or function, by its dotted name."""

    dotted: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object that the pickle asks for: what to call, with what, and what to add to it."""

    function: str
    arguments: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


class PickledOrderedDict(dict[Any, Any]):
    """An OrderedDict, with the attributes that were set on it."""

    state: Any = None


def load(stream: IO[bytes], count: Callable[[int], None], references: list[Call]) -> Any:
    """Read one pickle, and leave `stream` just after it.

    `count` is told of the instructions as they are read, and raises if they are too many.
    The objects that stand for storages are added to `references`.
    """
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int | None, Any] = {}
    for step, (opcode, argument, _) in enumerate(_opcodes(stream), 1):
        name = opcode.name
        if step % _COUNTED_TOGETHER == 0:
            count(_COUNTED_TOGETHER)
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            if not stack:
                raise _misplaced(name)
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            if argument not in memo:
                raise _misplaced(name)
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(stack)
            stack = []
        elif pickletools.markobject in opcode.stack_before:
            if not marks or len(marks[-1]) < opcode.stack_before.index(pickletools.markobject):
                raise _misplaced(name)
            marked, stack = stack, marks.pop()
            _apply_to_marked(name, marked, stack)
        elif len(stack) < len(opcode.stack_before):
            raise _misplaced(name)
        elif name == "BINPERSID":
            stack[-1] = Call(PERSISTENT, stack[-1])
            references.append(stack[-1])
        elif name == "STOP":
            count(step % _COUNTED_TOGETHER)
            return stack.pop()
        else:
            _apply(name, argument, stack)
            if name == "REDUCE" and getattr(stack[-1], "function", "") == INLINE_STORAGE:
                references.append(stack[-1])
    raise Damage("its pickle has no end")


def _opcodes(stream: IO[bytes]) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    try:
        yield from pickletools.genops(stream)  # errors in the caller's loop do not come here
    except (ValueError, OverflowError) as error:
        raise Damage(error) from error


def _misplaced(opcode: str) -> Damage:
    return Damage(f"its pickle has {opcode} without the values that it needs")


def _apply(name: str, argument: Any, stack: list[Any]) -> None:
    if name in _CONSTANTS:
        stack.append(_CONSTANTS[name])
    elif name in ("TUPLE1", "TUPLE2", "TUPLE3"):
        count = int(name[-1])
        stack[-count:] = [tuple(stack[-count:])]
    elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        if name == "NEWOBJ_EX":
            stack.pop()
        arguments = stack.pop()
        stack[-1] = _call(stack[-1], arguments)
    elif name == "GLOBAL":
        stack.append(PickledName(argument[:_LONGEST_DOTTED].replace(" ", ".")))
    elif name == "STACK_GLOBAL":
        if not all(isinstance(part, str) for part in stack[-2:]):
            raise _misplaced(name)
        stack[-2:] = [PickledName(".".join(part[:_LONGEST_DOTTED] for part in stack[-2:]))]
    elif name in ("EMPTY_LIST", "EMPTY_DICT"):
        stack.append([] if name == "EMPTY_LIST" else {})
    elif name in ("APPEND", "SETITEM"):
        count = 1 if name == "APPEND" else 2
        added = stack[-count:]
        del stack[-count:]
        _apply_to_marked(name + "S", added, stack)
    elif name == "BUILD":
        state = stack.pop()
        if isinstance(stack[-1], Call | PickledOrderedDict):
            stack[-1].state = state
    elif name == "DUP":
        stack.append(stack[-1])
    elif name == "POP":
        stack.pop()
    elif name not in ("PROTO", "FRAME", "READONLY_BUFFER"):
        stack.append(Call(name, ()))  # a set, or a reference to something outside the pickle


def _apply_to_marked(name: str, marked: list[Any], stack: list[Any]) -> None:
    """Apply an opcode that takes all the values since the last MARK."""
    if name in ("TUPLE", "LIST"):
        stack.append(tuple(marked) if name == "TUPLE" else marked)
    elif name == "DICT":
        stack.append(_set_items({}, marked))
    elif name == "SETITEMS":
        _set_items(stack[-1].items if isinstance(stack[-1], Call) else stack[-1], marked)
    elif name in ("APPENDS", "ADDITEMS"):
        target = stack[-1]
        if isinstance(target, Call):
            target.items.update(enumerate(marked, len(target.items)))
        elif isinstance(target, list):
            target.extend(marked)
    elif name != "POP_MARK":
        stack.append(Call(name, tuple(marked)))


def _call(function: Any, arguments: Any) -> Any:
    dotted = function.dotted if isinstance(function, PickledName) else ""
    if dotted not in _DICTS:
        return Call(dotted, arguments)
    mapping = PickledOrderedDict()
    match arguments:
        case [list(pairs), *_]:  # as Python 2 wrote it
            for pair in pairs:
                if isinstance(pair, list | tuple):
                    _set_items(mapping, list(pair[:2]))
            pairs.clear()  # or each further use of the list would cost as much again
    return mapping


def _set_items(target: Any, flat: list[Any]) -> Any:
    """Set keys and values, which alternate in `flat`. What `target` cannot take is dropped."""
    if len(flat) % 2:
        raise Damage("its pickle has a key without a value")
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        # Hashing a crafted tuple could take for ever, or overflow the interpreter's stack.
        plain = isinstance(key, str) and len(key) <= _LONGEST_KEY
        plain = plain or (isinstance(key, int) and key.bit_length() <= 60)
        if isinstance(target, dict):
            target[key if plain else Call("key", (key,))] = value
        elif (
            isinstance(target, list) and isinstance(key, int) and -len(target) <= key < len(target)
        ):
            target[key] = value
    return target
