"""Put a suspect's numbers back where the base keeps them, looking only at the two models.

Start with `passes.py`, which lists the steps. spec/alignment.md describes the method.
"""

from collections.abc import Callable, Collection, Mapping, Set

import numpy as np

from tracing.alignment.notes import name_disguises
from tracing.alignment.passes import find_tensors, pair_by_shape, sources_of
from tracing.alignment.pieces import assemble
from tracing.alignment.tensors import Tensors
from zkcred.arrays import Array, LazyModel, Model

__all__ = ["Alignment", "align"]


class Alignment(LazyModel):
    """A suspect's numbers in the base's names, shapes and order; NaN where it has none.

    Rows and columns keep the suspect's scales and signs. `notes` says what had to be undone.
    `related` is False if no tensor resembled the base's, so that they were paired by shape alone.
    `sources_by_name` has, for each tensor, those of the suspect that it is made from.
    """

    def __init__(
        self,
        names: list[str],
        fetch: Callable[[str], Array],
        notes: list[str],
        related: bool,
        sources_by_name: Mapping[str, Set[str]] | None = None,
    ) -> None:
        super().__init__(names, fetch)
        self.notes, self.related = tuple(notes), related
        self.sources_by_name = sources_by_name or {}

    @property
    def sources(self) -> Set[str]:
        return {source for each in self.sources_by_name.values() for source in each}


def align(base: Model, suspect: Model, names: Collection[str]) -> Alignment | None:
    """Find the base's tensors `names` in `suspect`, or return None for another architecture."""
    ours, theirs = Tensors(base), Tensors(suspect)
    wanted = {name: shape for name in names if (shape := ours.shape(name)) is not None}
    by_content = find_tensors(ours, theirs, wanted)
    found = by_content or pair_by_shape(theirs, wanted)
    if not found:
        return None

    @np.errstate(over="ignore")  # a number too large for float32 becomes infinite, and is erased
    def fetch(name: str) -> Array:
        match = found[name]
        if isinstance(match, list):
            return assemble(match, wanted[name], Tensors(base), Tensors(suspect))
        return match.arrange(suspect[match.source], wanted[name])

    notes = name_disguises(found, wanted, theirs)
    sources = {name: sources_of([found[name]]) for name in wanted if name in found}
    return Alignment(list(sources), fetch, notes, bool(by_content), sources)
