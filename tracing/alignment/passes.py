"""The passes that find the base's tensors in a suspect, from the cheapest to the last resort.

Throughout, `wanted` holds the base's tensors that the caller asked for, a source is the suspect's
tensor in which one was found, and `unused` holds the suspect's tensors that are nobody's source.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import TypeAlias

import numpy as np

from tracing.alignment.channels import STRONG_COSINE
from tracing.alignment.orders import Order
from tracing.alignment.pieces import Piece
from tracing.alignment.search import Search
from tracing.alignment.significance import is_permuted
from tracing.alignment.tensors import Shapes, Tensors, is_vector
from tracing.alignment.unmixing import (
    undo_stream_padding,
    undo_stream_rotations,
    unmix_attention_heads,
)
from tracing.alignment.vectors import VectorMatch, match_vectors
from tracing.alignment.whole_tensors import GOOD_FIT, SampleMatcher, TensorMatch

_CHANCE_FIT = 0.12  # networks that were trained apart still learn a few similar filters
_CHANCE_SHARE_MOVED = 0.1  # of the matched weights
_IDENTICAL = 1 - 2e-7  # the cosine of a row with itself, in float32

Found: TypeAlias = TensorMatch | VectorMatch | list[Piece]
Matches: TypeAlias = dict[str, Found]
WholeMatches: TypeAlias = Mapping[str, TensorMatch]


def find_tensors(base: Tensors, suspect: Tensors, wanted: Shapes) -> Matches:
    """Say where the suspect keeps each wanted tensor. Those that it lacks are left out."""
    matcher = SampleMatcher(base, suspect, list(wanted))
    # A suspect with tensors of other names may keep the copy there, and decoys under these.
    if not suspect.has_names_beyond(base) and (plain := _match_plain_copy(matcher, wanted)):
        return plain

    nearest = matcher.by_content(base.shapes)
    good = {name: match for name, match in nearest.items() if match.fit >= GOOD_FIT}
    found: Matches = {name: good[name] for name in wanted if name in good}
    unused = _without_sources(suspect.shapes, good.values())

    pieces, orders = _match_channels(base, suspect, wanted, good, unused)
    found |= _prefer_whole_tensors(pieces, wanted, nearest)
    unused = _without_sources(unused, pieces.values())

    found |= _replace_decoys(base, suspect, wanted, good, unused)
    found |= _match_vectors(base, suspect, wanted, good, unused, orders)
    found |= _accept_weak_matches(wanted, found, nearest, unused)
    if found and not _channels_moved(pieces, good, base.shapes):
        found |= _match_rest_by_name(wanted, found, unused)
    return found


def _match_plain_copy(matcher: SampleMatcher, wanted: Shapes) -> Matches:
    """Match every wanted tensor under its own name, or none if any of them fits badly."""
    matches = matcher.by_name(wanted)
    well_matched = sum(match.fit >= GOOD_FIT for match in matches.values())
    return dict(matches) if well_matched == len(wanted) else {}


def _match_channels(
    base: Tensors, suspect: Tensors, wanted: Shapes, good: WholeMatches, unused: Shapes
) -> tuple[dict[str, list[Piece]], list[Order]]:
    """Search channel by channel for the tensors that have no `good` match as a whole."""
    targets = [name for name in base.shapes if name not in good]
    # A vector takes its order from some matrix. There is no telling which, so all are needed.
    needed = targets if _unmatched_vectors(wanted, good) else wanted
    return _search(base, suspect, targets, unused, set(needed))


def _prefer_whole_tensors(
    pieces: Mapping[str, list[Piece]], wanted: Shapes, nearest: WholeMatches
) -> Matches:
    """Use a tensor as it stands if none of its channels moved. That spares copying it."""
    found: Matches = {}
    for name in wanted.keys() & pieces.keys():
        piece, *others = pieces[name]
        same_source = name in nearest and nearest[name].source == piece.source.name
        as_it_stands = same_source and piece.unmoved and not others
        found[name] = nearest[name] if as_it_stands else pieces[name]
    return found


def _replace_decoys(
    base: Tensors, suspect: Tensors, wanted: Shapes, good: WholeMatches, unused: Shapes
) -> Matches:
    """A `good` match may be a decoy, with the real tensor permuted among the unused ones."""
    sizes = {math.prod(shape) for shape in unused.values() if not is_vector(shape)}
    doubtful = {name for name in wanted if name in good and math.prod(wanted[name]) in sizes}
    if not doubtful:
        return {}
    pieces, _ = _search(base, suspect, good, unused, doubtful)
    return {
        name: parts
        for name, parts in pieces.items()
        if name in wanted and _is_better(parts[0], good[name])
    }


def _is_better(piece: Piece, whole: TensorMatch) -> bool:
    """Whether `piece` is nearer to the base than `whole`. The base itself never wins: no mark."""
    cosine = np.median(piece.rows.cosines[piece.rows.order.known])
    to_beat = STRONG_COSINE if whole.equals_base else whole.fit
    return bool(to_beat < cosine < _IDENTICAL)


def _match_vectors(
    base: Tensors,
    suspect: Tensors,
    wanted: Shapes,
    good: WholeMatches,
    unused: Shapes,
    orders: list[Order],
) -> Matches:
    """Match scales and biases, trying on them the `orders` that were found in the matrices."""
    vectors = _unmatched_vectors(wanted, good)
    if not vectors:
        return {}
    # Unwanted vectors compete too, or a scale that has drifted would match its layer's bias.
    matches = match_vectors(base, suspect, _unmatched_vectors(base.shapes, good), unused, orders)
    return {name: matches[name] for name in vectors if name in matches}


def _accept_weak_matches(
    wanted: Shapes, found: Matches, nearest: WholeMatches, unused: Shapes
) -> Matches:
    """Give a matrix that is still missing its nearest tensor, if nothing else has used that."""
    return {
        name: match
        for name, match in nearest.items()
        if name in wanted and name not in found
        if match.source in unused and not is_vector(wanted[name])
    }


def _channels_moved(pieces: Mapping[str, list[Piece]], good: WholeMatches, shapes: Shapes) -> bool:
    """Whether one match is clearly permuted, or many are. Damage misplaces a few channels too."""
    matched, moved = sum(math.prod(shapes[name]) for name in good), 0.0
    for piece in chain.from_iterable(pieces.values()):
        orders = piece.rows.order, piece.columns.order
        if any(is_permuted(order, piece.fit) for order in orders):
            return True
        matched += piece.size
        moved += piece.size * max(order.share_reordered for order in orders)
    return moved > _CHANCE_SHARE_MOVED * matched


def _match_rest_by_name(wanted: Shapes, found: Matches, unused: Shapes) -> Matches:
    """Where no channel has moved, a tensor that drifted past recognition still has its name."""
    unused = _without_sources(unused, [m for m in found.values() if not isinstance(m, list)])
    return {
        name: TensorMatch(name)
        for name, shape in wanted.items()
        if name not in found and unused.get(name) == shape
    }


def pair_by_shape(suspect: Tensors, wanted: Shapes) -> Matches:
    """No weights matched. If the architecture is the base's, pair tensors by name or by shape."""
    same_name = [name for name, shape in wanted.items() if suspect.shape(name) == shape]
    total = sum(map(math.prod, wanted.values()))
    if sum(math.prod(wanted[name]) for name in same_name) > total / 2:
        return {name: TensorMatch(name) for name in same_name}
    by_shape = defaultdict(list)
    for name, shape in reversed(suspect.shapes.items()):
        by_shape[shape].append(name)
    found: Matches = {}
    for name, shape in wanted.items():
        if not by_shape[shape]:
            return {}
        found[name] = TensorMatch(by_shape[shape].pop())
    return found


