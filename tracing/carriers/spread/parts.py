"""Gather a reading both as a whole and in parts, which a leaker may have treated differently.

A part is one site or, given a parent, one band of that site's directions (`banded.py`).
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tracing.carriers.interface import Coverage, Readout, Values, Weighed
from tracing.carriers.spread.pattern import SignEstimator
from tracing.carriers.spread.sites import Site
from zkcred.arrays import Array

_MOST_NUMBERS = 1 << 24  # in all parts together; beyond it, neighbouring sites share a part

LAST_BAND = -1  # for all that lies beyond the directions, and for a site that has none


class PartSums:
    def __init__(self, key: bytes, length: int, sites: Sequence[Site], bands: int) -> None:
        self.whole = SignEstimator(key, length)
        count = min(len(sites), max(2, _MOST_NUMBERS // (length * bands)))
        self._part_of = {site.start: i * count // len(sites) for i, site in enumerate(sites)}
        self._correlations = np.zeros((bands, count, length), np.float32)
        self._energies = np.zeros((bands, count))
        self._sizes = np.bincount(list(self._part_of.values()), [site.size for site in sites])

    @np.errstate(over="ignore")
    def add(self, site: Site, band: int, sums: Array) -> None:
        """`sums` are a `SignEstimator`'s. Those of a site's bands add up to the site's own."""
        self.whole.sums += sums
        self._correlations[band, self._part_of[site.start]] += sums[0]
        self._energies[band, self._part_of[site.start]] += float(sums[1].sum()) / len(sums[1])

    @np.errstate(over="ignore", invalid="ignore")
    def readout(
        self,
        coverage: Coverage,
        precision: Values | None,
        related: bool,
        residuals: Callable[[], Iterable[Iterable[Weighed]]] | None,
    ) -> Readout:
        parts = tuple(
            correlations[energies > 0] / energies[energies > 0, None].astype(np.float32)
            for correlations, energies in zip(self._correlations, self._energies, strict=True)
        )
        values = self.whole.values()
        return Readout(
            values, coverage, precision, related, parts, residuals, breadth=self._breadth()
        )

    def _breadth(self) -> float:
        """1 if every weight counts alike in the sum, and f if only a share f of them count."""
        energies = self._energies.sum(axis=0)
        if not energies.any():
            return 1.0
        return float(energies.sum() ** 2 / (self._sizes.sum() * np.sum(energies**2 / self._sizes)))
