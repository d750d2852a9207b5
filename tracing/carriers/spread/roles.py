"""Tell a model's inner matrices from its outer ones: input layers, embeddings and output layers.

Marking an outer matrix costs many times more accuracy, and leakers replace output layers anyway.
Tensors may have any names and any order, so shapes decide. A name can only make a matrix outer.
"""

import re
from collections import Counter
from collections.abc import Mapping

from tracing.carriers.spread.sites import matrix_shape

Names = tuple[str, ...]

_OUTER_NAME = re.compile(
    r"embed(?!.*(proj|conv|mlp|linear))|(^|[._/])(wte|wpe|lm_head|logits|router)($|[._/])"
    r"|^(\w*(module|model|mod)\.)*(fc|head|classifier|output|score)[./](weight|kernel)$",
    re.IGNORECASE,
)
_IMAGE_CHANNELS = 4


def find_outer(shapes: Mapping[Names, tuple[int, ...]]) -> set[Names]:
    """An inner matrix shares each of its two widths with another matrix; an outer one does not."""
    widths = {names: _widths(shape) for names, shape in shapes.items()}
    uses = Counter(width for pair in widths.values() for width in set(pair))
    channels = {widths[names][0] for names, shape in shapes.items() if len(shape) > 2}
    widest = max(uses, default=0)
    # A width that feeds an output layer is a hidden layer's, however large, and no vocabulary.
    before_output = {max(pair) for pair in widths.values() if uses[min(pair)] == 1}
    outer = set()
    for names, pair in widths.items():
        short, long = sorted(pair)
        flattened = uses[long] == 1 and any(long > c > 1 and long % c == 0 for c in channels)
        unshared = uses[short] == 1 or (uses[long] == 1 and not (flattened or is_fused(pair)))
        hidden = flattened or long in before_output
        vocabulary = long == widest > 6 * short and uses[long] <= 4 and not hidden
        named = any(map(_OUTER_NAME.search, names))
        if unshared or vocabulary or named or short <= _IMAGE_CHANNELS:
            outer.add(names)
    return outer


def is_fused(shape: tuple[int, ...]) -> bool:
    """Whether it has the shape of queries, keys and values side by side."""
    return len(shape) == 2 and max(shape) == 3 * min(shape)


def _widths(shape: tuple[int, ...]) -> tuple[int, int]:
    """The channels out and in, for kernels stored with their positions last or first."""
    if len(shape) == 2 or matrix_shape(shape)[0] == shape[0]:
        return shape[0], shape[1]
    return shape[-1], shape[-2]
