"""The judge: replay a finding from its evidence, the suspect, and a head got elsewhere.

It shares the readouts and decoders with the operator, since any table that ignores the accused's
row is sound. The arithmetic is `checker`'s, which shares nothing with the certifier.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numpy.typing import ArrayLike

from tracing import records
from tracing.formats import DEFAULT_LIMITS, Limits
from tracing.judgement.case import JudgedCase
from tracing.judgement.ruling import Judgement
from tracing.records.evidence import open_evidence
from tracing.records.receipts import parse_head
from tracing.records.suspects import OutputPass, suspect_model
from zkcred.arrays import ModelLike, as_model
from zkcred.errors import InvalidEvidence, MalformedInput
from zkcred.outputs import PathLike


def judge(
    path: PathLike,
    suspect: ModelLike | None = None,
    *,
    head: str,
    answers: ArrayLike | None = None,
    parent: ModelLike | None = None,
    rerun: OutputPass | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Judgement:
    """Confirm the finding in the evidence at `path`, or raise `zkcred.InvalidEvidence`.

    `head` should be the latest that the operator has published: only then does the judge see all
    that the registry has since logged against the finding.
    A case on weights needs the `suspect`. A case on answers to probes holds them, and `answers`
    are compared with those. Evidence holds any parent too, and `parent` is compared with that.
    A case on a transcript needs `rerun`, which the adapter that made the case supplies.
    """
    with _opened_case(path, head, limits) as case:
        weights = None if suspect is None else suspect_model(suspect)
        case.require_rerun(rerun)
        case.match(weights, answers, None if parent is None else as_model(parent))
        try:
            return case.confirm(weights)
        except MalformedInput as error:
            # The suspect is the logged one, so the evidence is at fault.
            raise InvalidEvidence(f"the evidence cannot be replayed: {error}") from error


def answers_needed(path: PathLike, *, head: str, limits: Limits = DEFAULT_LIMITS) -> int | None:
    """How many answers the case rests on, or None if its suspect is a model's weights."""
    with _opened_case(path, head, limits) as case:
        asked = [] if case.charge.suspect else [seen.probes for seen in case.charge.observations]
        probed = case.log.all(records.Probed)
    return next((each.count for each in probed if each.digest in asked), None)


def stored_transcript(
    path: PathLike, *, head: str, limits: Limits = DEFAULT_LIMITS
) -> bytes | None:
    """The transcript of an API that the case rests on, or None for any other case."""
    with _opened_case(path, head, limits) as case:
        for seen in case.charge.observations:
            stored = case.evidence.model(seen.answers) if seen.is_transcript else {}
            if "transcript" in stored:
                return stored["transcript"].tobytes()
    return None


@contextmanager
def _opened_case(path: PathLike, head: str, limits: Limits) -> Iterator[JudgedCase]:
    witnessed = parse_head(head)
    with open_evidence(Path(path), limits) as evidence:
        yield JudgedCase(evidence, witnessed)
