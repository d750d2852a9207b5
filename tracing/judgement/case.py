"""One finding, checked against the log, the opened releases and the suspect."""

import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context, Decimal, InvalidOperation
from fractions import Fraction

import msgspec
from msgspec.structs import replace
from numpy.typing import ArrayLike

import zkcred
from tracing import records
from tracing.budget import format_budget, parse_budget
from tracing.formats.packed import unpacked
from tracing.judgement import checker
from tracing.judgement.delivery import check_deliveries
from tracing.judgement.leads import replay_leads
from tracing.judgement.opened_parent import check_parent
from tracing.judgement.opened_release import OpenedRelease, open_release
from tracing.judgement.rereading import Rereader, trial_of
from tracing.judgement.ruling import Confirmed, Judgement
from tracing.judgement.witnessed_log import WitnessedLog, require
from tracing.progress import track
from tracing.records.certified_rounds import premises
from tracing.records.evidence import Evidence
from tracing.records.finding import (
    Accused,
    Basis,
    Finding,
    Lead,
    Reading,
    Verdict,
    verdict_for,
)
from tracing.records.readouts import CarrierReadout, shares
from tracing.records.suspects import OutputPass, answers_model
from zkcred.arrays import Model
from zkcred.errors import InvalidEvidence, MalformedInput

_ROUND_UP = Context(prec=2, rounding=ROUND_CEILING, Emin=-(10**9))


def _finding(evidence: Evidence) -> Finding:
    try:
        return msgspec.json.decode(evidence.dossier.finding, type=Finding)
    except (ValueError, RecursionError) as error:
        raise InvalidEvidence(f"the finding cannot be read: {error}") from error


