"""The values beside tensors that `torch.load(weights_only=True)` builds, and so a copy can hold."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tracing.formats.secret_scan import spelt
from tracing.formats.torch.inert_pickle import Call, PickledName
from zkcred.arrays import Array

KEY = "key"  # the function of a `Call` that stands for a key which is not text or a small integer

_BYTES = "_codecs.encode"  # how protocol 2 spells bytes
_BUILT_IN = ("bytes", "bytearray", "set", "complex")
_CALLS = {
    *(KEY, _BYTES, "torch.Size", "torch.device", "collections.Counter"),
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in _BUILT_IN),
}
_NAME = re.compile(r"torch\.((b?float|q?u?int|complex)\d\w*|bool|per_(tensor|channel)_\w+)")
_DEEPEST = 16


@dataclass(frozen=True, eq=False)
class Constant:
    """A small tensor beside the model, such as a mean to normalise by. It is copied as it is."""

    key: str  # of its storage
    array: Array


def is_plain_call(node: Any) -> bool:
    return (
        isinstance(node, Call)
        and node.function in _CALLS
        and isinstance(node.arguments, tuple)
        and node.state is None
        and not node.items
    )


def is_plain_name(dotted: str) -> bool:
    return dotted in _CALLS or bool(_NAME.fullmatch(dotted))


class PlainValue:
    """What one entry of a checkpoint holds. `step` is called for each value that is looked at."""

    def __init__(self, key: Any, value: Any, step: Callable[[], None]) -> None:
        self.can_be_copied = True
        self.raw_bytes = 0  # in strings of bytes, which could be anything
        self.floats = 0
        self.texts: list[bytes] = []  # each with its key
        self._step = step
        self._look_at(None, key, 0)
        self._look_at(key, value, 0)

    def _look_at(self, key: Any, node: Any, depth: int) -> None:
        self._step()
        if is_plain_call(node) and node.function == _BYTES:
            match node.arguments:
                case [str(text), "latin1"]:
                    node = text.encode("latin1", errors="replace")
                case _:
                    self.can_be_copied = False
        if isinstance(node, bytes | bytearray):
            self.raw_bytes += len(node)
            self.texts.append(bytes(node))
        elif isinstance(node, str):
            self.texts.append(spelt(key if isinstance(key, str) else "", node))
        elif isinstance(node, float):
            self.floats += 1
        elif isinstance(node, PickledName):
            self.can_be_copied &= bool(_NAME.fullmatch(node.dotted))
        elif depth < _DEEPEST and (isinstance(node, dict | list | tuple) or is_plain_call(node)):
            for part_key, part in _parts(node):
                if self.can_be_copied:
                    self._look_at(part_key, part, depth + 1)
        elif not (node is None or isinstance(node, int)):
            self.can_be_copied = False


def _parts(node: Any) -> Iterator[tuple[Any, Any]]:
    """Each value in a container, with its key if it has one."""
    if isinstance(node, dict):
        yield from node.items()
        yield from ((None, part) for part in (*node, getattr(node, "state", None)))
    else:
        yield from ((None, part) for part in (node.arguments if isinstance(node, Call) else node))
