"""The spread carrier as the registry sees it."""

from collections.abc import Iterable
from dataclasses import replace

import msgspec

from tracing.alignment import align
from tracing.carriers.interface import Carrier, Context, Embedding, Fitted, Readout, Row
from tracing.carriers.spread.disguises import undisguised
from tracing.carriers.spread.marking import mark
from tracing.carriers.spread.pattern import SignEstimator
from tracing.carriers.spread.reading import read_into
from tracing.carriers.spread.sites import SpreadSettings, load_sites, store_sites
from tracing.carriers.spread.survey import survey
from zkcred.arrays import Model
from zkcred.errors import MalformedInput

_STRONGEST = 10
_WELL_EXPLAINED = 0.7
_CLEAR_GAIN = 0.1  # in the share explained; a smaller one is no evidence of a disguise


def fit(
    base: Model, key: bytes, length: int, *, exclude: Iterable[str] = (), strength: float = 1
) -> Fitted:
    """Choose the tensors and amplitudes for a code of `length` positions, or refuse the base.

    `exclude` holds glob patterns of the names of tensors to leave alone. `strength` scales the
    whole mark, trading accuracy against robustness.
    """
    if not 0 < strength <= _STRONGEST:
        raise MalformedInput(f"strength is above 0 and at most {_STRONGEST}, not {strength}")
    sites = survey(base, length, exclude)
    scaled = [replace(site, rows=site.rows * float(strength)) for site in sites]
    return store_sites(scaled, SpreadCarrier.version)


class SpreadCarrier(Carrier):
    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.sites = load_sites(self.stored_settings(SpreadSettings), self.arrays)

    def embed(self, model: Model, row: Row) -> Embedding:
        return mark(model, self.sites, self.context.key, row)

    def read(self, suspect: Model) -> Readout | None:
        """Read the suspect as it is or without its disguises, whichever fits the base better."""
        plain = self._read(suspect)
        if _explained(plain) > _WELL_EXPLAINED:
            return plain
        cleaned = undisguised(suspect, sum(site.size for site in self.sites) // 2)
        other = None if cleaned is None else self._read(cleaned)
        if other is None or _explained(other) <= _explained(plain):
            return plain
        if _explained(other) < max(_explained(plain), 0) + _CLEAR_GAIN:
            return other
        notes = (*other.coverage.notes, "offsets or extreme scales")
        return replace(other, coverage=msgspec.structs.replace(other.coverage, notes=notes))

    def _read(self, suspect: Model) -> Readout | None:
        context = self.context
        aligned = align(context.base, suspect, [name for site in self.sites for name in site.names])
        if aligned is None:
            return None
        estimator = SignEstimator(context.key, context.length)
        coverage = read_into([estimator], context.base, aligned, self.sites, context.key)
        return Readout(estimator.values(), coverage, estimator.precision(), aligned.related)


def _explained(readout: Readout | None) -> float:
    """The share of the marked weights that the base explains. It involves no row."""
    if readout is None:
        return -1
    return readout.coverage.fit * readout.coverage.read / readout.coverage.total
