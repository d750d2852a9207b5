"""From a suspect's readouts to a finding: who is certified, and who is only a lead."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import TypeVar

import msgspec
import numpy as np

from tracing import records
from tracing.budget import DEFAULT_BUDGET, format_budget
from tracing.certificates.accusation import Accusation, Hit, innocent_histogram
from tracing.codes import Slots
from tracing.records.certified_rounds import DECODER
from tracing.records.doubts import Doubts
from tracing.records.finding import (
    Accused,
    Basis,
    Curve,
    Finding,
    Lead,
    Reading,
    SuspectFile,
    verdict_for,
)
from tracing.records.readouts import CarrierReadout, score_readouts
from tracing.registry.cases import committed_text
from tracing.registry.database import LogDamage
from tracing.registry.log import Log
from tracing.registry.refusals import bases_holding
from tracing.registry.release import Release
from tracing.registry.store import Store

Entry = TypeVar("Entry", Accused, Lead)

_NO_COPY = "the log holds no copy for this recipient, so its issue may have been lost in a rollback"
_FAINT_BESIDE_PARENT = "this much of the mark could have come from the parent"


class NewCase:
    """Turns a suspect's readouts into a finding, given the log as it stands."""

    def __init__(
        self,
        log: Log,
        doubts: Doubts,
        readouts: Sequence[CarrierReadout],
        weights: str | None,
        every_release: Sequence[Release],
    ) -> None:
        self._every_release = every_release
        self.log, self.doubts, self.readouts, self.weights = log, doubts, readouts, weights
        self.releases = {each.release.name: each.release.terms for each in readouts}
        self.issued: Mapping[str, Slots] = {name: log.issued(name) for name in self.releases}

    def name(
        self, store: Store, observations: list[records.Observation], budget: Fraction | None
    ) -> str:
        """The case's id. The same question has the same id, and so gets the stored case."""

        def named(question: list[object]) -> str:
            return store.derive("case", msgspec.json.encode(question).decode())[:8].hex()

        question = self._question(observations, budget)
        parents = [read.parent.digest if read.parent else "" for read in self.readouts]
        if not any(parents):
            # Format 1 asked the first reader alone. Its case stands if it certified someone.
            charges = self.log.all(records.Charged, case=named(question))
            texts = (committed_text(store, self.log, charge) for charge in charges)
            certified = any(msgspec.json.decode(text, type=Finding).accused for text in texts)
            if certified or all(len(read.by_reader) == 1 for read in self.readouts):
                return named(question)
        return named([*question, parents])

    def _question(
        self, observations: list[records.Observation], budget: Fraction | None
    ) -> list[object]:
        """What the finding depends on, apart from readers and parents."""
        counts = [(name, len(slots)) for name, slots in self.issued.items()]
        asked = format_budget(budget) if budget else DEFAULT_BUDGET
        question: list[object] = [self.weights, observations, counts, asked]
        # The same outputs can be read through another module or `forward`, which the fit shows.
        for read in self.readouts:
            if read.observation and read.observation.is_transcript:
                coverage = read.readout.coverage
                question += [f"{1 - coverage.fit:.1e}", coverage.notes, coverage.steps]
        # Evidence casts no doubt on a suspect that was traced before it.
        demotions = sum(
            each.release in self.releases and each.cause != "evidence"
            for each in self.doubts.demotions
        )
        if self.doubts.ever_rolled_back:
            rollbacks = len(self.doubts.rollbacks), len(self.doubts.reconciliations)
            question += [demotions, *rollbacks, self.log.enrolled()]
        elif demotions:
            question.append(demotions)
        return question

    def decide(
        self, case: str, budget: Fraction, suspect: SuspectFile
    ) -> tuple[Finding, records.CaseNotes]:
        """The finding that evidence may show, and the rest, which names other people."""
        certified: list[Accused] = []
        leads: list[Lead] = []
        readings = []
        given: dict[tuple[str | None, ...], tuple[int, ...]] = {}  # by source and name
        scored = score_readouts(self.readouts, self.issued, budget)
        for read, (share, result) in zip(self.readouts, scored, strict=True):
            if read.release.terms.certifies_rounds:
                found, doubted = self._name_by_patterns(read, result, budget, share)
            else:
                found, doubted = self._name(read, result)
            for hit in (*result.hits, *result.leads):
                given[*read.source, self.log.name_of(hit.slot)] = hit.given
            certified += found
            leads += doubted
            # A copy whose issue was forgotten explains a mark that no issued row does.
            if not result.hits or self.doubts.ever_rolled_back:
                leads += self._without_copies(read, budget, share)
            readings.append(_reading(read, len(self.issued[read.release.name]), share, result))

        accused = _once_each(sorted(certified, key=_strongest_first))
        leads = self._telling_leads(leads, certified)
        closest = max(readings, key=lambda reading: reading.coverage.fit)
        release = next((entry.release for entry in (*accused, *leads)), closest.release)
        helping: dict[str, set[int]] = defaultdict(set)
        for entry in accused or leads:
            if entry.decoder != DECODER and (slots := given.get((*entry.source, entry.name))):
                helping[entry.release].update(slots)
        verdict, charged = verdict_for(accused, leads), format_budget(budget)
        finding = Finding(case, release, verdict, charged, accused, (), tuple(readings), suspect)
        return finding, records.CaseNotes(case, leads, {k: sorted(v) for k, v in helping.items()})

    def _name(self, read: CarrierReadout, result: Accusation) -> tuple[list[Accused], list[Lead]]:
        """Sort the rows that passed into those that are certified, and those that are in doubt."""
        certified, leads = [], []
        strengths = read.shown_by([hit.slot for hit in result.hits], self.doubts)
        inherited = self._in_later_bases(read, result.hits)
        for hit, (basis, numbers) in zip(result.hits, strengths, strict=True):
            entry, row = self._entry(read, hit, basis, numbers), read.release.row_id(hit.slot)
            self._require_issued(entry, row)
            doubt = self.doubts.against_release(read.release.terms, row)
            if not doubt and hit.slot in inherited:
                doubt = f"the model of {inherited[hit.slot]} carries this recipient's mark"
            if not doubt and read.is_doubtful(hit):
                doubt = _FAINT_BESIDE_PARENT
            if doubt := doubt or self.doubts.against_suspect(self.weights):
                leads.append(entry.as_lead(doubt))
            else:
                certified.append(entry)
        for hit in result.leads:
            leads.append(self._entry(read, hit).as_lead("its certificate exceeds the budget"))
        return certified, leads

    def _name_by_patterns(
        self, read: CarrierReadout, result: Accusation, budget: Fraction, share: Fraction
    ) -> tuple[list[Accused], list[Lead]]:
        """A round's rows only say whose patterns to try, so those get the whole share."""
        from tracing.registry.round_certificates import PatternTest

        hits = [hit for hit in result.hits if hit.tail == "positive"]
        test = PatternTest(self.log, self.doubts, read, self.weights, budget, share)
        outcomes = test.outcomes([hit.slot for hit in hits])
        certified, leads = [], []
        for hit in hits:
            entry, outcome = self._entry(read, hit), outcomes[hit.slot]
            self._require_issued(entry, read.release.row_id(hit.slot))
            if isinstance(outcome, Accused):
                certified.append(outcome)
            else:
                leads.append(entry.as_lead(outcome))
        return certified, leads

    def _in_later_bases(self, read: CarrierReadout, hits: Sequence[Hit]) -> dict[int, str]:
        """Check the hits that a reading other than the one which screened those bases has made."""
        new_parent = read.parent is not None and read.parent.digest != read.release.terms.parent
        slots = [hit.slot for hit in hits if new_parent or hit.reader != "sum"]
        names = [release.name for release in self._every_release]
        later = self._every_release[names.index(read.release.name) + 1 :]
        return bases_holding(later, read, slots) if slots else {}

    def _without_copies(
        self, read: CarrierReadout, budget: Fraction, share: Fraction
    ) -> list[Lead]:
        slots = self.log.not_issued(read.release.terms)
        if not len(slots):
            return []
        result = read.accuse(slots, budget, share)
        return [self._entry(read, hit).as_lead(_NO_COPY) for hit in result.hits]

    def _entry(
        self, read: CarrierReadout, hit: Hit, basis: Basis = Basis.COPY_OR_ANSWERS, numbers: int = 0
    ) -> Accused:
        name = self.log.name_of(hit.slot)
        return Accused(
            *read.source,
            name,
            hit.tail,
            hit.decoder,
            hit.score,
            hit.threshold,
            hit.bound,
            basis,
            numbers,
            reader=hit.reader,
        )

    def _require_issued(self, entry: Accused, row: str) -> None:
        """The name came from an index. Check it against the log, which is hashed."""
        name, release = self.log.recipient(entry.name).name, entry.release
        logged = {issue.row for issue in self.log.all(records.Issued, name=name, release=release)}
        if not logged & {row, ""}:  # format 1 logged no row's id
            raise LogDamage(f"its index of copies disagrees with its log on {name!r}")

    def _telling_leads(self, leads: list[Lead], certified: list[Accused]) -> list[Lead]:
        """The strongest lead for each name that is not certified, less those that mean nothing."""
        # Training undoes a little of each client's mark, which leaves its inverse in the base.
        leads = [
            e for e in leads if e.tail == "positive" or not self.releases[e.release].leads_only
        ]
        # A copy of a release that was trained on V's copies inherits V's marks.
        sources = {entry.release for entry in certified} | {entry.release for entry in leads}
        inherited = {old for name in sources for old in self.releases[name].trained_on}
        known = {entry.name for entry in certified}
        leads = [e for e in leads if e.release not in inherited and e.name not in known]
        return list(_once_each(sorted(leads, key=lambda e: (e.tail != "positive", -e.score))))


def _strongest_first(entry: Accused) -> tuple[bool, bool, Decimal]:
    return entry.tail != "positive", entry.basis != Basis.COPY, Decimal(entry.bound)


def _once_each(entries: list[Entry]) -> tuple[Entry, ...]:
    first: dict[str, Entry] = {}
    for entry in entries:
        first.setdefault(entry.name, entry)
    return tuple(first.values())


def _reading(read: CarrierReadout, issued: int, share: Fraction, result: Accusation) -> Reading:
    """What a finding shows of one readout."""
    values, passed = read.readout.values, [*result.hits, *result.leads]
    decoder = passed[0].decoder if passed else read.code.scheme.decoders[-1][0]
    scored = read.by_reader[passed[0].reader] if passed else values
    curve = innocent_histogram(scored, read.code, decoder=decoder)
    return Reading(
        *read.source,
        share=str(share),
        capacity=read.release.capacity,
        issued=issued,
        positions=len(values),
        erased=int(np.isnan(values).sum()),
        coverage=read.readout.coverage,
        thresholds=result.thresholds,
        innocent=Curve(decoder, [(round(z, 2), round(density, 4)) for z, density in curve]),
        readers=tuple(read.by_reader),
        parent=read.parent.digest if read.parent else None,
    )
