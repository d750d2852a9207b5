"""The rounds carrier as the registry sees it, and one round as a federation sees it."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from tracing.alignment import Alignment, align
from tracing.carriers.interface import Carrier, Context, Embedding, Fitted, Parent, Readout, Row
from tracing.carriers.rounds.patterns import PatternScore, PatternScorer, with_pattern
from tracing.carriers.rounds.pilots import (
    PILOTS,
    combine,
    combined_precision,
    holds_mark,
    strongest_rounds,
    with_pilots,
)
from tracing.carriers.rounds.reference import likeness, reference
from tracing.carriers.rounds.run_folder import RunFolder
from tracing.carriers.spread.adapter_reading import read_adapter
from tracing.carriers.spread.marking import mark
from tracing.carriers.spread.pattern import SignEstimator
from tracing.carriers.spread.reading import read_into
from tracing.carriers.spread.sites import AdapterSettings, Site
from tracing.carriers.spread.survey import find_tables, survey, survey_factors
from tracing.derivation import derive
from tracing.models import describe
from tracing.updates import factor_pairs, is_adapter
from zkcred.arrays import Model
from zkcred.errors import MalformedInput
from zkcred.model_digest import digest

_RECOGNISED = 0.3  # the share of a suspect that a base explains, beyond any chance
_RECENT = 3  # rounds whose marks a new base is tested for; each costs a pass over the weights
# The shares of a mark that a new base may not add. The current base lacks what training undid of
# earlier rounds' marks, so an honest return to an older base adds some of those.
_CURRENT_MARK, _EARLIER_MARK = 1 / 4, 2 / 3
_MOST_TRIED = 8  # rounds whose patterns are scored for one suspect


def fit(base: Model, key: bytes, length: int, *, settings: Mapping[str, Any]) -> Fitted:
    """Refuse a base that cannot carry the mark. spec/federation.md lists the `settings`."""
    survey_base(base, length + PILOTS, settings["exclude"])
    return Fitted({"version": RoundsCarrier.version, "tables": find_tables(base), **settings})


def survey_base(
    base: Model, length: int, exclude: Iterable[str], learnt: Set[str] = frozenset()
) -> list[Site]:
    """The sites of a model, or of a LoRA adapter's factors once they are no longer zero."""
    specs = describe(base)
    if not is_adapter(specs):
        return survey(base, length, exclude, learnt=learnt)
    factors = {name for pair in factor_pairs(specs) for name in (pair.up, pair.down)}
    return survey_factors(base, length, exclude, factors, None, learnt)


@dataclass(frozen=True)
class Round:
    number: int
    base: Model = field(repr=False)
    sites: Sequence[Site] = field(repr=False)
    key: bytes = field(repr=False)

    @property
    def marked_names(self) -> set[str]:
        return {name for site in self.sites for name in site.names}

    @cached_property
    def digest(self) -> str:
        return digest(self.base).hex()

    def mark(self, row: Row, pattern: bytes | None = None) -> Embedding:
        """`pattern` is the key of the client's personal pattern, in a certified round."""
        base = with_pattern(self.base, self.sites, pattern) if pattern else self.base
        marked = mark(base, self.sites, self.key, with_pilots(row))
        return Embedding(marked.model, lambda copy: marked.read_back(copy)[:-PILOTS])


@dataclass(frozen=True, kw_only=True)
class RoundsReadout(Readout):
    """`score_patterns(round, digest of its base, keys)` reads the same suspect for patterns."""

    rounds: tuple[int, ...]  # whose marks show, from the strongest down
    score_patterns: Callable[[int, str, Sequence[bytes]], list[PatternScore]] = field(repr=False)


@dataclass(frozen=True)
class _Located:
    sites: Sequence[Site]
    aligned: Alignment
    share: float  # of the sites' weights, that one base explains
    nearest: int  # that base's round


