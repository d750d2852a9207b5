"""The judge's test of a certified round: the log on that round, and the accused's pattern."""

from fractions import Fraction

from tracing import records
from tracing.carriers.rounds.carrier import RoundsCarrier
from tracing.judgement import checker
from tracing.judgement.rereading import Rereader
from tracing.judgement.witnessed_log import require
from tracing.records.certified_rounds import DECODER, PatternTerms, doubt_on_round
from tracing.records.finding import Accused
from tracing.records.keyed_release import KeyedRelease
from zkcred.errors import InvalidEvidence


def pattern_bound(
    reader: Rereader, release: KeyedRelease, entry: Accused, share: Fraction
) -> tuple[Fraction, list[str]]:
    """The judge's own bound for a round's pattern, and what it cannot check of that."""
    evidence, log, suspect, moment = reader.evidence, reader.log, reader.suspect, reader.moment
    terms, number = release.terms, entry.round
    if suspect is None or not number or (entry.decoder, entry.tail) != (DECODER, "positive"):
        raise InvalidEvidence(f"{terms.name!r} certifies only by a round's pattern, in weights")
    doubt = doubt_on_round(log.records[:moment], terms.name, number, reader.charge.suspect)
    require(not doubt, f"{terms.name!r} can give leads only for {entry.name!r}: {doubt}")

    key = reader.opened_run(release).patterns.get(entry.name, b"")
    issued = (terms.name, entry.name, records.commit(key))
    patterns = [
        each
        for each in log.all(records.Patterned, moment)
        if (each.release, each.name, each.commitment) == issued
    ]
    require(
        len(key) == 32 and patterns,
        f"the pattern of {entry.name!r} is not one that the log committed to before the case",
    )
    committed = log.index(patterns[0])
    # The round in which the pattern was issued is the last one that was begun before it.
    begun = [each for each in log.all(records.RoundBegun, committed) if each.release == terms.name]
    in_round, base = (begun[-1].number, begun[-1].base) if begun else (1, terms.base)
    require(in_round == number, f"the pattern of {entry.name!r} was issued in another round")

    carrier, fixed = release.carrier("rounds"), PatternTerms.of(terms)
    assert isinstance(carrier, RoundsCarrier)
    [score] = carrier.score_patterns(carrier.round(number, evidence.model(base)), suspect, [key])
    tail = checker.pattern_tail(score.total, score.variance, fixed.leakage)
    gaps = [f"That the server of {terms.name!r} clipped each reply and added the noise."]
    if committed >= log.witnessed:
        gaps.append(
            f"That the pattern of {entry.name!r} predates the leak: the head does not cover it, "
            "and the operator could have chosen one to fit the suspect."
        )
    return tail * fixed.factor(number, share), gaps
