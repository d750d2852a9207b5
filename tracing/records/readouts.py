"""A suspect's readouts, one for each carrier that read it, and how they share a budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING

from tracing.carriers.interface import Readout
from tracing.codes import Code, Slots
from tracing.records import Observation
from tracing.records.keyed_release import KeyedRelease
from tracing.records.rules import shares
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
