"""Tell a second set of a model's weights from other tensors. In a copy it would be unmarked."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypeAlias

import numpy as np

from tracing.models import TensorSpec, is_float
from zkcred.arrays import Array, Model

Shape: TypeAlias = tuple[int, ...]

SECOND_SET = "a second set of weights"
TRAINING_STATE = "training state"
MAYBE_WEIGHTS = "data that could hold weights, and cannot be marked"

_WORD = 64  # signs, which a change of precision keeps
_FEWEST_REPEATED = 256  # a smaller matrix is not looked for
_PIECE = 1 << 22


def allowance(model_bytes: int) -> int:
    """How many bytes of numbers may travel unmarked beside a model: too few to stand in for it."""
    return max(model_bytes // 20, 1 << 14)


def is_matrix(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1


def is_quantised(specs: Collection[TensorSpec]) -> bool:
    """Whether it has more integers than a network's indices need. Integers take no mark."""
    integers = (spec for spec in specs if not is_float(spec.dtype) and spec.dtype.kind != "b")
    return sum(spec.nbytes for spec in integers) > allowance(sum(spec.nbytes for spec in specs))


def has_same_shapes(shapes: Iterable[Shape], model: Iterable[Shape]) -> bool:
    """Whether there are matrices among `shapes` like those that hold most of `model`'s weights."""
    own, models = _matrices(shapes), _matrices(model)
    return 2 * _weights(own & models) > _weights(models)


def find_repeat(tensors: Model, matrices: Model) -> tuple[str, str] | None:
    """A tensor that holds a matrix's numbers in their order, in any shape and at any precision.

    Returns the names of both. Signs are matched first, a word at a time, and then the numbers.
    """
    if not tensors:
        return None
    samples = _samples(matrices)
    words = np.array(list(samples), np.uint64)
    for name in tensors if samples else ():
        numbers = tensors[name].reshape(-1)
        for start in range(0, len(numbers) - _WORD + 1, _PIECE):
            piece = numbers[start : start + _PIECE]
            signs = _sign_words(piece[: len(piece) - len(piece) % _WORD])
            for index in np.flatnonzero(np.isin(signs, words)):
                source, expected = samples[int(signs[index])]
                found = piece[index * _WORD : (index + 1) * _WORD].astype(np.float32)
                if np.allclose(found, expected, rtol=0.02, atol=1e-6):
                    return name, source
    return None


def _samples(matrices: Model) -> dict[int, tuple[str, Array]]:
    """Runs from the middle of each matrix, by their signs: one for each offset within a word."""
    samples = {}
    for name in matrices:
        matrix = matrices[name]
        if matrix.size < _FEWEST_REPEATED:
            continue
        middle = matrix.flat[matrix.size // 2 : matrix.size // 2 + 2 * _WORD - 1].astype(np.float32)
        runs = np.lib.stride_tricks.sliding_window_view(middle, _WORD)
        for word, run in zip(_sign_words(runs).tolist(), runs, strict=True):
            if 4 <= word.bit_count() <= _WORD - 4:  # a run of one sign would match zeros and masks
                samples[word] = name, run
    return samples


def _sign_words(numbers: Array) -> Array:
    return np.packbits(np.signbit(numbers.astype(np.float32, copy=False))).view(np.uint64)


def _matrices(shapes: Iterable[Shape]) -> Counter[Shape]:
    """Counted whatever the order of their axes, which differs between libraries."""
    return Counter(tuple(sorted(n for n in shape if n > 1)) for shape in filter(is_matrix, shapes))


def _weights(matrices: Counter[Shape]) -> int:
    return sum(math.prod(shape) * count for shape, count in matrices.items())
