"""The judge: replay a finding from its evidence, the suspect, and a head got elsewhere.

It shares the readouts and decoders with the operator, since any table that ignores the accused's
row is sound. The arithmetic is `checker`'s, which shares nothing with the certifier.
"""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal, InvalidOperation
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

import msgspec
import numpy as np
from numpy.typing import ArrayLike

import zkcred
from tracing import records
from tracing.budget import format_budget, parse_budget
from tracing.carriers.interface import Values
from tracing.carriers.probing import ProbedCarrier
from tracing.certificates.accusation import candidate_table
from tracing.formats import DEFAULT_LIMITS, Limits
from tracing.judgement import checker
from tracing.judgement.witnessed_log import WitnessedLog, require
from tracing.progress import track
from tracing.records.evidence import Evidence, open_evidence
from tracing.records.finding import Accused, Finding, Reading, Verdict, verdict_for
from tracing.records.keyed_release import KeyedRelease
from tracing.records.receipts import Receipt, parse_head
from tracing.records.rules import shares, why_uncertified
from tracing.records.suspects import answers_model, suspect_model
from zkcred.arrays import Model, ModelLike
from zkcred.errors import InvalidEvidence, InvalidProof, MalformedInput
from zkcred.outputs import PathLike

_ROUND_UP = Context(prec=2, rounding=ROUND_CEILING, Emin=-(10**9))


class Confirmed(msgspec.Struct, frozen=True):
    name: str
    tail: str
    release: str
    bound: str  # the judge's own
    delivery_proved: bool
    public_key: str | None


class Judgement(msgspec.Struct, frozen=True):
    """Returned only if every check passed. `not_checked` lists what no judge could check."""

    case: str
    release: str
    verdict: Verdict
    budget: str
    accused: tuple[Confirmed, ...]
    summary: str
    spent: str
    total_budget: str
    not_checked: tuple[str, ...]

    def __bool__(self) -> NoReturn:
        raise TypeError("a judgement has no truth value; bad evidence raises InvalidEvidence")


