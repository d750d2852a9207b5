"""A suspect's readouts, one for each carrier that read it, and how they share a budget."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING

from tracing.carriers.interface import Readout
from tracing.codes import Code, Slots
from tracing.records import CarrierTerms, Observation, Released
from tracing.records.doubts import Doubts
from tracing.records.finding import Basis
from tracing.records.forgery import BEYOND_ANSWERS, numbers_to_forge
from tracing.records.keyed_release import KeyedRelease
from zkcred.arrays import Model

if TYPE_CHECKING:
    from tracing.certificates.accusation import Accusation


@dataclass(frozen=True)
class CarrierReadout:
    release: KeyedRelease
    kind: str  # of the carrier
    readout: Readout
    observation: Observation | None = None  # with `answers`, if no weights were read
    answers: Model | None = field(default=None, repr=False)

    @property
    def code(self) -> Code:
        return self.release.code(self.kind)

    @property
    def source(self) -> tuple[str, str, str | None]:
        """As a finding gives it: the release, the carrier, and the digest of any probes."""
        return self.release.name, self.kind, self.observation.probes if self.observation else None

    def shown_by(self, slots: Sequence[int], doubts: Doubts) -> list[tuple[Basis, int]]:
        """For each certified slot, what its mark shows, and the figure that this rests on."""
        if doubts.carrier_disclosed(self.release.name):  # its holder needs only one bit a position
            return [(Basis.COPY_OR_ANSWERS, 0) for _ in slots]
        return [
            (Basis.COPY if numbers >= BEYOND_ANSWERS else Basis.COPY_OR_ANSWERS, numbers)
            for numbers in numbers_to_forge(self.readout, self.code, slots)
        ]


def shares(readers: Sequence[tuple[Released, CarrierTerms]]) -> list[Fraction]:
    """Split a budget evenly between the releases that read a suspect, then by carriers' weights.

    Which carriers read a suspect depends on no innocent's row, so the others need no share.
    """
    weights: Counter[str] = Counter()
    for release, carrier in readers:
        weights[release.name] += carrier.share
    return [
        Fraction(carrier.share, weights[release.name] * len(weights))
        for release, carrier in readers
    ]


def score_readouts(
    readouts: Sequence[CarrierReadout], issued: Mapping[str, Slots], budget: Fraction
) -> list[tuple[Fraction, "Accusation"]]:
    """Each readout's share of `budget`, and whom it names among its release's `issued` rows."""
    from tracing.certificates.accusation import accuse

    readers = [(each.release.terms, each.release.carrier_terms(each.kind)) for each in readouts]
    scored = []
    for each, share in zip(readouts, shares(readers), strict=True):
        values, slots = each.readout.values, issued[each.release.name]
        capacity = each.release.capacity
        result = accuse(values, each.code, slots, capacity=capacity, budget=budget, share=share)
        scored.append((share, result))
    return scored
