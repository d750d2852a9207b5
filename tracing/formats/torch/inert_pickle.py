"""Read a pickle as data. Nothing that it names is imported, and nothing is called.

Where an unpickler would call something, this leaves a `Call` that records the request. So a
checkpoint with custom objects can be read, which `torch.load(weights_only=True)` refuses.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

PERSISTENT = "persistent id"

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if any(word in opcode.name for word in ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTE"))
} - {"LONG_BINGET", "LONG_BINPUT"}
_DICTS = ("collections.OrderedDict", "collections.defaultdict")


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function, by its dotted name."""

    dotted: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object that the pickle asks for: what to call, with what, and what to add to it."""

    function: str
    arguments: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


class Ordered(dict[Any, Any]):
    """An OrderedDict, with the attributes that were set on it."""

    state: Any = None


def load(stream: IO[bytes], longest: int, references: list[Call]) -> Any:
    """Read one pickle, and leave `stream` just after it, or give up once past byte `longest`.

    Its persistent ids, which refer to data outside it, are added to `references`.
    """
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int | None, Any] = {}
    for opcode, argument, position in pickletools.genops(stream):
        name = opcode.name
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(stack)
            stack = []
        elif pickletools.markobject in opcode.stack_before:
            marked, stack = stack, marks.pop()
            _apply_to_marked(name, argument, marked, stack)
        elif name == "BINPERSID":
            stack[-1] = Call(PERSISTENT, stack[-1])
            references.append(stack[-1])
        elif name == "STOP":
            return stack.pop()
        else:
            _apply(name, argument, stack)
        if position and position > longest:
            break
    return None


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
        stack.append(Name(argument.replace(" ", ".")))
    elif name == "STACK_GLOBAL":
        stack[-2:] = [Name(".".join(stack[-2:]))]
    elif name in ("EMPTY_LIST", "EMPTY_DICT"):
        stack.append([] if name == "EMPTY_LIST" else {})
    elif name in ("APPEND", "SETITEM"):
        count = 1 if name == "APPEND" else 2
        added, stack[-count:] = stack[-count:], []
        _apply_to_marked(name + "S", None, added, stack)
    elif name == "BUILD":
        state = stack.pop()
        if isinstance(stack[-1], Call | Ordered):
            stack[-1].state = state
    elif name == "DUP":
        stack.append(stack[-1])
    elif name == "POP":
        stack.pop()
    elif name not in ("PROTO", "FRAME", "READONLY_BUFFER"):
        stack.append(Call(name, ()))  # a set, or a reference to something outside the pickle


def _apply_to_marked(name: str, argument: Any, marked: list[Any], stack: list[Any]) -> None:
    if name in ("TUPLE", "LIST"):
        stack.append(tuple(marked) if name == "TUPLE" else marked)
    elif name == "DICT":
        stack.append(_set_items({}, marked))
    elif name == "SETITEMS":
        _set_items(stack[-1].items if isinstance(stack[-1], Call) else stack[-1], marked)
    elif name in ("APPENDS", "ADDITEMS"):
        if isinstance(target := stack[-1], Call):
            target.items.update(enumerate(marked, len(target.items)))
        else:
            target.extend(marked)
    elif name != "POP_MARK":
        stack.append(Call(name, tuple(marked)))


def _call(function: Any, arguments: Any) -> Any:
    dotted = function.dotted if isinstance(function, Name) else ""
    if dotted not in _DICTS:
        return Call(dotted, arguments)
    mapping = Ordered()
    if arguments and isinstance(arguments[0], list):  # as Python 2 wrote it
        _set_items(mapping, [part for pair in arguments[0] for part in pair[:2]])
    return mapping


def _set_items(mapping: dict[Any, Any], flat: list[Any]) -> dict[Any, Any]:
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        # Hashing a crafted tuple could take for ever, or overflow the interpreter's stack.
        plain = isinstance(key, str) or (isinstance(key, int) and abs(key) < 1 << 60)
        mapping[key if plain else Call("key", (key,))] = value
    return mapping
