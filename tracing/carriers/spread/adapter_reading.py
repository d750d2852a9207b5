"""Read the mark of an adapter's factors B and A from their product, wherever a suspect has it.

The product is the same under any change of basis, and survives merging. With marks b and a it is
(B + b)(A + a), so it differs from B A by b A, in the rows of B A, and by B a, in its columns.
"""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from tracing.alignment import align
from tracing.carriers.interface import Context, Coverage, Readout, Weighed
from tracing.carriers.spread.adapter import (
    AdaptedModule,
    adapted_modules,
    find_targets,
    merged_model,
)
from tracing.carriers.spread.banded import project
from tracing.carriers.spread.directions import BANDS, band_slices
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.parts import PartSums
from tracing.carriers.spread.reading import Weigher
from tracing.carriers.spread.sites import AdapterSettings, Floats, Grid, Site
from tracing.models import describe
from tracing.updates import match_updates
from zkcred.arrays import Array, Model

_MERGED = "merged into its parent"
_CLEAR_FIT = 0.5  # below it, the suspect may be just the parent, or another fine-tune of it
_LEAST_HELD = 1 / 8  # of the merged weights; a smaller suspect is not searched for them
_ROUNDING = 1e-6  # a variance, in units of the mark's, that is mere rounding
_FAINT = 1e-3  # a merged mark's amplitude, over the weights' RMS; it only floors their variance


@dataclass(frozen=True)
class _Sighting:
    """E V and E' U, where E is a suspect's update less the base's, whose directions are U and V."""

    module: AdaptedModule
    times_right: Array
    times_left: Array
    fit: float  # the share of the base's update that the suspect has
    sources: Set[str]  # the suspect's tensors in which it was seen
    notes: tuple[str, ...] = ()


def read_adapter(
    context: Context,
    sites: Sequence[Site],
    settings: AdapterSettings,
    suspect: Model,
    parent: Model | None,
) -> Readout | None:
    """Read the suspect's own adapters and, given the parent, whatever was merged into it."""
    modules = adapted_modules(context.base, settings)
    found = list(_in_adapters(modules, suspect))
    if parent is not None:
        found += _in_merged_model(modules, settings, suspect, parent, context.key)
    # Only each module's best, since a worse one may be a decoy.
    best = {each.module.pair: each for each in sorted(found, key=lambda each: each.fit)}
    sightings = list(best.values())
    if not sightings:
        return None
    parts = PartSums(context.key, context.length, sites, BANDS)
    site_of = {name: site for site in sites for name in site.names}

    def weighed_bands() -> Iterator[tuple[Site, int, Weighed]]:
        for sighting in sightings:
            down = sighting.module.pair.down
            for name, seen, mixing in _seen_factors(sighting):
                if site := site_of.get(name):
                    for band, weighed in enumerate(_weigh(site, seen, mixing, name == down)):
                        yield site, band, (site.start, *weighed)

    for site, band, weighed in weighed_bands():
        sums = np.zeros((2, context.length))
        parts.whole.pattern.correlate(weighed, sums)
        parts.add(site, band, sums)
    fits = {
        site_of[name].start: (site_of[name].size, each.fit)
        for each in sightings
        for name in (each.module.pair.up, each.module.pair.down)
        if name in site_of
    }
    read = sum(size for size, _ in fits.values())
    fit = sum(size * fit for size, fit in fits.values()) / max(read, 1)
    notes = {note for each in sightings if each.fit > _CLEAR_FIT for note in each.notes}
    coverage = Coverage("weights", read, sum(s.size for s in sites), fit, tuple(sorted(notes)))

    def residuals() -> Iterator[list[Weighed]]:
        return ([weighed] for _, _, weighed in weighed_bands())

    readout = parts.readout(coverage, None, related=True, residuals=residuals)
    from_parent = any(_MERGED in each.notes for each in sightings)
    sources = {name for each in sightings for name in each.sources}
    return replace(readout, from_parent=from_parent, sources=sources)


