"""How a reader says that a file's bytes are wrong, as opposed to its own code.

A reader checks what it takes from a file, and raises `Damage`. Any other error is a bug, and must
surface: were it skipped as junk, it would weaken a trace without a word.
"""

import errno
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ParamSpec, TypeVar

from zkcred.errors import MalformedInput

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_AXES = 64
MOST_ELEMENTS = 1 << 58  # of any type, NumPy can still count their bytes


class Damage(MalformedInput):
    """Bytes are not what their format promises. Whoever catches it names the file or tensor."""


def parsed(
    parse: Callable[Arguments, Result], *arguments: Arguments.args, **options: Arguments.kwargs
) -> Result:
    """Call another library's parser, which may raise anything on bad bytes. Never pass our own."""
    try:
        return parse(*arguments, **options)
    except Exception as error:
        # The machine is at fault for these, unless the file asked for an impossible seek.
        if isinstance(error, MemoryError | OSError) and getattr(error, "errno", 0) != errno.EINVAL:
            raise
        raise Damage(" ".join(str(error).split()) or type(error).__name__) from error


def check_shape(shape: tuple[int, ...]) -> None:
    """Refuse a shape that no array can have. NumPy bounds the other axes of an empty one, too."""
    if len(shape) > MOST_AXES or min(shape, default=0) < 0:
        raise Damage("its shape is impossible")
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise Damage("its shape is impossibly large")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Report any `Damage` in the block as damage to the whole file."""
    try:
        yield
    except Damage as error:
        raise MalformedInput(
            f"{path} is truncated or damaged ({str(error)[:200]}); copy or download it again"
        ) from error


def truncated(path: Path) -> MalformedInput:
    return MalformedInput(f"{path} is truncated; copy or download it again")
