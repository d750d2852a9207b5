"""Name the disguises that an alignment undid, for the finding."""

import math
from collections.abc import Iterator

from tracing.alignment.passes import Found, Matches, sources_of
from tracing.alignment.pieces import Piece
from tracing.alignment.tensors import Shape, Shapes, Tensors
from tracing.alignment.vectors import VectorMatch
from tracing.alignment.whole_tensors import TensorMatch


def name_disguises(found: Matches, wanted: Shapes, suspect: Tensors) -> list[str]:
    notes: set[str] = set()
    for name, match in found.items():
        notes.update(_tensor_notes(name, match, wanted[name], suspect))
    if len(found) < len(wanted):
        notes.add("missing tensors")
    return sorted(notes)


def _tensor_notes(name: str, match: Found, shape: Shape, suspect: Tensors) -> Iterator[str]:
    sources = sources_of([match])
    if name not in sources:
        yield "renamed tensors"
    if len(sources) > 1:
        yield "split tensors"
    if isinstance(match, TensorMatch):
        if match.axes is not None or suspect.shape(match.source) != shape:
            yield "transposed or reshaped tensors"
    elif isinstance(match, VectorMatch):
        if not match.order.keeps_sequence:
            yield "permuted channels"
    else:
        for piece in match:
            yield from _piece_notes(piece)
        if sum(piece.size for piece in match) < math.prod(shape):
            yield "removed channels"


def _piece_notes(piece: Piece) -> Iterator[str]:
    for order in (piece.rows.order, piece.columns.order):
        if not order.keeps_sequence:
            yield "permuted channels"
        if order.length > len(order.places):
            yield "fused or padded tensors"
    if piece.rotation is not None:
        yield "rotated residual stream"
    if piece.mixed_heads is not None:
        yield "mixed channels"
