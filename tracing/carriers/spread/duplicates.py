"""Tensors that hold a marked matrix's numbers once more. None may stay unmarked in a copy."""

from collections.abc import Mapping, Set
from dataclasses import replace

import numpy as np

from tracing.carriers.interface import Embedding
from tracing.formats.second_sets import find_repeat
from tracing.models import DescribedModel, describe, is_float
from zkcred.arrays import Array, LazyModel, Model
from zkcred.errors import UnsupportedModel

_COMPARED_FIRST = 16


def find_transposes(base: Model) -> dict[str, str]:
    """Each matrix that is the transpose of an earlier one, as a tied decoder's is, and that one."""
    transposes = {}
    sources: dict[tuple[object, ...], str] = {}
    for name, spec in describe(base).items():
        if len(spec.shape) != 2 or min(spec.shape) < 2 or not is_float(spec.dtype):
            continue
        matrix = base[name]
        source = sources.get(_outline(matrix.T), name)
        if source != name and _is_transpose(matrix, base[source]):
            transposes[name] = source
        else:
            sources.setdefault(_outline(matrix), name)
    return transposes


def with_transposes(embedding: Embedding, transposes: Mapping[str, str]) -> Embedding:
    """The same copy, in which each of `transposes` follows its marked source."""
    marked = embedding.model

    def fetch(name: str) -> Array:
        if name in transposes:
            return np.ascontiguousarray(marked[transposes[name]].T)
        return marked[name]

    return replace(embedding, model=DescribedModel(describe(marked), fetch))


def require_no_repeat(base: Model, marked: Set[str]) -> None:
    """Refuse a base in which an unmarked tensor repeats a marked one, as a flat copy does."""
    specs = describe(base)
    smallest = min(specs[name].size for name in marked)
    others = [
        name
        for name, spec in specs.items()
        if name not in marked and is_float(spec.dtype) and spec.size >= smallest
    ]
    found = find_repeat(*(LazyModel(names, base.__getitem__) for names in (others, sorted(marked))))
    if found:
        raise UnsupportedModel(
            f"tensor {found[0]!r} holds the weights of {found[1]!r} once more, and they would be "
            "unmarked in every copy; remove it, or leave both unmarked with --exclude"
        )


def _is_transpose(matrix: Array, source: Array) -> bool:
    """Equal tensors share a site already, even if they are symmetric."""
    return np.array_equal(matrix.T, source) and not np.array_equal(matrix, source)


def _outline(matrix: Array) -> tuple[object, ...]:
    """What two equal matrices share, and two others hardly ever do."""
    edges = matrix[0, :_COMPARED_FIRST], matrix[len(matrix) // 2, -_COMPARED_FIRST:]
    return matrix.dtype, matrix.shape, *(edge.tobytes() for edge in edges)
