"""Estimate a suspect's unmarked base, as a combination of the bases that were kept."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.sites import Site, matrix_shape
from zkcred.arrays import Array, LazyModel, Model

_SAMPLED = 192  # rows and columns sampled from a tensor: ample for a dozen coefficients
_PASSES = 3

Sample = NDArray[np.float64]


def likeness(bases: Sequence[Model], suspect: Model, sites: Sequence[Site]) -> Sample:
    """For each base, the share of the sites that it explains. A missing tensor is unexplained."""
    explained = np.zeros(len(bases))
    for site in sites:
        if name := next((name for name in site.names if name in suspect), None):
            found, samples = _samples(bases, suspect[name], name)
            explained += site.size * _explained(found, samples) / found.size
    return explained / sum(site.size for site in sites)


def reference(bases: Sequence[Model], suspect: Model, sites: Sequence[Site]) -> Model:
    """For each of the suspect's tensors, the combination of bases that fits it best."""
    site_of = {name: site for site in sites for name in site.names}

    def fetch(name: str) -> Array:
        site = site_of[name]
        variance = float(np.mean(site.rows**2) * np.mean(site.columns**2))
        shares = _regress(*_samples(bases, suspect[name], name), variance).astype(np.float32)
        total = np.zeros(bases[0][name].shape, np.float32)
        for share, base in zip(shares, bases, strict=True):
            total += share * widen(base[name])
        return total

    return LazyModel(suspect, fetch)


def _samples(bases: Sequence[Model], tensor: Array, name: str) -> tuple[Sample, Sample]:
    """The same sample of the suspect and of each base, zero where the suspect has none."""
    height, width = shape = matrix_shape(tensor.shape)
    row_step = math.ceil(height / _SAMPLED)
    column_step = math.ceil(width * math.ceil(height / row_step) / _SAMPLED**2)
    found, *samples = (
        matrix.reshape(shape)[::row_step, ::column_step].astype(np.float64)
        for matrix in (tensor, *(base[name] for base in bases))
    )
    usable = np.abs(found) < np.finfo(np.float32).max
    usable &= found != 0
    return np.where(usable, found, 0), np.stack(samples) * usable


def _explained(found: Sample, samples: Sample) -> Sample:
    """For each base, how many weights it explains when every row may have its own scale."""
    products = np.einsum("rc,brc->br", found, samples)
    powers = np.einsum("brc,brc->br", samples, samples) * np.einsum("rc,rc->r", found, found)
    counts: Sample = _ratio(products**2, powers) @ np.count_nonzero(found, axis=1)
    return counts


def _regress(found: Sample, samples: Sample, mark_variance: float) -> Sample:
    """Fit found = row scales * column scales * (shares @ samples), one factor at a time."""
    shares: Array = np.zeros(len(samples))
    shares[_explained(found, samples).argmax()] = 1
    mark = mark_variance / (np.mean(samples[shares.argmax()] ** 2) or np.inf)
    columns = np.ones((1, found.shape[1]))
    for _ in range(_PASSES):
        fitted = np.tensordot(shares, samples, 1)
        for _ in range(2):
            rows = _slopes(found, fitted * columns, axis=1)
            sizes = np.sqrt(np.mean(found**2, axis=1, keepdims=True))
            columns = _slopes(_ratio(found, sizes), _ratio(fitted * rows, sizes), axis=0)
        # Every channel counts alike, or one that was scaled up would decide the fit.
        levelled = _ratio(found, sizes)
        weights = _ratio(1.0, sizes * np.sqrt(np.mean(levelled**2, axis=0, keepdims=True)))
        design = (samples * (rows * columns * weights)).reshape(len(samples), -1)
        if design.any():
            shares = _damped_fit(design, (found * weights).ravel(), mark)
    return shares


def _damped_fit(design: Sample, target: Sample, mark: float) -> Array:
    """Ridge regression, which ignores differences between bases that are far smaller than a mark.

    `mark` is the mark's variance divided by the weights'. When training has all but stopped, bases
    differ only by traces of the clients' marks. An undamped fit would scale those traces up to
    cancel part of the leaker's mark, and so would put the others' marks into the residual.
    """
    gram, products = design @ design.T, design @ target
    left = target - np.linalg.lstsq(gram, products)[0] @ design
    penalty = (left @ left / 4 + mark * (target @ target) / 20) * np.eye(len(gram))
    return np.linalg.lstsq(gram + penalty, products)[0]


def _slopes(target: Sample, fitted: Sample, axis: int) -> Sample:
    return _ratio((target * fitted).sum(axis, keepdims=True), (fitted**2).sum(axis, keepdims=True))


def _ratio(top: Sample | float, bottom: Sample) -> Sample:
    return top / np.where(bottom > 0, bottom, np.inf)
