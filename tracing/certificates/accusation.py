"""From a readout to certified names: decode, score, certify, and keep only what passes."""

import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracing.certificates.certifier import InnocentScore, decimal_bound
from tracing.certificates.thresholds import Threshold, bernstein_threshold, candidate_threshold
from tracing.codes import TAILS, Code, Slots, Tail, as_slots, require_capacity
from tracing.decoders import decode, normalise
from tracing.decoders.tables import Decoding, Scores, Table, moments, score_rows, to_table
from zkcred.errors import MalformedInput

_LEAST_BUDGET = 1e-100  # keeps every level far above the exact certificate's underflow term


class Hit(msgspec.Struct, frozen=True):
    """A row past its threshold. `score` and `threshold` are in an innocent's standard deviations.

    `bound` is the innocent's tail, times the capacity and divided by every share, rounded up. The
    hit is certified if that is within the investigation's budget.
    """

    slot: int
    tail: Tail
    decoder: str
    bound: str
    score: float
    threshold: float
    given: tuple[
        int, ...
    ] = ()  # the other slots whose rows went into its table; as secret as scores
    reader: str = "sum"  # of the values that were scored; see `records.readouts`


class Accusation(msgspec.Struct, frozen=True):
    """The outcome of a scoring. It holds no score below the threshold."""

    hits: tuple[Hit, ...]
    leads: tuple[Hit, ...]
    thresholds: tuple[Threshold, ...]


class _Test:
    """One table, one tail, and the decision rule."""

    def __init__(
        self, table: Table, code: Code, decoder: str, tail: Tail, factor: Fraction, budget: Fraction
    ) -> None:
        self._decoder, self._tail, self._factor = decoder, tail, factor
        self._mean, self._deviation = moments(table, code.biases)
        level, rule = float(budget / factor), code.scheme.rule
        law = InnocentScore(table, code.biases, level)
        self._certify = law.tail if rule == "exact" else law.chernoff
        if rule == "exact":
            self._least = law.least_certified()
        else:
            deviations = (
                candidate_threshold(level)
                if rule == "candidate"
                else bernstein_threshold(
                    level, int(np.count_nonzero(table)) or 1, code.scheme.colluders
                )
            )
            least = math.floor(self._mean + deviations * self._deviation) + 1
            self._least = least if least <= law.highest else None
        self.threshold = None if self._least is None else self._standard(self._least)

    def _standard(self, score: int) -> float:
        return round((score - self._mean) / self._deviation, 2)  # more digits would leak the biases

    def passed(
        self, slots: NDArray[np.int64], scores: Scores, given: tuple[int, ...]
    ) -> Iterator[Hit]:
        if self._least is None or self.threshold is None:
            return
        past = scores >= self._least
        for slot, score in zip(slots[past].tolist(), scores[past].tolist(), strict=True):
            bound = decimal_bound(self._certify(score), self._factor)
            standard = self._standard(score)
            yield Hit(slot, self._tail, self._decoder, bound, standard, self.threshold, given)


def accuse(
    values: ArrayLike,
    code: Code,
    slots: Slots,
    *,
    capacity: int,
    budget: Fraction,
    share: Fraction = Fraction(1),
) -> Accusation:
    """Name those of the issued `slots` whose rows are too close to `values`, or to its inverse.

    The chance of naming any row that had no part in `values` is at most `budget * share`.
    """
    if not (0 < budget < 1 and 0 < share <= 1 and budget * share >= _LEAST_BUDGET):
        raise MalformedInput("a budget must lie between 0 and 1, and a share of it be at most 1")
    issued, budget = _issued(slots, capacity), Fraction(budget)
    readings, scheme = normalise(values, code), code.scheme
    choices = [(name, tail) for tail in TAILS for name, _ in scheme.decoders]
    decodings = [decode(name, tail, readings, code, capacity) for name, tail in choices]
    all_scores = score_rows([decoding.table for decoding in decodings], code, issued)

    passed: list[Hit] = []
    thresholds = []
    for (name, tail), decoding, scores in zip(choices, decodings, all_scores, strict=True):
        factor = capacity / (Fraction(share) * scheme.share(name, tail))
        plain = _Test(decoding.table, code, name, tail, factor, budget)
        thresholds.append(Threshold(name, tail, plain.threshold))
        for table, given, tried, totals in _trials(decoding, code, issued, scores):
            same = table is decoding.table
            test = plain if same else _Test(table, code, name, tail, factor, budget)
            passed.extend(test.passed(tried, totals, given))

    # Evidence must open the rows that a table was given, so prefer one that needs nobody unnamed.
    certified = {hit.slot for hit in passed if Decimal(hit.bound) <= budget}

    def preference(hit: Hit) -> tuple[int, bool, Decimal, int]:
        return (
            TAILS.index(hit.tail),
            not certified.issuperset(hit.given),
            Decimal(hit.bound),
            hit.slot,
        )

    passed.sort(key=preference)
    hits: dict[int, Hit] = {}
    leads: dict[int, Hit] = {}
    for hit in passed:
        (hits if Decimal(hit.bound) <= budget else leads).setdefault(hit.slot, hit)
    # Under the exact rule the certificate is the threshold, so whatever fails it stays secret.
    shown = [] if scheme.rule == "exact" else [h for h in leads.values() if h.slot not in hits]
    return Accusation(tuple(hits.values()), tuple(shown), tuple(thresholds))