def _in_adapters(modules: Sequence[AdaptedModule], suspect: Model) -> Iterator[_Sighting]:
    found = match_updates(suspect, {module.pair.up: module.update for module in modules})
    for module in modules:
        left, sizes, right = module.directions
        if module.pair.up in found:
            update, sources = found[module.pair.up]
            length = float(np.linalg.norm(sizes))
            cosine = update.dot(module.update) / length
            up, down = update.scaled(length / cosine)
            times_right, times_left = up @ (down @ right), down.T @ (up.T @ left)
            yield _Sighting(
                module, times_right - left * sizes, times_left - right * sizes, cosine**2, sources
            )


def _in_merged_model(
    modules: Sequence[AdaptedModule],
    settings: AdapterSettings,
    suspect: Model,
    parent: Model,
    key: bytes,
) -> Iterator[_Sighting]:
    targets = find_targets(modules, settings, parent)
    held = sum(spec.size for spec in describe(suspect).values())
    if held < _LEAST_HELD * sum(math.prod(target.update.shape) for target in targets.values()):
        return
    merged = merged_model(parent, targets)
    aligned = align(merged, suspect, list(targets))
    if aligned is None or not aligned.related:
        return
    matrices = [_as_site(name, parent[name]) for name in aligned]
    weigher = Weigher(merged, aligned, matrices, key)
    for matrix in weigher.found_sites():
        target = targets[matrix.names[0]]
        left, sizes, right = (each.astype(np.float32) for each in target.module.directions)
        if target.transposed:
            times_left, times_right = project(matrix, weigher.weigh_whole(matrix), right, left)
        else:
            times_right, times_left = project(matrix, weigher.weigh_whole(matrix), left, right)
        fit = max(0.0, 1 - float(np.sum((left.T @ times_right) ** 2) / np.sum(sizes**2)))
        sources, notes = aligned.sources_by_name[matrix.names[0]], (*aligned.notes, _MERGED)
        yield _Sighting(target.module, times_right, times_left, fit, sources, notes)


def _as_site(name: str, tensor: Array) -> Site:
    """A parent's tensor as a site, so that it can be weighed. It has no pattern of its own."""
    matrix = tensor.reshape(len(tensor), -1)
    level = np.abs(widen(matrix[:: -(-len(matrix) // 16)])).mean()
    rows = np.full(len(matrix), _FAINT * level, np.float32)
    return Site((name,), 0, Grid(0, 0), rows, np.ones(matrix.shape[1], np.float32))


def _seen_factors(sighting: _Sighting) -> Iterator[tuple[str, Array, Array]]:
    """For each factor: its name, and two matrices such that seen = mark @ mixing + noise."""
    module = sighting.module
    (up, down), (left, _, right) = module.factors, module.directions
    of_up, of_down = module.directions.beside(sighting.times_right, sighting.times_left)
    yield module.pair.up, of_up, module.scaling * down @ right
    yield module.pair.down, of_down, module.scaling * up.T @ left


def _weigh(
    site: Site, seen: Array, mixing: Array, is_down: bool
) -> Iterator[tuple[Floats, Floats]]:
    """For each band of directions, every weight's evidence and precision.

    This is the best linear estimate, with each direction's noise measured as what its mark does
    not explain. It undoes the mixing where noise is low, and favours strong directions elsewhere.
    """
    amplitudes, rank = np.outer(site.rows, site.columns), len(mixing)
    amplitudes = amplitudes.reshape(rank, -1).T if is_down else amplitudes.reshape(-1, rank)
    of_mark = mixing.T * np.mean(np.square(amplitudes, dtype=np.float64), axis=0) @ mixing
    expected, found = np.diag(of_mark), np.mean(seen**2, axis=0)
    if not (found > _ROUNDING * expected).any():  # the base's own product
        return
    noise = np.maximum(found - expected, _ROUNDING * expected)
    unmixing = np.linalg.pinv(of_mark + np.diag(noise), hermitian=True) @ mixing.T
    for band in band_slices(len(found)):
        evidence = seen[:, band] @ unmixing[band] * amplitudes
        precision = np.diag(mixing[:, band] @ unmixing[band]) * amplitudes**2
        if is_down:
            evidence, precision = evidence.T, precision.T
        yield evidence.astype(np.float32, order="C"), precision.astype(np.float32, order="C")