def judge(
    path: PathLike,
    suspect: ModelLike | None = None,
    *,
    head: str,
    answers: ArrayLike | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Judgement:
    """Confirm the finding in the evidence at `path`, or raise `zkcred.InvalidEvidence`.

    A case on weights needs the `suspect`. A case on answers to probes holds them, and `answers`
    are compared with those.
    """
    witnessed = parse_head(head)
    with open_evidence(Path(path), limits) as evidence:
        case = _Case(evidence, WitnessedLog(evidence.dossier.log, witnessed))
        weights = None if suspect is None else suspect_model(suspect)
        case.match(weights, answers)
        try:
            return case.confirm(weights)
        except (
            MalformedInput
        ) as error:  # the suspect is the logged one, so the evidence is at fault
            raise InvalidEvidence(f"the evidence cannot be replayed: {error}") from error


def answers_needed(path: PathLike, *, head: str, limits: Limits = DEFAULT_LIMITS) -> int | None:
    """How many answers the case rests on, or None if its suspect is a model's weights."""
    with open_evidence(Path(path), limits) as evidence:
        case = _Case(evidence, WitnessedLog(evidence.dossier.log, parse_head(head)))
    asked = [] if case.charge.suspect else [seen.probes for seen in case.charge.observations]
    probed = case.log.all(records.Probed)
    return next((each.count for each in probed if each.digest in asked), None)


def _finding(evidence: Evidence) -> Finding:
    try:
        return msgspec.json.decode(evidence.dossier.finding, type=Finding)
    except (ValueError, RecursionError) as error:
        raise InvalidEvidence(f"the finding cannot be read: {error}") from error


class _Case:
    def __init__(self, evidence: Evidence, log: WitnessedLog) -> None:
        self.evidence, self.log, self.finding = evidence, log, _finding(evidence)
        self.charge = log.charge(self.finding.case)
        self.moment = log.index(self.charge)
        dossier, finding = evidence.dossier, self.finding
        require(
            records.commit(dossier.salt, dossier.finding.encode()) == self.charge.finding
            and finding.budget == self.charge.budget,
            "the finding is not the one that the ledger was charged for",
        )
        require(
            finding.accused
            and finding.verdict == verdict_for(finding.accused, ())
            and finding.release == finding.accused[0].release,
            "the verdict does not follow from the names in the finding",
        )

    def match(self, suspect: Model | None, answers: ArrayLike | None) -> None:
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
        return Judgement(
            case=finding.case,
            release=finding.release,
            verdict=finding.verdict,
            budget=finding.budget,
            accused=tuple(confirmed[entry] for entry in finding.accused),
            summary=msgspec.structs.replace(finding, leads=()).summary(),
            spent=format_budget(log.spent(self.charge)),
            total_budget=log.created.total_budget,
            not_checked=tuple(self._not_checked()),
        )

    def _check_shares(self) -> None:
        readers = []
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

    def _open(self, name: str) -> KeyedRelease:
        log = self.log
        terms = log.release(name, self.moment)
        require(
            log.index(terms) < log.witnessed,
            f"this head does not cover the release {name!r}; it must not predate the release",
        )
        key = self.evidence.dossier.keys.get(name, b"")
        require(
            len(key) == 32 and records.commit(key) == terms.key_commitment,
            f"the key of {name!r}, and so its rows, are not the ones that the log committed to",
        )
        earlier = (
            log.all(records.Released, self.moment),
            log.all(records.Opened, self.moment),
        )
        doubt = why_uncertified(terms, *earlier)
        require(not doubt, f"{name!r} could give leads only: {doubt}")
        return KeyedRelease(terms, key, self.evidence.model)

    def _read(self, release: KeyedRelease, reading: Reading, suspect: Model | None) -> Values:
        carrier = release.carrier(reading.carrier)
        if reading.probes is None:
            readout = None if suspect is None else carrier.read(suspect)
            if readout is None:
                raise InvalidEvidence(f"the {reading.carrier} carrier cannot read this suspect")
            return readout.values
        asked = reading.source
        probed = self.log.all(records.Probed, self.moment)
        probed = [each for each in probed if (each.release, each.carrier, each.digest) == asked]
        seen = [each for each in self.charge.observations if each.probes == reading.probes]
        if not (probed and seen and isinstance(carrier, ProbedCarrier)):
            raise InvalidEvidence("the answers are not to probes that were logged before the case")
        answers = self.evidence.model(seen[0].answers).get("answers", np.empty(0))
        require(answers.shape[:1] == (probed[0].count,), "the answers do not number the probes")
        return carrier.read_answers(answers, carrier.answer_kind(labels=probed[0].labels)).values

    def _replay(
        self, reading: Reading, entries: Sequence[Accused], suspect: Model | None
    ) -> dict[Accused, Confirmed]:
        release, registry = self._open(reading.release), self.log.created.registry
        issued = self.log.issued(release.terms, self.moment)
        require(
            (reading.capacity, reading.issued) == (release.capacity, len(issued)),
            "the finding counts other recipients than the log does",
        )
        slots = np.array([records.slot_of(registry, name) for name in issued], np.int64)
        code, values = release.code(reading.carrier), self._read(release, reading, suspect)
        roster, confirmed = self.log.roster(self.moment), {}
        for entry in track(entries, "Certifying"):
            require(entry.name in issued, f"{entry.name!r} was issued no copy before the case")
            slot, decoder, tail = records.slot_of(registry, entry.name), entry.decoder, entry.tail
            share = Fraction(reading.share) * code.scheme.share(decoder, tail)
            table = candidate_table(
                values,
                code,
                slots,
                capacity=release.capacity,
                slot=slot,
                decoder=decoder,
                tail=tail,
            )
            exact = checker.row_tail(table, code.biases, code.row(slot)) * release.capacity / share
            bound = _ROUND_UP.divide(exact.numerator, exact.denominator)
            require(
                exact <= parse_budget(self.charge.budget),
                f"the row of {entry.name!r} does not score high enough for this case's budget",
            )
            require(
                _supports(bound, entry.bound),
                f"the finding claims a bound of {entry.bound} for {entry.name!r}, not {bound:.1e}",
            )
            key = roster[entry.name]
            delivered = self._delivered(release.terms, entry.name, key)
            confirmed[entry] = Confirmed(
                entry.name, tail, release.name, f"{bound:.1e}", delivered, key
            )
        return confirmed

    def _delivered(self, release: records.Released, name: str, key: str | None) -> bool:
        log = self.log
        proofs = {records.proof_hash(proof): proof for proof in self.evidence.dossier.proofs}
        for record in log.all(records.Receipted):
            if (record.release, record.name) != (release.name, name) or record.proof not in proofs:
                continue
            copies = [(each.release, each.name, each.digest) for each in log.all(records.Copied)]
            head = parse_head(record.head)
            require(
                (release.name, name, record.digest) in copies
                and log.heads.get(head, 0) > log.index(release),
                f"the receipt of {name!r} is for another copy or another log",
            )
            try:
                receipt = Receipt(parse_head(record.digest), head, proofs[record.proof])
                receipt.verify(zkcred.PublicKey.parse(key or ""))
            except InvalidProof as error:
                raise InvalidEvidence(
                    f"the receipt of {name!r} does not verify: {error}"
                ) from error
            return True
        return False

    def _not_checked(self) -> list[str]:
        later = len(self.log.records) - self.log.witnessed
        gaps = ["When the head was published: it should predate the leak and come from elsewhere."]
        if later:
            case = ", this case among them" if self.moment >= self.log.witnessed else ""
            gaps.append(f"That the log after that head is complete: {later:,} record(s){case}.")
        known = self.log.roster(self.log.witnessed)
        if late := [repr(entry.name) for entry in self.finding.accused if entry.name not in known]:
            gaps.append(
                f"That the enrolment of {', '.join(late)} predates the leak: the head does not "
                "cover it, and whoever holds the key can try names until one's row fits."
            )
        gaps.append("Investigations left out of the log, and releases left out of this case.")
        if self.charge.observations:
            gaps.append(
                "That the suspect gave the recorded answers: the probes were not run again."
            )
        if self.finding.leads:
            gaps.append("The finding's leads, which have no certificate.")
        gaps.append("That each enrolled name and public key is the person's whom it names.")
        gaps.append("That the operator, who can rebuild any copy, did not make the suspect.")
        return gaps


def _supports(bound: Decimal, claim: str) -> bool:
    """Floats do not replay bit for bit, so allow a factor of two and 0.5% of the exponent."""
    try:
        claimed = float(Decimal(claim).log10())
    except (InvalidOperation, ValueError):
        return False
    return float(bound.log10()) <= 0.995 * claimed + math.log10(2)
