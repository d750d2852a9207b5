"""A part of a base's tensor that was found in a suspect, and how the parts are put together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracing.alignment.channels import SHORT_CHANNEL, ChannelMatch
from tracing.alignment.rotations import MixedHeads, unmix
from tracing.alignment.tensors import Floats, Shape, Tensors, finite
from tracing.alignment.views import MatrixView
from zkcred.arrays import Array


@dataclass(frozen=True, eq=False)
class Piece:
    """A match between one view of the base, the target, and one of the suspect, the source.

    target[i, j] is (source @ rotation)[rows[i], columns[j]], once `mixed_heads` are unmixed.
    """

    target: MatrixView
    source: MatrixView
    rows: ChannelMatch
    columns: ChannelMatch
    rotation: Floats | None = None
    mixed_heads: MixedHeads | None = None

    @property
    def fit(self) -> float:
        return self.rows.fit

    @property
    def size(self) -> int:
        """How many weights it accounts for, in each of the two models."""
        rows, columns = min(self.rows.order.lengths), min(self.columns.order.lengths)
        return rows * columns * self.target.kernel_size

    @property
    def transposed(self) -> "Piece":
        return Piece(self.target.transposed, self.source.transposed, self.columns, self.rows)

    @property
    def paired_weights(self) -> int:
        return len(self.rows.order.known) * len(self.columns.order.known) * self.target.kernel_size

    @property
    def lacks_short_channels(self) -> bool:
        """Whether channels went unpaired that may just hold too few numbers to be recognised."""
        axes = (self.rows.order, self.target.columns), (self.columns.order, self.target.rows)
        return any(
            length * self.target.kernel_size < SHORT_CHANNEL
            and len(order.known) < min(order.lengths)
            for order, length in axes
        )

    @property
    def unmoved(self) -> bool:
        in_place = self.rows.order.is_identity and self.columns.order.is_identity
        return in_place and self.rotation is None and self.mixed_heads is None

    def values(self, base: Tensors, suspect: Tensors) -> Array:
        """The target as the suspect has it, with NaN in the channels that it lacks."""
        matrix = load(suspect, self.source, self.rotation)
        rows, columns = self.rows.order, self.columns.order
        # Gathering is fast only in the order of memory.
        flipped = abs(matrix.strides[0]) < abs(matrix.strides[1])
        for axis, order in ((0, rows), (1, columns)):
            if not order.is_identity:
                if flipped:
                    matrix = matrix.swapaxes(0, 1).take(order.places, 1 - axis).swapaxes(0, 1)
                else:
                    matrix = matrix.take(order.places, axis)
        if self.mixed_heads is None and min(rows.places.min(), columns.places.min()) >= 0:
            return matrix
        matrix = matrix.astype(np.float32, copy=rows.is_identity and columns.is_identity)
        if self.mixed_heads is not None:
            target = load(base, self.target)
            unmix(target[:, :, 0], matrix[:, :, 0], self.mixed_heads, columns.known)
        matrix[rows.places < 0] = np.nan
        matrix[:, columns.places < 0] = np.nan
        return matrix


def load(model: Tensors, view: MatrixView, rotation: Floats | None = None) -> Array:
    matrix = view.of(model.fetch(view.name))
    return matrix if rotation is None else (finite(matrix[:, :, 0]) @ rotation)[:, :, None]


def assemble(pieces: Sequence[Piece], shape: Shape, base: Tensors, suspect: Tensors) -> Array:
    """Put one tensor together. Where pieces overlap, the first one counts."""
    first = pieces[0].target
    if len(pieces) == 1 and first.layer is None and first.untransposed.axes == (0, 1):
        values = pieces[0].values(base, suspect)
        return (values if first.axes == (0, 1) else values.swapaxes(0, 1)).reshape(shape)
    tensor = np.full(shape, np.nan, np.float32)
    for piece in pieces:
        matrix = piece.target.of(tensor)
        np.copyto(matrix, piece.values(base, suspect), "unsafe", where=np.isnan(matrix))
    return tensor
