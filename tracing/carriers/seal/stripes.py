"""How a release's marked weights are cut into stripes, which are dealt in turn to the segments."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from tracing.carriers.spread.sites import Site
from zkcred.errors import UnsupportedModel

_STRIPES = 1 << 15  # about eight for each segment, so that part of a model still holds them all
_SHORTEST, _LONGEST = 16, 1 << 16
_FEWEST_WEIGHTS = 1 << 14  # they fill 1,024 segments, four times what a secret needs


class Stripes:
    """Each site starts a new stripe, of `length` weights."""

    def __init__(self, sites: Sequence[Site]) -> None:
        weights = sum(site.size for site in sites)
        if weights < _FEWEST_WEIGHTS:
            raise UnsupportedModel(
                f"a seal needs {_FEWEST_WEIGHTS:,} marked weights, and this release has "
                f"{weights:,}; issue an unsealed copy"
            )
        self.length = min(_SHORTEST * -(-weights // (_SHORTEST * _STRIPES)), _LONGEST)
        self._starts = [site.start for site in sites]
        self._padding = [0, *accumulate(-site.size % self.length for site in sites)]

    def place(self, weight: int) -> int:
        """Where a weight would lie if every site's last stripe were whole."""
        return weight + self._padding[bisect_right(self._starts, weight) - 1]
