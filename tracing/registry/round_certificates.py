"""Certify a lead on a run by the client's own pattern, and open a run for the judge."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction

from tracing import records
from tracing.carriers.rounds.carrier import RoundsCarrier, RoundsReadout
from tracing.certificates.certifier import decimal_bound, pattern_tail, pattern_threshold
from tracing.records.certified_rounds import DECODER, HISTORY, PatternTerms, doubt_on_round
from tracing.records.doubts import Doubts
from tracing.records.evidence import OpenedRun
from tracing.records.finding import Accused, Finding
from tracing.records.readouts import CarrierReadout
from tracing.registry.log import Log
from tracing.registry.release import Release
from tracing.registry.run_log import logged_bases
from tracing.registry.store import Store
from zkcred.arrays import Model
from zkcred.model_digest import digest

_TOO_FAINT = "no single round's pattern is strong enough for a certificate"


class PatternTest:
    """Any choice of clients and rounds is sound, since the bound is a union over all of them."""

    def __init__(
        self,
        log: Log,
        doubts: Doubts,
        read: CarrierReadout,
        suspect: str | None,
        budget: Fraction,
        share: Fraction,
    ) -> None:
        self._log, self._doubts, self._read = log, doubts, read
        self._suspect, self._budget, self._share = suspect, budget, share
        self._terms = PatternTerms.of(read.release.terms)

    def outcomes(self, slots: Sequence[int]) -> Mapping[int, Accused | str]:
        """For each slot, its certificate, or why it has none."""
        readout, release = self._read.readout, self._read.release
        assert isinstance(readout, RoundsReadout)
        assert isinstance(release, Release)
        bases = logged_bases(self._log, release.terms)
        history = [each for _, each in self._log.of_kinds(*HISTORY)]
        outcomes: dict[int, Accused | str] = dict.fromkeys(slots, _TOO_FAINT)
        for number in filter(bases.__contains__, readout.rounds):
            keys = {s: release.run_log.pattern_key(s, number, bases[number]) for s in slots}
            waiting = [
                slot
                for slot in slots
                if isinstance(outcomes[slot], str)
                and self._log.all(records.Patterned, commitment=records.commit(keys[slot]))
            ]
            scores = readout.score_patterns(number, bases[number], [keys[s] for s in waiting])
            for slot, score in zip(waiting, scores, strict=True):
                if entry := self._certificate(slot, number, score.total, score.variance):
                    outcomes[slot] = (
                        self._doubts.against_row(release.name, release.row_id(slot))
                        or self._doubts.against_suspect(self._suspect)
                        or doubt_on_round(history, release.name, number, self._suspect)
                        or entry
                    )
        return outcomes

    def _certificate(self, slot: int, number: int, total: int, variance: int) -> Accused | None:
        leakage, factor = self._terms.leakage, self._terms.factor(number, self._share)
        bound = decimal_bound(pattern_tail(total, variance, leakage), factor)
        if Decimal(bound) > self._budget:
            return None
        return Accused(
            *self._read.source,
            name=self._log.name_of(slot),
            tail="positive",
            decoder=DECODER,
            score=round(total / math.sqrt(variance), 2),
            threshold=round(pattern_threshold(leakage, self._budget / factor), 2),
            bound=bound,
            round=number,
        )


def open_run(
    store: Store, release: Release, finding: Finding
) -> tuple[OpenedRun, dict[str, Model]]:
    """What a judge needs of a run, and those bases by digest.

    A certificate needs one round's base and one pattern. A lead needs the bases that a reader uses.
    """
    carrier = release.carrier("rounds")
    assert isinstance(carrier, RoundsCarrier)
    if not finding.accused:
        kept = carrier.bases_to_read()
        digests = {number: digest(base).hex() for number, base in kept.items()}
        return OpenedRun(digests, {}), {digests[number]: kept[number] for number in kept}
    digests, patterns, models = {}, {}, {}
    with store.reading() as log:
        logged = logged_bases(log, release.terms)
        for entry in finding.accused:
            if entry.release == release.name and (number := entry.round):
                slot, base = log.recipient(entry.name).slot, logged[number]
                digests[number], models[base] = base, carrier.logged_base(number, base)
                patterns[entry.name] = release.run_log.pattern_key(slot, number, base)
    return OpenedRun(digests, patterns), models
