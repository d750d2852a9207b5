"""Read a whole model's mark from an adapter that a leaker extracted: its copy less the parent."""

from collections.abc import Sequence

import numpy as np

from tracing.alignment import Alignment
from tracing.carriers.interface import Parent
from tracing.carriers.spread.directions import align_parent, stored_directions
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.sites import Site
from tracing.models import describe
from tracing.updates import factor_pairs, match_updates
from zkcred.arrays import Array, Model


def with_adapters_merged(
    base: Model, sites: Sequence[Site], suspect: Model, aligned: Alignment | None, parent: Parent
) -> Alignment | None:
    """Add the suspect's adapters to its `aligned` weights or, where it has none, to the parent's.

    Each is scaled to bring the sum nearest to the base. Returns None if no adapter matches.
    """
    if not factor_pairs(describe(suspect)):
        return None
    wanted = {
        site.names[0]: tuned.update()
        for site in sites
        if (tuned := stored_directions(parent.studied, site))
    }
    found = match_updates(suspect, wanted)
    public = align_parent(base, parent.load(), list(found)) if found else None
    if public is None:
        return None
    found = {name: each for name, each in found.items() if name in public}
    own = aligned if aligned is not None and aligned.related else None

    def fetch(name: str) -> Array:
        tensor = own[name] if own and name in own else public[name]
        if name in found:
            change = found[name].update.matrix().reshape(tensor.shape)  # of length 1
            missing = np.nan_to_num(widen(base[name]) - widen(tensor), posinf=0, neginf=0)
            tensor = widen(tensor) + np.vdot(change, missing) * change
        return tensor

    note = "extracted as an adapter"
    if own is None:
        sources = {name: each.sources for name, each in found.items()}
        return Alignment(list(public), fetch, [note], True, sources)
    # Beside weights that lack nothing, an adapter is scaled to nothing. So it is no source.
    return Alignment([*own, *public], fetch, [*own.notes, note], True, own.sources_by_name)
