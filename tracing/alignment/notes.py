"""Name the disguises that an alignment undid, for the finding.

A note tells the reader that somebody did something, so it needs more evidence than a match does.
A wrong match only adds noise to a reading, and damaged weights always cause a few.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np

from tracing.alignment.passes import Found, Matches, sources_of
from tracing.alignment.pieces import Piece
from tracing.alignment.significance import CLEAR_FIT, is_permuted, is_real_gain
from tracing.alignment.tensors import Floats, Shape, Shapes, Tensors
from tracing.alignment.vectors import VectorMatch
from tracing.alignment.whole_tensors import TensorMatch

_LEAST_SHARE = 0.1  # of a tensor; a quantiser's few scales may resemble some of its channels


def name_disguises(found: Matches, wanted: Shapes, suspect: Tensors) -> list[str]:
    clear = {
        name: match for name, match in found.items() if _is_clear(match, wanted[name], suspect)
    }
    used = sources_of(found.values())
    notes: set[str] = set()
    for name, match in clear.items():
        notes.update(_tensor_notes(name, match, wanted[name], suspect))
        if isinstance(match, list) and _lost_channels(match, wanted[name], suspect, used):
            notes.add("removed channels")
    unmatched = wanted.keys() - found.keys()
    if clear and any(_is_absent(name, wanted[name], suspect, used) for name in unmatched):
        notes.add("missing tensors")
    return sorted(notes)


def _is_clear(match: Found, shape: Shape, suspect: Tensors) -> bool:
    """Whether it explains a real share of its weights. A match by name or shape explains none."""
    if not isinstance(match, list):
        return match.fit**2 >= CLEAR_FIT
    size = math.prod(shape)
    # A packed integer follows the weight in its top bits, so the others would seem to be removed.
    if any(suspect.could_pack(source, size) for source in sources_of([match])):
        return False
    return sum(piece.size for piece in match if piece.fit >= CLEAR_FIT) >= _LEAST_SHARE * size


def _tensor_notes(name: str, match: Found, shape: Shape, suspect: Tensors) -> Iterator[str]:
    if isinstance(match, TensorMatch):
        if match.axes is not None or suspect.shape(match.source) != shape:
            yield "transposed or reshaped tensors"
    elif isinstance(match, VectorMatch):
        if is_permuted(match.order, match.fit**2):
            yield "permuted channels"
    else:
        match = [piece for piece in match if piece.fit >= CLEAR_FIT]
        for piece in match:
            yield from _piece_notes(piece)
    sources = sources_of([match])
    if name not in sources:
        yield "renamed tensors"
    if len(sources) > 1:
        yield "split tensors"


def _piece_notes(piece: Piece) -> Iterator[str]:
    for order in (piece.rows.order, piece.columns.order):
        if is_permuted(order, piece.fit):
            yield "permuted channels"
        if order.length > len(order.places):
            yield "fused or padded tensors"
    if piece.rotation is not None and _mixes_channels(piece.rotation):
        yield "rotated residual stream"
    if piece.rotation is not None and piece.source.columns > piece.target.columns:
        yield "padded residual stream"
    if piece.mixed_heads is not None and is_real_gain(piece.mixed_heads.gain, piece.fit):
        yield "mixed channels"


def _mixes_channels(rotation: Floats) -> bool:
    """Damage can prompt a rotation too, but that one leaves each channel one large part."""
    # Spare channels end up nowhere, so look from the narrower of the two streams.
    channels = rotation.T if len(rotation) > rotation.shape[1] else rotation
    sample = channels[:: max(1, len(channels) // 32)]
    squares = np.sort(sample**2, axis=1)
    largest, next_largest = squares[:, -1].mean(), squares[:, -2:].min(axis=1).mean()
    return bool(largest < min(0.5, 4 * next_largest))


def _lost_channels(
    pieces: list[Piece], shape: Shape, suspect: Tensors, used: Collection[str]
) -> bool:
    """Whether the suspect has too few numbers for this tensor, and no further shard of it."""
    held = [suspect.shapes[source] for source in sources_of([pieces])]
    if sum(map(math.prod, held)) >= math.prod(shape):
        return False
    return not any(other in held for name, other in suspect.shapes.items() if name not in used)


def _is_absent(name: str, shape: Shape, suspect: Tensors, used: Collection[str]) -> bool:
    """Whether none of the suspect's unused tensors could be this one, damaged or packed."""
    size = math.prod(shape)
    return not any(
        other == name or math.prod(suspect.shapes[other]) == size or suspect.could_pack(other, size)
        for other in suspect.shapes
        if other not in used
    )
