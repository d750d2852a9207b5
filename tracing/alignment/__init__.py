"""Put a suspect's numbers back where the base keeps them, looking only at the two models.

Start with `passes.py`, which lists the steps. spec/alignment.md describes the method.
"""

from collections.abc import Callable, Collection

import numpy as np

from tracing.alignment.notes import name_disguises
from tracing.alignment.passes import Found, find_tensors, pair_by_shape
from tracing.alignment.pieces import assemble
from tracing.alignment.tensors import Tensors
from zkcred.arrays import Array, LazyModel, Model

__all__ = ["Alignment", "align"]


class Alignment(LazyModel):
    """A suspect's numbers in the base's names, shapes and order; NaN where it has none.

    Rows and columns keep the suspect's scales and signs. `notes` says what had to be undone.
    `related` is False if no tensor resembled the base's, so that they were paired by shape alone.
    `sources` are the suspect's tensors that it draws on.
    """

    def __init__(
        self,
        names: list[str],
        fetch: Callable[[str], Array],
        notes: list[str],
        related: bool,
        sources: Collection[str] = (),
    ) -> None:
        super().__init__(names, fetch)
        self.notes, self.related, self.sources = tuple(notes), related, sources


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
    held = [name for name in wanted if name in found]
    sources = {source for name in held for source in _sources(found[name])}
    return Alignment(held, fetch, notes, bool(by_content), sources)


def _sources(match: Found) -> list[str]:
    return [piece.source.name for piece in match] if isinstance(match, list) else [match.source]
