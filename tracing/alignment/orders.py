"""Where a suspect keeps the channels of one axis of the base."""

from bisect import bisect
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Order:
    """`places[i]` is the suspect's index of the base's channel i, or -1 if it is not known."""

    places: NDArray[np.intp]
    length: int  # of the suspect's axis

    @classmethod
    def identity(cls, base_length: int, length: int) -> Self:
        places = np.arange(base_length)
        places[length:] = -1
        return cls(places, length)

    @cached_property
    def known(self) -> NDArray[np.intp]:
        """The base's channels that have a place."""
        return np.flatnonzero(self.places >= 0)

    @cached_property
    def known_places(self) -> NDArray[np.intp]:
        return self.places[self.known]

    @property
    def lengths(self) -> tuple[int, int]:
        return len(self.places), self.length

    @cached_property
    def in_place(self) -> bool:
        return bool((self.known_places == self.known).all())

    @property
    def is_identity(self) -> bool:
        return self.in_place and len(self.known) == len(self.places) == self.length

    @property
    def share_reordered(self) -> float:
        """The least share of the known channels that must move to put the rest in sequence.

        Removing or adding channels reorders none.
        """
        if self.in_place:
            return 0.0
        ends: list[int] = []  # the lowest end of a rising subsequence of each length
        for place in self.known_places.tolist():
            length = bisect(ends, place)
            if length == len(ends):
                ends.append(place)
            else:
                ends[length] = place
        return 1 - len(ends) / len(self.known)

    def agreement(self, other: "Order") -> float:
        """The share of the channels known here that `other` puts in the same place."""
        same = self.known_places == other.places[self.known]
        return float(same.mean()) if len(same) else 1.0

    def completed_by(self, other: "Order") -> "Order":
        """Take from `other` each place that is unknown here and still vacant."""
        usable = (self.places < 0) & ~np.isin(other.places, self.known_places)
        return Order(np.where(usable, other.places, self.places), self.length)

    def flattened(self, positions: int) -> "Order":
        """The order of a feature map with this many positions, flattened channel by channel."""
        places = self.places[:, None] * positions + np.arange(positions)
        return Order(np.maximum(places, -1).ravel(), self.length * positions)
