"""When a round's personal pattern certifies its client. The operator and the judge both ask this.

spec/certified-rounds.md has the theorem.
"""

from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated

import msgspec

from tracing import records
from tracing.codes import MAX_CAPACITY
from tracing.records.finding import Accused
from zkcred.errors import MalformedInput

DECODER = "pattern"  # what a finding gives in place of a decoder's name
HISTORY = records.Released, records.RoundBegun, records.RolledBack, records.Reconciled
_MOST_FREE_BITS = 10**7  # a judge computes 2 to this power


class PatternTerms(msgspec.Struct, frozen=True):
    """What a run with certified rounds fixes at its start."""

    # The most that one reply can move the next base, in deviations of the noise.
    leakage: Annotated[float, msgspec.Meta(gt=0)]
    # How much else a reply may decide, such as the clipping norm.
    free_bits: Annotated[int, msgspec.Meta(ge=0, le=_MOST_FREE_BITS)]

    @classmethod
    def of(cls, release: records.Released) -> "PatternTerms":
        try:
            return msgspec.convert(release.carriers[0].settings["patterns"], cls)
        except msgspec.ValidationError as error:
            raise MalformedInput(
                f"{release.name} has no valid terms for its patterns: {error}"
            ) from error

    def factor(self, number: int, share: Fraction) -> Fraction:
        """From one pattern's tail to a bound for all: every client, round and side effect.

        Round n takes 1 / (n (n + 1)) of the share. Those add up to 1, however long the run.
        """
        return (MAX_CAPACITY * number * (number + 1) << self.free_bits) / share


def doubt_on_round(
    log: Iterable[records.Record], release: str, number: int, suspect: str | None
) -> str | None:
    """Why one round certifies nobody, given the log's records of `HISTORY`.

    A rollback puts two rounds in doubt: the last that was logged before it, and the first after it.
    A backup of a live run can hold a newer base than its log does, and the run resumes from that.
    """
    current, begun, released = 1, number == 1, False
    interrupted = False  # whether this round is in doubt
    resuming = False  # whether no round has begun since a rollback
    for record in log:
        if isinstance(record, records.RolledBack):
            interrupted |= current == number
            resuming = True
        elif isinstance(record, records.Released):
            released |= record.name == release
        elif isinstance(record, records.Reconciled) and not released:
            interrupted = resuming = False  # from here on, no run has the key of a lost one
        elif isinstance(record, records.RoundBegun) and record.release == release:
            if record.base == suspect:
                return f"the suspect is the operator's own model: a base of {release}"
            current, begun = record.number, begun or record.number == number
            interrupted |= resuming and current == number
            resuming = False
    if interrupted:
        return f"the registry was rolled back, and round {number} may have been folded twice"
    return None if begun else f"the log does not hold round {number} of {release}"


def premises(entry: Accused) -> list[str]:
    """What the certificate of a round rests on, and no code can enforce."""
    if entry.round is None:
        return []
    return [
        f"{entry.name!r} is certified for its copy of round {entry.round} of {entry.release}.",
        "A round's certificate assumes that an innocent client used its copy for that round's "
        "reply alone, and carried nothing of it, such as momentum or personal layers, into a later "
        "reply; that its metrics and timing changed the run by at most 32 bits; that nobody saw "
        "its reply before the noise was added; and, under secure aggregation, that it clipped its "
        "own update and that the sum was exact.",
    ]
