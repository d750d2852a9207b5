"""The spread carrier as the registry sees it."""

import math
from dataclasses import replace

import msgspec
import numpy as np

from tracing.alignment import align
from tracing.carriers.interface import Carrier, Context, Embedding, Parent, Readout, Row
from tracing.carriers.spread.adapter import (
    Target,
    adapted_modules,
    find_targets,
    merged_model,
    share_merged,
)
from tracing.carriers.spread.adapter_reading import read_adapter
from tracing.carriers.spread.directions import find_directions
from tracing.carriers.spread.disguises import undisguised
from tracing.carriers.spread.duplicates import with_transposes
from tracing.carriers.spread.extracted import with_adapters_merged
from tracing.carriers.spread.marking import mark
from tracing.carriers.spread.reading import read_in_parts
from tracing.carriers.spread.sites import AdapterSettings, SpreadSettings, load_sites
from zkcred.arrays import Model

_UNNOTICED_ERRORS = 9  # standard errors: five that screening allows, and four of bad luck
_WELL_EXPLAINED = 0.7
_CLEAR_GAIN = 0.1  # in the share explained; a smaller one is no evidence of a disguise


class SpreadCarrier(Carrier):
    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = self.stored_settings(SpreadSettings)
        self.sites = load_sites(settings, self.arrays)
        self.transposes = settings.transposes
        self.marks_adapter = settings.adapter is not None
        self._adapter = settings.adapter or AdapterSettings()

    def embed(self, model: Model, row: Row) -> Embedding:
        return with_transposes(mark(model, self.sites, self.context.key, row), self.transposes)

    def study_parent(self, parent: Model) -> Model | None:
        if not self.marks_adapter:
            return find_directions(self.context.base, self.sites, parent)
        return {} if self._targets(parent) else None

    def _targets(self, parent: Model) -> dict[str, Target]:
        modules = adapted_modules(self.context.base, self._adapter)
        return find_targets(modules, self._adapter, parent)

    def unnoticed_in(self, parent: Model) -> float:
        if self.marks_adapter:
            return share_merged(parent, self._targets(parent))
        readout = self.read(parent)
        if readout is None:
            return math.inf
        values = readout.values[np.isfinite(readout.values)]
        # A row's own part of a readout has a mean square of about a half.
        error = math.sqrt(2 * (values @ values)) / len(values) if len(values) else 0
        return _UNNOTICED_ERRORS * error

    def merged(self, adapter: Model, parent: Model) -> Model:
        """`parent` with a copy of this adapter merged into it."""
        modules = adapted_modules(adapter, self._adapter)
        return merged_model(parent, find_targets(modules, self._adapter, parent))

    def read(self, suspect: Model) -> Readout | None:
        return self._read_any(suspect, None)

    def read_with_parent(self, suspect: Model, parent: Parent) -> Readout | None:
        return self._read_any(suspect, parent)

    def _read_any(self, suspect: Model, parent: Parent | None) -> Readout | None:
        if not self.marks_adapter:
            return self._read_weights(suspect, parent)
        public = None if parent is None else parent.load()
        products = read_adapter(self.context, self.sites, self._adapter, suspect, public)
        if _explained(products) > _WELL_EXPLAINED:
            return products
        # Factors whose names no longer say what they are can still be found as weights.
        weights = self._read_weights(suspect, None)
        if products and not (weights and weights.related):
            return products
        return max(products, weights, key=_explained)

    def _read_weights(self, suspect: Model, parent: Parent | None) -> Readout | None:
        """Read the suspect as it is or without its disguises, whichever fits the base better."""
        plain = self._read_aligned(suspect, parent)
        if _explained(plain) > _WELL_EXPLAINED:
            return plain
        cleaned = undisguised(suspect, sum(site.size for site in self.sites) // 2)
        other = None if cleaned is None else self._read_aligned(cleaned, parent)
        if other is None or _explained(other) <= _explained(plain):
            return plain
        if _explained(other) < max(_explained(plain), 0) + _CLEAR_GAIN:
            return other
        notes = (*other.coverage.notes, "offsets or extreme scales")
        return replace(other, coverage=msgspec.structs.replace(other.coverage, notes=notes))

    def _read_aligned(self, suspect: Model, parent: Parent | None) -> Readout | None:
        base = self.context.base
        aligned = align(base, suspect, [name for site in self.sites for name in site.names])
        directions = parent.studied if parent else {}
        plain = read_in_parts(self.context, aligned, self.sites, directions) if aligned else None
        if parent is None:
            return plain
        merged = with_adapters_merged(base, self.sites, suspect, aligned, parent)
        if merged is None:
            return plain
        other = read_in_parts(self.context, merged, self.sites, directions)
        # An adapter may be a decoy that spoils weights which hold the mark already.
        return max(plain, replace(other, from_parent=True), key=_explained)


def _explained(readout: Readout | None) -> float:
    """The share of the marked weights that the base explains. It involves no row."""
    if readout is None:
        return -1
    return readout.coverage.fit * readout.coverage.read / readout.coverage.total
