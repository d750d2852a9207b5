"""A suspect's readouts, one for each carrier that read it, and how they share a budget."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from tracing.carriers.interface import Parent, Readout, Values
from tracing.codes import Code, Slots
from tracing.records import CarrierTerms, Observation, Released
from tracing.records.doubts import Doubts
from tracing.records.finding import Basis
from tracing.records.forgery import BEYOND_ANSWERS, numbers_to_forge
from tracing.records.keyed_release import KeyedRelease
from zkcred.arrays import Model

if TYPE_CHECKING:
    from tracing.certificates.accusation import Accusation, Hit

# Each reader's weight in a readout's share of the budget. "sum" adds up all of the evidence, and
# "parts" weighs it by `decoders.agreement`. Colluders can mislead "parts", and a leaker who knows
# some of its own mark can mislead "sum", so both run.
READERS = {"sum": 9, "parts": 1}


@dataclass(frozen=True)
class CarrierReadout:
    release: KeyedRelease
    kind: str  # of the carrier
    readout: Readout
    observation: Observation | None = None  # with `answers`, if no weights were read
    answers: Model | None = field(default=None, repr=False)
    parent: Parent | None = None

    @property
    def code(self) -> Code:
        return self.release.code(self.kind)

    @property
    def source(self) -> tuple[str, str, str | None]:
        """As a finding gives it: the release, the carrier, and the digest of any probes."""
        return self.release.name, self.kind, self.observation.probes if self.observation else None

    @property
    def _least_gain(self) -> float:
        """A part with less could have all of its mark from the parent."""
        return min(2 * self.parent.unnoticed, 0.5) if self.parent else 0

    @cached_property
    def by_reader(self) -> dict[str, Values]:
        """Each reader's values. Which readers run depends on the carrier and the code alone."""
        from tracing.decoders.agreement import weigh_parts

        values = {"sum": self.readout.values}
        if self.readout.parts and self.code.scheme.law != "uniform":  # which has no lean
            values["parts"] = weigh_parts(self.readout.parts, self.code.biases, self._least_gain)
        return values

    def accuse(self, slots: Slots, budget: Fraction, share: Fraction) -> "Accusation":
        """Whom the readers name. The first to name a row has the say, as only it sees inversion."""
        from tracing.certificates.accusation import Accusation, accuse

        hits: dict[int, Hit] = {}
        leads: dict[int, Hit] = {}
        thresholds = []
        # A training run's roster may outgrow its capacity, on which no certificate rests.
        capacity = max(self.release.capacity, len(slots) if self.release.terms.leads_only else 0)
        for reader, values in self.by_reader.items():
            part = share * reader_share(reader, self.by_reader)
            found = accuse(values, self.code, slots, capacity=capacity, budget=budget, share=part)
            thresholds.append(found.thresholds)
            for hit in found.hits:
                hit, first = replace(hit, reader=reader), hits.get(hit.slot)
                if first is None or (self.is_doubtful(first) and not self.is_doubtful(hit)):
                    hits[hit.slot] = hit
            for lead in found.leads:
                leads.setdefault(lead.slot, replace(lead, reader=reader))
        unnamed = tuple(lead for slot, lead in leads.items() if slot not in hits)
        return Accusation(tuple(hits.values()), unnamed, thresholds[0])

    def is_doubtful(self, hit: "Hit") -> bool:
        return self.parent_could_explain(hit.slot, hit.reader, hit.score, hit.threshold)

    def parent_could_explain(self, slot: int, reader: str, score: float, threshold: float) -> bool:
        """Whether a row would miss its threshold without all that the parent may hold of its mark.

        Reading with a parent passes on to the readout any mark that is too faint for screening.
        """
        from tracing.decoders.agreement import breadth_of_parts

        unnoticed = self.parent.unnoticed if self.parent else 0
        if not unnoticed or (reader == "sum" and not self.readout.from_parent):
            return False
        # That share is a mean over the parent, and all of it may lie where the reader looked.
        breadth = self.readout.breadth
        if reader == "parts":
            parts = self.readout.parts
            breadth = min(breadth, breadth_of_parts(parts, self.code.biases, self._least_gain))
        unnoticed /= breadth
        live = np.isfinite(self.by_reader[reader])
        own = 2 * (self.code.row(slot) - self.code.biases)[live]
        share = abs(self.by_reader[reader][live] @ own) / (own @ own)
        return bool(score * (share - unnoticed) < threshold * share)

    def shown_by(self, slots: Sequence[int], doubts: Doubts) -> list[tuple[Basis, int]]:
        """For each certified slot, what its mark shows, and the figure that this rests on."""
        if doubts.carrier_disclosed(self.release.name):  # its holder needs only one bit a position
            return [(Basis.COPY_OR_ANSWERS, 0) for _ in slots]
        return [
            (Basis.COPY if numbers >= BEYOND_ANSWERS else Basis.COPY_OR_ANSWERS, numbers)
            for numbers in numbers_to_forge(self.readout, self.code, slots)
        ]


def read_weights(
    release: KeyedRelease, kind: str, suspect: Model, parent: Parent | None
) -> CarrierReadout | None:
    carrier = release.carrier(kind)
    readout = carrier.read(suspect) if parent is None else carrier.read_with_parent(suspect, parent)
    return None if readout is None else CarrierReadout(release, kind, readout, parent=parent)


def reader_share(reader: str, readers: Iterable[str]) -> Fraction:
    return Fraction(READERS[reader], sum(READERS[each] for each in readers))


def shares(carriers: Sequence[tuple[Released, CarrierTerms]]) -> list[Fraction]:
    """Split a budget evenly between the releases that read a suspect, then by carriers' weights.

    Which carriers read a suspect depends on no innocent's row, so the others need no share.
    """
    weights: Counter[str] = Counter()
    for release, carrier in carriers:
        weights[release.name] += carrier.share
    return [
        Fraction(carrier.share, weights[release.name] * len(weights))
        for release, carrier in carriers
    ]


def score_readouts(
    readouts: Sequence[CarrierReadout], issued: Mapping[str, Slots], budget: Fraction
) -> list[tuple[Fraction, "Accusation"]]:
    """Each readout's share of `budget`, and whom it names among its release's `issued` rows."""
    carriers = [(each.release.terms, each.release.carrier_terms(each.kind)) for each in readouts]
    return [
        (share, each.accuse(issued[each.release.name], budget, share))
        for each, share in zip(readouts, shares(carriers), strict=True)
    ]
