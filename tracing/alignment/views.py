"""Views of a tensor as a matrix of channels, with a third axis for a kernel's positions."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tracing.alignment.tensors import Shape, squeezed
from zkcred.arrays import Array


class MatrixView(NamedTuple):
    """One way to see a tensor, or one layer of a stack, as rows x columns x kernel positions."""

    name: str
    stored: Shape  # what the tensor, or one layer of it, is reshaped to
    axes: tuple[int, int]  # where the rows and the columns lie in `stored`
    layer: int | None = None  # its place in a stack of matrices, such as experts

    @property
    def rows(self) -> int:
        return self.stored[self.axes[0]]

    @property
    def columns(self) -> int:
        return self.stored[self.axes[1]]

    @property
    def size(self) -> int:
        return math.prod(self.stored)

    @property
    def kernel_size(self) -> int:
        return self.size // (self.rows * self.columns)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.kernel_size

    @property
    def transposed(self) -> "MatrixView":
        return MatrixView(self.name, self.stored, (self.axes[1], self.axes[0]), self.layer)

    @property
    def untransposed(self) -> "MatrixView":
        return self if self.axes[0] < self.axes[1] else self.transposed

    def of(self, tensor: Array) -> Array:
        """The numbers in this view of `tensor`. They are not copied if it is contiguous."""
        if self.layer is not None:
            tensor = tensor.squeeze()[self.layer]
        moved = np.moveaxis(tensor.reshape(self.stored), self.axes, (0, 1))
        return moved.reshape(self.rows, self.columns, -1)


def base_views(name: str, shape: Shape) -> list[MatrixView]:
    """The matrices in a tensor, guessing its layout from its shape. A vector has none."""
    shape = squeezed(shape)
    if len(shape) < 2:
        return []
    if len(shape) == 3 and shape[0] <= min(shape[1:]):
        return [MatrixView(name, shape[1:], (0, 1), layer) for layer in range(shape[0])]
    kernel_first = len(shape) > 3 and math.prod(shape[:-2]) < math.prod(shape[2:])
    return [MatrixView(name, shape, (len(shape) - 2, len(shape) - 1) if kernel_first else (0, 1))]


def suspect_views(
    name: str, shape: Shape, kernel_sizes: Collection[int], lengths: Collection[int]
) -> list[MatrixView]:
    """Every view that could match one of the base's, given its kernel sizes and axis lengths."""
    shape = squeezed(shape)
    views = base_views(name, shape)
    if len(shape) > 2:
        last = len(shape) - 1
        views += [MatrixView(name, shape, axes) for axes in ((0, 1), (0, last), (last - 1, last))]
    if len(shape) == 3:
        # Attention weights are often stored with an axis for the attention heads.
        first, heads, last = shape
        for merged in ((first, heads * last), (first * heads, last)):
            if all(length in lengths for length in merged):
                views.append(MatrixView(name, merged, (0, 1)))
    return [view for view in dict.fromkeys(views) if view.kernel_size in kernel_sizes]