def _search(
    base: Tensors,
    suspect: Tensors,
    targets: Iterable[str],
    sources: Iterable[str],
    needed: Collection[str],
) -> tuple[dict[str, list[Piece]], list[Order]]:
    """The pieces of each target, best first, and every order of channels that was found."""
    search = Search(base, suspect, targets, sources, needed)
    if search.missing:
        search.match_in_place(search.ours.views(), search.theirs.views())
        search.follow_orders()
        unmix_attention_heads(search)
        found_more = undo_stream_rotations(search)
        while search.match_without_known_axis():
            search.follow_orders()
            found_more = True
        found_more |= undo_stream_padding(search)
        if found_more:
            unmix_attention_heads(search)
    pieces = defaultdict(list)
    for piece in sorted(search.pieces, key=lambda piece: -piece.fit):
        if piece.fit > _CHANCE_FIT:
            pieces[piece.target.name].append(piece)
    return pieces, list(search.orders.values())


def sources_of(matches: Iterable[Found]) -> set[str]:
    sources: set[str] = set()
    for match in matches:
        if isinstance(match, list):
            sources.update(piece.source.name for piece in match)
        else:
            sources.add(match.source)
    return sources


def _without_sources(shapes: Shapes, matches: Iterable[Found]) -> Shapes:
    sources = sources_of(matches)
    return {name: shape for name, shape in shapes.items() if name not in sources}


def _unmatched_vectors(shapes: Shapes, good: WholeMatches) -> list[str]:
    return [name for name, shape in shapes.items() if name not in good and is_vector(shape)]
