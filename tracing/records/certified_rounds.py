"""When a round's personal pattern certifies its client. The operator and the judge both ask this.

spec/certified-rounds.md has the theorem.
"""

from collections.abc import Iterable
from fractions import Fraction

import msgspec

from tracing import records
from tracing.codes import MAX_CAPACITY
from tracing.records.finding import Accused

DECODER = "pattern"  # what a finding gives in place of a decoder's name
HISTORY = records.Released, records.RoundBegun, records.RolledBack, records.Reconciled


class PatternTerms(msgspec.Struct, frozen=True):
    """What a run with certified rounds fixes at its start."""

    leakage: float  # the most that one reply can move the next base, in deviations of the noise
    free_bits: int  # how much else a reply may decide, such as the clipping norm

    @classmethod
    def of(cls, release: records.Released) -> "PatternTerms":
        return msgspec.convert(release.carriers[0].settings["patterns"], cls)

    def factor(self, number: int, share: Fraction) -> Fraction:
        """From one pattern's tail to a bound for all: every client, round and side effect.

        Round n takes 1 / (n (n + 1)) of the share. Those add up to 1, however long the run.
        """
        return (MAX_CAPACITY * number * (number + 1) << self.free_bits) / share


def doubt_on_round(
    log: Iterable[records.Record], release: str, number: int, suspect: str | None
) -> str | None:
    """Why one round certifies nobody, given the log's records of `HISTORY`."""
    current, begun, interrupted, released = 1, number == 1, False, False
    for record in log:
        if isinstance(record, records.RolledBack):
            interrupted |= current == number
        elif isinstance(record, records.Released):
            released |= record.name == release
        elif isinstance(record, records.Reconciled) and not released:
            interrupted = False  # from here on, no run has the key of a lost one
        elif isinstance(record, records.RoundBegun) and record.release == release:
            if record.base == suspect:
                return f"the suspect is the operator's own model: a base of {release}"
            current, begun = record.number, begun or record.number == number
    if interrupted:
        return f"the registry was rolled back in round {number}, which may have been folded twice"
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