class JudgedCase:
    def __init__(self, evidence: Evidence, head: bytes) -> None:
        self.log = log = WitnessedLog(evidence.dossier.log, evidence.dossier.start, head)
        self.evidence, self.finding = evidence, _finding(evidence)
        self.gaps: list[str] = []
        self.cautions: list[str] = []
        self.public_parent: Model | None = None
        self.rerun: OutputPass | None = None
        self.charge = log.charge(self.finding.case)
        self.moment = log.index(self.charge)
        dossier, finding = evidence.dossier, self.finding
        require(
            records.commit(dossier.salt, dossier.finding.encode()) == self.charge.finding
            and finding.budget == self.charge.budget,
            "the finding is not the one that the budget was charged for",
        )
        follows = finding.verdict == Verdict.LEAD
        if finding.accused:
            expected = verdict_for(finding.accused, ()), finding.accused[0].release
            follows = (finding.verdict, finding.release) == expected
        require(follows, "the verdict does not follow from the names in the finding")
        charged = [self.charge.suspect or seen.answers for seen in self.charge.observations]
        require(
            finding.suspect is None or finding.suspect.digest in [self.charge.suspect, *charged],
            "the finding describes a suspect that is not the model of the case",
        )

    @property
    def on_transcript(self) -> bool:
        return any(seen.is_transcript for seen in self.charge.observations)

    def answers_needed(self) -> int | None:
        """How many answers the case rests on, or None if its suspect is a model's weights."""
        asked = [] if self.charge.suspect else [seen.probes for seen in self.charge.observations]
        probed = self.log.all(records.Probed)
        return next((each.count for each in probed if each.digest in asked), None)

    def transcript(self) -> bytes | None:
        """The transcript of an API that the case rests on, or None for any other case."""
        for seen in self.charge.observations:
            stored = self.evidence.model(seen.answers) if seen.is_transcript else {}
            if "transcript" in stored:
                return stored["transcript"].tobytes()
        return None

    def require_rerun(self, rerun: OutputPass | None) -> None:
        self.rerun = rerun
        if self.on_transcript and rerun is None:
            raise MalformedInput(
                "this case is about a suspect's outputs, on which the base must be run again; "
                "call ml_adapters.pytorch.judge_outputs or, for an API, ml_adapters.llm.judge"
            )

    def match(self, suspect: Model | None, answers: ArrayLike | None, parent: Model | None) -> None:
        self.public_parent = parent
        if self.charge.suspect and suspect is None:
            raise MalformedInput(
                "this case is about a model's weights; give that model as the suspect"
            )
        if suspect is not None:
            require(
                zkcred.digest(suspect).hex() == self.charge.suspect,
                "this suspect is not the model that the case investigated",
            )
        if answers is not None:
            given = zkcred.digest(answers_model(answers)).hex()
            require(
                given in [seen.answers for seen in self.charge.observations],
                "these answers are not the ones that the case investigated",
            )

    def confirm(self, suspect: Model | None) -> Judgement:
        # Version 0.1.0, whose findings describe no suspect, read quantised tensors as they lay.
        if suspect is not None and self.finding.suspect is not None:
            suspect = unpacked(suspect)
        finding, log = self.finding, self.log
        self._check_shares()
        confirmed: dict[Accused, Confirmed] = {}
        for reading in finding.readings:
            entries = [entry for entry in finding.accused if entry.source == reading.source]
            if entries:
                confirmed |= self._replay(reading, entries, suspect)
        require(
            len(confirmed) == len(finding.accused), "a name in the finding comes from no readout"
        )
        accused = tuple(confirmed[entry] for entry in finding.accused)
        own = [
            replace(entry, basis=confirmed[entry].basis, copies=confirmed[entry].copies)
            for entry in finding.accused
        ]
        leads: tuple[Lead, ...] = ()
        if not accused:
            leads, gaps = replay_leads(self._reader(suspect), finding)
            self.gaps += gaps
        return Judgement(
            case=finding.case,
            release=finding.release,
            verdict=finding.verdict,
            budget=finding.budget,
            accused=accused,
            summary=replace(finding, accused=tuple(own), leads=leads).summary(),
            spent=format_budget(log.spent(self.charge)),
            total_budget=log.total_budget,
            not_checked=tuple(dict.fromkeys(self._not_checked())),
            suspect=finding.suspect,
            cautions=tuple(dict.fromkeys(self.cautions)),
            leads=leads,
        )

    def _reader(self, suspect: Model | None) -> Rereader:
        return Rereader(self.evidence, self.log, self.charge, suspect, self.rerun)

    def _check_shares(self) -> None:
        readers = []
        sources = {reading.source for reading in self.finding.readings}
        # Each reading is replayed, so repeats could keep the judge busy at no cost to a forger.
        require(len(sources) == len(self.finding.readings), "the finding repeats a reading")
        for reading in self.finding.readings:
            terms = self.log.release(reading.release, self.moment)
            carriers = [each for each in terms.carriers if each.kind == reading.carrier]
            require(
                len(carriers) == 1 and carriers[0].share > 0,
                f"the release {terms.name!r} did not commit to a {reading.carrier} carrier",
            )
            readers.append((terms, carriers[0]))
        claimed = [reading.share for reading in self.finding.readings]
        require(
            claimed == [str(share) for share in shares(readers)],
            "the budget was not shared out as the releases fixed",
        )

    def _replay(
        self, reading: Reading, entries: Sequence[Accused], suspect: Model | None
    ) -> dict[Accused, Confirmed]:
        terms = self.log.release(reading.release, self.moment)
        opened = open_release(self.evidence, self.log, terms, self.moment)
        require(
            (reading.capacity, reading.issued) == (terms.capacity, opened.issued),
            "the finding counts other recipients than the log does",
        )
        for entry in entries:
            self._check_log_on(entry.name, opened)
        reader = self._reader(suspect)
        if terms.certifies_rounds:
            share = Fraction(reading.share)
            bounds = [self._certify_round(entry, opened, reader, share) for entry in entries]
            strengths = [(Basis.COPY_OR_ANSWERS, 0) for _ in entries]
        else:
            read = reader.read(opened.release, reading)
            slots = [opened.holders[entry.name].slot for entry in entries]
            bounds = [
                self._certify(entry, opened, read, reading)
                for entry in track(entries, "Certifying")
            ]
            accused = dict(zip(slots, entries, strict=True))
            self.gaps += check_parent(read, accused, self.public_parent)
            strengths = read.shown_by(slots, self.log.doubts(self.moment))
        confirmed = {}
        for entry, bound, strength in zip(entries, bounds, strengths, strict=True):
            key = opened.holders[entry.name].public_key
            proofs = self.evidence.dossier.proofs
            copies, signer = check_deliveries(self.log, proofs, terms, entry.name, key)
            confirmed[entry] = Confirmed(
                entry.name,
                entry.tail,
                terms.name,
                bound,
                bool(signer),
                signer or key,
                *strength,
                copies,
            )
        return confirmed

    def _check_log_on(self, name: str, opened: OpenedRelease) -> None:
        """Reject a name that the log puts in doubt, and note what else it says of that name."""
        require(
            name in opened.holders, f"the evidence shows no copy issued to {name!r} before the case"
        )
        terms, holder = opened.release.terms, opened.holders[name]
        row, suspect = opened.release.row_id(holder.slot), self.charge.suspect
        at_case, now = self.log.doubts(self.moment), self.log.doubts()
        if terms.certifies_rounds:
            against_row = at_case.against_row(terms.name, row)
        else:
            against_row = at_case.against_release(terms, row)
        doubt = (
            against_row
            or at_case.against_suspect(suspect)
            or now.against_earlier_case(terms.name, suspect)
        )
        require(not doubt, f"{terms.name!r} can give leads only for {name!r}: {doubt}")
        self.cautions += now.cautions(at_case, terms.name, row)
        for change in self.log.all(records.Rekeyed):
            if change.name == name:
                self.cautions.append(f"The operator gave {name!r} a new key on {change.time[:10]}.")
        if holder.fixed_at >= self.log.witnessed:
            record = "issue of the copy to" if terms.discloses_single_rows else "enrolment of"
            self.gaps.append(
                f"That the {record} {name!r} predates the leak: the head does not cover it, and "
                "whoever holds the release's key could have chosen a row to fit the suspect."
            )
        elif opened.last_fixed_at >= self.log.witnessed:
            self.gaps.append(
                "That every other row which the decoder used predates the leak: the head does not "
                f"cover them all, and the operator could have chosen one so that {name!r} is named."
            )
        if terms.discloses_single_rows:
            self.gaps.append(
                "That the rows were drawn fairly, and how any that helped the decoder were chosen: "
                "the key that would show it would give away every other recipient's row."
            )

    def _certify(
        self, entry: Accused, opened: OpenedRelease, read: CarrierReadout, reading: Reading
    ) -> str:
        """The judge's own bound, from a table that was made without the accused's row."""
        require(entry.round is None, f"{entry.release!r} does not certify rounds")
        table, factor = trial_of(entry, opened, read, reading)
        row = read.code.row(opened.holders[entry.name].slot)
        return self._accept(entry, checker.row_tail(table, read.code.biases, row) * factor)

    def _certify_round(
        self, entry: Accused, opened: OpenedRelease, reader: Rereader, share: Fraction
    ) -> str:
        from tracing.judgement.rounds import pattern_bound

        exact, gaps = pattern_bound(reader, opened.release, entry, share)
        self.gaps += gaps
        self.cautions += premises(entry)
        return self._accept(entry, exact)

    def _accept(self, entry: Accused, exact: Fraction) -> str:
        bound = _ROUND_UP.divide(exact.numerator, exact.denominator)
        require(
            exact <= parse_budget(self.charge.budget),
            f"the row of {entry.name!r} does not score high enough for this case's budget",
        )
        require(
            _supports(bound, entry.bound),
            f"the finding claims a bound of {entry.bound} for {entry.name!r}, not {bound:.1e}",
        )
        return f"{bound:.1e}"

    def _not_checked(self) -> Iterator[str]:
        yield (
            "That this is the latest head that the operator published, and that it came from "
            "elsewhere. An older one can hide a rollback, or a record that ends a certificate."
        )
        if later := len(self.log.records) - self.log.witnessed:
            case = ", this case among them" if self.moment >= self.log.witnessed else ""
            yield f"That the log after that head is complete: {later:,} record(s){case}."
        yield "That the release, and each accused's row, were published in a head before the leak."
        yield from self.gaps
        yield "Investigations left out of the log, and releases left out of this case."
        if self.charge.observations:
            yield "That the suspect gave the recorded answers: it was not asked again."
        if self.on_transcript:
            yield (
                "That the operator chose the inputs, the answers to keep and the model's settings "
                "without regard to any row: a choice among true answers could name anyone."
            )
        if self.finding.accused and self.finding.leads:
            yield "The finding's leads, which have no certificate."
        yield "That each enrolled name and public key is the person's whom it names."
        yield "That the operator, who can rebuild any copy, did not make the suspect."


def _supports(bound: Decimal, claim: str) -> bool:
    """Floats do not replay bit for bit, so allow a factor of two and 0.5% of the exponent."""
    try:
        claimed = float(Decimal(claim).log10())
    except (InvalidOperation, ValueError):
        return False
    return float(bound.log10()) <= 0.995 * claimed + math.log10(2)