def _trials(
    decoding: Decoding, code: Code, slots: NDArray[np.int64], scores: Scores
) -> Iterator[tuple[Table, tuple[int, ...], NDArray[np.int64], Scores]]:
    """Tables, each with the slots that it was given, others that it may judge, and their scores."""
    if decoding.sharpen is None:
        yield decoding.table, (), slots, scores
        return
    best = _best(scores, decoding.shortlist)
    groups: dict[tuple[int, ...], tuple[Table, list[int]]] = {}
    for candidate in best.tolist():
        others = best[best != candidate]
        table, used = decoding.sharpen(slots[others], scores[others])
        groups.setdefault(tuple(slots[others[:used]].tolist()), (table, []))[1].append(candidate)
    for given, (table, members) in groups.items():
        totals = score_rows([table], code, slots[members])[0] if given else scores[members]
        yield table, given, slots[members], totals


def _best(scores: Scores, count: int) -> NDArray[np.intp]:
    """The indices of the highest scores. Ties go to the lower slot, whoever else is present."""
    cut = np.partition(scores, -count)[-count] if len(scores) > count else scores.min(initial=0)
    top = np.flatnonzero(scores >= cut)
    return top[np.argsort(-scores[top], kind="stable")[:count]]


def _issued(slots: Slots, capacity: int) -> NDArray[np.int64]:
    require_capacity(capacity)
    issued = np.sort(as_slots(slots))
    if (issued[1:] == issued[:-1]).any():
        raise MalformedInput("a slot is listed twice, and would be evidence against itself")
    if len(issued) > capacity:
        raise MalformedInput(f"{len(issued):,} rows were issued, but the capacity is {capacity:,}")
    return issued


def candidate_table(
    values: ArrayLike,
    code: Code,
    slots: Slots,
    *,
    capacity: int,
    slot: int,
    decoder: str,
    tail: str,
) -> Table:
    """The table under which `accuse` tries `slot`. That slot's row is never derived here."""
    issued = _issued(slots, capacity)
    code.scheme.share(decoder, tail)  # refuses a decoder that the release did not fix
    decoding = decode(decoder, tail, normalise(values, code), code, capacity)
    if decoding.sharpen is None:
        return decoding.table
    others = issued[issued != slot]
    scores = score_rows([decoding.table], code, others)[0]
    best = _best(scores, decoding.shortlist)
    return decoding.sharpen(others[best], scores[best])[0]


def innocent_histogram(
    values: ArrayLike, code: Code, *, decoder: str, tail: str = "positive"
) -> list[tuple[float, float]]:
    """Points (z, density) of an innocent's score in standard deviations. No row is involved.

    The list is empty if nothing was read.
    """
    fine = decode(decoder, tail, normalise(values, code), code, 1).table
    table = to_table(fine.astype(np.float64), code.biases, "exact")
    mean, deviation = moments(table, code.biases)
    if not deviation:
        return []
    scores, masses = InnocentScore(table, code.biases, 1e-3).masses()
    # Bins hold a whole number of the lattice's steps, or they would alternate in height.
    lattice = int(np.gcd.reduce(table))
    width = lattice * math.ceil(deviation / (4 * lattice))
    starts = np.arange(0, len(scores), width)
    centres = (scores[starts] + (width - lattice) / 2 - mean) / deviation
    densities = np.add.reduceat(masses, starts) * deviation / width
    return list(zip(centres.tolist(), densities.tolist(), strict=True))


def standard_scores(
    values: ArrayLike, code: Code, slots: Slots, *, decoder: str = "soft", tail: str = "positive"
) -> NDArray[np.float64]:
    """Each slot's score in an innocent's standard deviations, under the table that uses no row.

    Scores below the threshold are secrets: whoever sees enough of them can frame that row.
    """
    table = decode(decoder, tail, normalise(values, code), code, 1).table
    mean, deviation = moments(table, code.biases)
    scores: NDArray[np.float64] = (score_rows([table], code, slots)[0] - mean) / (deviation or 1)
    return scores
