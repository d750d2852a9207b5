"""The judge: replay a finding from its evidence, the suspect, and a head got elsewhere.

It shares the readouts and decoders with the operator, since any table that ignores the accused's
row is sound. The arithmetic is `checker`'s, which shares nothing with the certifier.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numpy.typing import ArrayLike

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
    with open_case(path, head, limits) as case:
        return replay(case, suspect, answers=answers, parent=parent, rerun=rerun)


@contextmanager
def open_case(path: PathLike, head: str, limits: Limits) -> Iterator[JudgedCase]:
    """For a caller that must see what the case rests on before it can `replay` it."""
    witnessed = parse_head(head)
    with open_evidence(Path(path), limits) as evidence:
        yield JudgedCase(evidence, witnessed)


def replay(
    case: JudgedCase,
    suspect: ModelLike | None = None,
    *,
    answers: ArrayLike | None = None,
    parent: ModelLike | None = None,
    rerun: OutputPass | None = None,
) -> Judgement:
    """`judge`, for a case that is open."""
    weights = None if suspect is None else suspect_model(suspect)
    case.require_rerun(rerun)
    case.match(weights, answers, None if parent is None else as_model(parent))
    try:
        return case.confirm(weights)
    except MalformedInput as error:
        # The suspect is the logged one, so the evidence is at fault.
        raise InvalidEvidence(f"the evidence cannot be replayed: {error}") from error
