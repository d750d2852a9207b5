"""The arithmetic that takes a suspect's residual stream back to the base's.

Each fit is given pairs of matrices whose rows are the stream. It returns a rotation with a row for
each of the suspect's channels and a column for each of the base's.
"""

from typing import Protocol

import numpy as np

from tracing.alignment.channels import sample_columns
from tracing.alignment.orders import Order
from tracing.alignment.rotations import unit_columns
from tracing.alignment.signatures import signature
from tracing.alignment.tensors import Floats, standardised
from zkcred.arrays import Array

_RIDGE = 0.1  # of the variance of one of the stream's weaker directions
_SPARE_COLUMNS = 16
_LEAST_STRETCH = 0.05  # of the median direction's


class StreamFit(Protocol):
    def add(self, base: Array, suspect: Array, columns: Order) -> None: ...

    def rotation(self) -> Floats: ...


class RotatedStreamFit:
    """For a stream that was rotated, and perhaps cut short: an orthogonal Procrustes fit."""

    def __init__(self) -> None:
        self._products: Array = np.zeros((), np.float32)

    def add(self, base: Array, suspect: Array, columns: Order) -> None:
        x, y = unit_columns(base, suspect, columns, 8 * len(base))
        self._products = self._products + y @ x.T

    def rotation(self) -> Floats:
        return nearest_rotation(self._products)


class PaddedStreamFit:
    """For a stream that also has spare directions, which may hold junk of any size.

    Junk would tilt a Procrustes fit towards itself. A regression of the base on the suspect gives
    it no weight, so the rotation is the one nearest to that regression.
    """

    def __init__(self) -> None:
        self._gram: Array = np.zeros(())
        self._products: Array = np.zeros(())
        self._last_rotation: Floats | None = None

    def add(self, base: Array, suspect: Array, columns: Order) -> None:
        samples = 8 * len(suspect)
        x = sample_columns(base, columns.known, samples)
        y = sample_columns(suspect, columns.known_places, samples)
        # Junk is part of the length of the suspect's columns, until a rotation leaves it out.
        without_junk = x if self._last_rotation is None else self._last_rotation.T @ y
        x, y = _divided_by_lengths(x, x), _divided_by_lengths(y, without_junk)
        self._gram = self._gram + y @ y.T
        self._products = self._products + y @ x.T

    def rotation(self) -> Floats:
        their_width, our_width = self._products.shape
        # The ridge keeps out directions that hold nothing but rounding errors.
        weak_variance = np.linalg.eigvalsh(self._gram)[::-1][our_width * 7 // 8]
        ridge = max(_RIDGE * weak_variance, 1e-12 * self._gram.trace(), 1e-30)
        regression = np.linalg.solve(self._gram + ridge * np.eye(their_width), self._products)
        left, stretches, right = np.linalg.svd(regression, full_matrices=False)
        # The suspect may lack a direction: under a LayerNorm it can drop the channels' mean.
        # To complete the rotation with some spare direction would let junk in.
        scale = np.median(stretches)
        kept = stretches > _LEAST_STRETCH * scale
        rotation: Floats = (left[:, kept] @ right[kept]).astype(np.float32)
        self._last_rotation = rotation
        # The whole stream may have been rescaled, and pairs that are added later will not be.
        self._gram, self._products = self._gram * scale**2, self._products * scale
        return rotation


def share_unexplained(base: Array, suspect: Array, columns: Order) -> float:
    """Estimate the share of the base's variance that a fit would leave, at far less cost.

    It finds a few mixtures of columns that cancel in the suspect, and sees what they leave in the
    base. With too few columns none cancel, so it compares the columns' correlations instead.
    """
    width = len(suspect)
    if len(columns.known) < width + _SPARE_COLUMNS:
        _, ours = standardised(signature(base, columns.known))
        _, theirs = standardised(signature(suspect, columns.known_places))
        return 1 - float(ours @ theirs) ** 2
    x = sample_columns(base, columns.known, width + _SPARE_COLUMNS).astype(np.float64)
    y = sample_columns(suspect, columns.known_places, width + _SPARE_COLUMNS).astype(np.float64)
    square, spare = y[:, :width], y[:, width:]
    # Empty directions make the square singular. No suspect can cancel a nudge that
    # depends on the base.
    nudge = 1e-7 * (np.abs(y).mean() + 1e-30) * (2 + np.cos(x.sum()))
    weights = np.linalg.solve(square + nudge * np.eye(width), spare)
    mixtures = np.linalg.qr(np.concatenate([weights, -np.eye(_SPARE_COLUMNS)])).Q
    return float(((x @ mixtures) ** 2).mean() / (x.var(axis=1).mean() + 1e-300))


def nearest_rotation(products: Array) -> Floats:
    """The Q with orthonormal rows that brings Q^T suspect nearest the base."""
    left, _, right = np.linalg.svd(products.astype(np.float64), full_matrices=False)
    rotation: Floats = (left @ right).astype(np.float32)
    return rotation


def _divided_by_lengths(matrix: Floats, measure: Floats) -> Array:
    """Divide each column by the length of that of `measure`, in float64: junk may be huge."""
    lengths = np.linalg.norm(measure.astype(np.float64), axis=0)
    divided: Array = matrix / np.where(lengths > 0, lengths, np.inf)
    return divided
