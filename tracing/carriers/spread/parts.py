"""Gather a reading both as a whole and in parts, which a leaker may have treated differently.

A part is one site or, given a parent, one band of that site's directions (`directions.py`).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tracing.carriers.interface import Coverage, Readout, Values, Weighed
from tracing.carriers.spread.pattern import SignEstimator
from tracing.carriers.spread.sites import Site

_MOST_NUMBERS = 1 << 24  # in all parts together; beyond it, neighbouring sites share a part

Part: TypeAlias = tuple[Site, int, Iterable[Weighed]]  # the site, the band, and its residuals


class PartSums:
    def __init__(self, key: bytes, length: int, sites: Sequence[Site], bands: int) -> None:
        self.whole, self._one_part = SignEstimator(key, length), SignEstimator(key, length)
        self._parts: Callable[[], Iterable[Part]] = tuple
        count = min(len(sites), max(2, _MOST_NUMBERS // (length * bands)))
        self._part_of = {site.start: i * count // len(sites) for i, site in enumerate(sites)}
        self._correlations = np.zeros((bands, count, length), np.float32)
        self._energies = np.zeros((bands, count))

    def gather(self, parts: Callable[[], Iterable[Part]]) -> None:
        """Read all that `parts` gives. The readout keeps it, to give the residuals again."""
        self._parts = parts
        for site, band, residuals in parts():
            for weighed in residuals:
                self._one_part.add(*weighed)
            self._add(site, band, self._one_part.take_sums())

    def _residuals(self) -> Iterator[Iterable[Weighed]]:
        return (residuals for _, _, residuals in self._parts())

    @np.errstate(over="ignore")
    def _add(self, site: Site, band: int, sums: Values) -> None:
        """`sums` are a `SignEstimator`'s. Those of a site's bands add up to the site's own."""
        self.whole.sums += sums
        self._correlations[band, self._part_of[site.start]] += sums[0]
        self._energies[band, self._part_of[site.start]] += sums[1].mean()

    @np.errstate(over="ignore", invalid="ignore")
    def readout(self, coverage: Coverage, precision: Values | None, related: bool) -> Readout:
        parts = tuple(
            correlations[energies > 0] / energies[energies > 0, None].astype(np.float32)
            for correlations, energies in zip(self._correlations, self._energies, strict=True)
        )
        return Readout(self.whole.values(), coverage, precision, related, parts, self._residuals)
