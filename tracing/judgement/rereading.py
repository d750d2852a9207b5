"""Read the suspect again as a finding's reading says, and try one row against that readout."""

from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, cast

import numpy as np

from tracing import records
from tracing.carriers.interface import Readout
from tracing.carriers.probing import ProbedCarrier
from tracing.certificates.accusation import candidate_table
from tracing.decoders.tables import Table
from tracing.judgement.opened_parent import open_parent
from tracing.judgement.opened_release import OpenedRelease
from tracing.judgement.witnessed_log import WitnessedLog, require
from tracing.records.evidence import Evidence, OpenedRun
from tracing.records.finding import Accused, Lead, Reading
from tracing.records.keyed_release import KeyedRelease
from tracing.records.readouts import CarrierReadout, read_weights, reader_share
from tracing.records.suspects import OutputPass
from zkcred.arrays import Model
from zkcred.errors import InvalidEvidence

if TYPE_CHECKING:
    from tracing.carriers.rounds.carrier import RoundsCarrier

_MOST_ROUNDS = 1_000_000  # reading makes one pass for each
_FIT_TOLERANCE = 0.01  # floats do not replay bit for bit


@dataclass(frozen=True)
class Rereader:
    evidence: Evidence
    log: WitnessedLog
    charge: records.Charged
    suspect: Model | None
    rerun: OutputPass | None = None

    @property
    def moment(self) -> int:
        return self.log.index(self.charge)

    def read(self, release: KeyedRelease, reading: Reading) -> CarrierReadout:
        read = self._read(release, reading)
        if read is None:
            raise InvalidEvidence(f"the {reading.carrier} carrier cannot read this suspect")
        # A case from format 1 had the summing reader alone.
        older = not release.terms.discloses_single_rows and reading.readers == ("sum",)
        require(
            older or reading.readers == tuple(read.by_reader),
            "the budget was not shared out among the carrier's readers",
        )
        return read

    def _read(self, release: KeyedRelease, reading: Reading) -> CarrierReadout | None:
        kind = reading.carrier
        if reading.probes is not None:
            return CarrierReadout(release, kind, self._read_answers(release, reading))
        if self.suspect is None:
            return None
        parent = open_parent(self.evidence, self.log, release, reading, self.moment)
        if kind == "rounds":
            carrier = cast("RoundsCarrier", release.carrier(kind))
            readout = carrier.read_against(self._bases(release), self.suspect, parent)
            return (
                None if readout is None else CarrierReadout(release, kind, readout, parent=parent)
            )
        return read_weights(release, kind, self.suspect, parent)

    def opened_run(self, release: KeyedRelease) -> OpenedRun:
        return self.evidence.dossier.runs.get(release.name, OpenedRun({}, {}))

    def _bases(self, release: KeyedRelease) -> dict[int, Model]:
        """Those of a federation's rounds that the evidence holds, in order."""
        digests = {**self.opened_run(release).bases, 1: release.terms.base}
        require(min(digests) == 1 and max(digests) <= _MOST_ROUNDS, "a base has no round's number")
        return {number: self.evidence.model(digests[number]) for number in sorted(digests)}

    def _read_answers(self, release: KeyedRelease, reading: Reading) -> Readout:
        carrier = release.carrier(reading.carrier)
        seen = [each for each in self.charge.observations if each.probes == reading.probes]
        if seen and seen[0].is_transcript and self.rerun:
            require(reading.carrier == "spread", "a transcript shows only the spread carrier")
            stored, claimed = self.evidence.model(seen[0].answers), reading.coverage
            readout = self.rerun(carrier, stored, claimed)
            require(
                abs(readout.coverage.fit - claimed.fit) <= _FIT_TOLERANCE,
                f"the answers fit the base to {readout.coverage.fit:.1%}, and the finding says "
                f"{claimed.fit:.1%}; any module and `forward` must be those of the case",
            )
            return readout
        asked = reading.source
        probed = self.log.all(records.Probed, self.moment)
        probed = [each for each in probed if (each.release, each.carrier, each.digest) == asked]
        if not (probed and seen and isinstance(carrier, ProbedCarrier)):
            raise InvalidEvidence("the answers are not to probes that were logged before the case")
        answers = self.evidence.model(seen[0].answers).get("answers", np.empty(0))
        require(answers.shape[:1] == (probed[0].count,), "the answers do not number the probes")
        return carrier.read_answers(answers, carrier.answer_kind(labels=probed[0].labels))


def trial_of(
    entry: Accused | Lead, opened: OpenedRelease, read: CarrierReadout, reading: Reading
) -> tuple[Table, Fraction]:
    """The table that tries a name, made without its row, and the factor on that table's tail."""
    require(
        entry.reader in reading.readers, "the budget was not shared out among the carrier's readers"
    )
    capacity = max(reading.capacity, opened.issued)  # a training run may outgrow its own
    share = Fraction(reading.share) * read.code.scheme.share(entry.decoder, entry.tail)
    table = candidate_table(
        read.by_reader[entry.reader],
        read.code,
        opened.slots,
        capacity=capacity,
        slot=opened.holders[entry.name].slot,
        decoder=entry.decoder,
        tail=entry.tail,
    )
    return table, capacity / (share * reader_share(entry.reader, reading.readers))