class RoundsCarrier(Carrier):
    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.marks_adapter = is_adapter(describe(context.base))
        # A tensor's place in the keystream never changes, whichever others a round marks.
        sizes = {name: spec.size for name, spec in sorted(describe(context.base).items())}
        self._starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))

    @cached_property
    def folder(self) -> RunFolder:
        if self.context.folder is None:
            raise MalformedInput("a federation's rounds can be read only with their bases")
        return RunFolder(self.context.folder, self.context.base)

    def round(self, number: int, base: Model) -> Round:
        """Survey a base afresh: weights grow, and some that started at zero no longer are."""
        settings = self.context.fitted.settings
        strength = np.float32(settings.get("strength", 1))
        # The first base settles what is a table. Otherwise a client could add a smooth ramp to a
        # matrix, and get it unmarked in the next round. Runs of format 1 list no tables.
        learnt = set(base).difference(settings["tables"]) if "tables" in settings else set()
        sites = survey_base(base, self.context.length + PILOTS, settings["exclude"], learnt)
        placed = [
            replace(site, start=self._starts[site.names[0]], rows=site.rows * strength)
            for site in sites
        ]
        return Round(number, base, placed, self._key(number))

    def current(self) -> Round:
        number = self.folder.rounds()[-1]
        return self.round(number, dict(self.folder.base(number)))

    def embed(self, model: Model, row: Row) -> Embedding:
        """Mark the current round's base. `model` is the first round's, so it is not used."""
        if "patterns" in self.context.fitted.settings:
            raise MalformedInput("a certified round's copies come from Federation.dispatch alone")
        return self.current().mark(row)

    def read(self, suspect: Model) -> Readout | None:
        return self.read_against(self.bases_to_read(), suspect)

    def study_parent(self, parent: Model) -> Model | None:
        return {} if self.marks_adapter else None

    def read_with_parent(self, suspect: Model, parent: Parent) -> Readout | None:
        return self.read_against(self.bases_to_read(), suspect, parent)

    def bases_to_read(self) -> dict[int, Model]:
        """Those of a few rounds. An adapter's product needs its own round's, so it has them all."""
        return self.folder.bases(every=self.marks_adapter)

    def read_against(
        self, bases: Mapping[int, Model], suspect: Model, parent: Parent | None = None
    ) -> Readout | None:
        """`bases` are in the order of their rounds, and the last is the latest round's."""
        plain = self._read_weights(bases, suspect)
        if not self.marks_adapter or (plain and plain.rounds and np.isfinite(plain.values).any()):
            return plain
        return self._read_product(bases, suspect, parent) or plain

    def _read_product(
        self, bases: Mapping[int, Model], suspect: Model, parent: Parent | None
    ) -> RoundsReadout | None:
        """Find an adapter under another basis, or merged, by trying one round after another."""
        frozen, length = parent.load() if parent else None, self.context.length + PILOTS
        for number in sorted(bases, reverse=True):
            round_ = self.round(number, bases[number])
            context = replace(self.context, base=round_.base, key=round_.key, length=length)
            read = read_adapter(context, round_.sites, AdapterSettings(), suspect, frozen)
            if read is None:
                return None
            if holds_mark(read.values, _CURRENT_MARK):
                notes = (*read.coverage.notes, f"mark of round {number}")
                return RoundsReadout(
                    read.values[:-PILOTS] / np.nanmean(read.values[-PILOTS:]),
                    msgspec.structs.replace(read.coverage, notes=notes),
                    rounds=(),  # a pattern is read from the factors themselves
                    score_patterns=partial(self._score_stored, suspect),
                )
        return None

    def _read_weights(self, bases: Mapping[int, Model], suspect: Model) -> RoundsReadout | None:
        context, match = self.context, self._locate(bases, suspect)
        if match is None:
            return None
        sites, aligned = match.sites, match.aligned
        unmarked = reference(list(bases.values()), aligned, sites)
        estimators = [
            SignEstimator(self._key(n), context.length + PILOTS) for n in range(1, max(bases) + 1)
        ]
        coverage = read_into(estimators, unmarked, aligned, sites, context.key)
        readouts = np.stack([estimator.values() for estimator in estimators])
        precisions = np.stack([estimator.precision() for estimator in estimators])
        values, note = combine(readouts)
        coverage = msgspec.structs.replace(coverage, notes=(*coverage.notes, note))
        return RoundsReadout(
            values,
            coverage,
            combined_precision(readouts, precisions),
            aligned.related,
            rounds=strongest_rounds(readouts, _MOST_TRIED),
            score_patterns=partial(self._score_stored, suspect),
        )

    def score_patterns(
        self, round_: Round, suspect: Model, keys: Sequence[bytes]
    ) -> list[PatternScore]:
        """Correlate the suspect's deviation from the round's base with each key's pattern.

        The deviation is found without the keys. That is the premise of the certificate.
        """
        scorers = [PatternScorer(key) for key in keys]
        names = [name for site in round_.sites for name in site.names]
        if aligned := align(round_.base, suspect, names):
            read_into(scorers, round_.base, aligned, round_.sites, self.context.key)
        return [scorer.score() for scorer in scorers]

    def _score_stored(
        self, suspect: Model, number: int, base: str, keys: Sequence[bytes]
    ) -> list[PatternScore]:
        if not keys:
            return []
        return self.score_patterns(
            self.round(number, self.logged_base(number, base)), suspect, keys
        )

    def logged_base(self, number: int, logged: str) -> Model:
        """A certified round's base, whose digest the log holds."""
        if number in self.folder.rounds():
            base = self.folder.base(number)
            if digest(base).hex() == logged:
                return base
        raise MalformedInput(
            f"the registry is damaged: the base of round {number} is missing or has changed; "
            "restore a backup"
        )

    def recent_mark_in(self, model: Model, current: Round) -> int | None:
        """The latest of the recent rounds whose mark `model` adds to the current base, if any."""
        numbers = range(current.number, 0, -1)[:_RECENT]
        estimators = [SignEstimator(self._key(n), self.context.length + PILOTS) for n in numbers]
        aligned = Alignment(list(model), model.__getitem__, notes=[], related=True)
        read_into(estimators, current.base, aligned, current.sites, self.context.key)
        for number, estimator in zip(numbers, estimators, strict=True):
            least = _CURRENT_MARK if number == current.number else _EARLIER_MARK
            if holds_mark(estimator.values(), least):
                return number
        return None

    def _locate(self, bases: Mapping[int, Model], suspect: Model) -> _Located | None:
        """Align the suspect to some kept base, see which base is nearest, and align to that."""

        @cache
        def against(number: int) -> _Located | None:
            sites = self.round(number, bases[number]).sites
            aligned = align(bases[number], suspect, [name for site in sites for name in site.names])
            if aligned is None:
                return None
            shares = likeness(list(bases.values()), aligned, sites)
            return _Located(sites, aligned, shares.max(), list(bases)[shares.argmax()])

        # After a long run, the last base is no help in undoing a permutation of an early copy.
        kept, best = list(bases), None
        for start in (kept[-1], kept[len(kept) // 3], kept[0]):
            if (match := against(start)) and (best is None or match.share > best.share):
                best = match
            if best and best.share > _RECOGNISED:
                break
        closest = against(best.nearest) if best else None
        # The nearest base has the right amplitudes, but its alignment may have lost tensors.
        return closest if best and closest and closest.share > 0.9 * best.share else best

    def _key(self, number: int) -> bytes:
        return derive(self.context.key, "round", number)
