"""The steps of a search that undo rotations: when to try one, and which results to keep.

The arithmetic is in `rotations.py` and `streams.py`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tracing.alignment.channels import STRONG_COSINE, ChannelMatch, sample_columns
from tracing.alignment.orders import Order
from tracing.alignment.pieces import Piece, load
from tracing.alignment.rotations import head_sizes, match_heads
from tracing.alignment.search import FAIR_FIT, MOST_FAILURES, POOR_FIT, Search
from tracing.alignment.streams import (
    PaddedStreamFit,
    RotatedStreamFit,
    StreamFit,
    share_unexplained,
)
from tracing.alignment.tensors import Floats
from tracing.alignment.views import MatrixView
from tracing.progress import track
from zkcred.arrays import Array

_MOST_FITS = 4
_MOST_UNEXPLAINED = 0.25  # two models that were trained apart on one vocabulary leave more
_MOST_PADDING = 4  # times the base's width; a fit costs the cube of the suspect's


def unmix_attention_heads(search: Search) -> None:
    """Explain badly matched rows as attention heads that were mixed within themselves."""
    # Both are keyed by the numbers of rows: matrices of one height have one size of head.
    known_sizes: dict[tuple[int, int], list[int]] = {}
    failures: Counter[tuple[int, int]] = Counter()

    def unmixed(piece: Piece) -> Piece | None:
        lengths = piece.rows.order.lengths
        if (piece.rows.cosines > STRONG_COSINE).sum() > 0.92 * min(lengths):
            return None
        if lengths not in known_sizes and failures[lengths] >= MOST_FAILURES:
            return None
        found = match_heads(
            load(search.base, piece.target),
            load(search.suspect, piece.source, piece.rotation),
            piece.columns.order,
            piece.rows,
            known_sizes.get(lengths) or head_sizes(lengths),
        )
        if found is None:
            failures[lengths] += 1
            return None
        rows, heads = found
        known_sizes[lengths] = [heads.size]
        return replace(piece, rows=rows, mixed_heads=heads)

    for piece in track([*search.pieces, *search.maybe_rotated], "Unmixing attention heads"):
        target = piece.target
        if target.name not in search.needed or target.kernel_size > 1 or piece.mixed_heads:
            continue
        if piece in search.pieces:
            better = unmixed(piece)
            if better is None and piece.rotation is None:
                better = unmixed(piece.transposed)
            if better:
                search.remove(piece)
                search.add(better)
        elif search.are_unmatched(target, piece.source) and (better := unmixed(piece)):
            search.add(better)


def undo_stream_rotations(search: Search) -> bool:
    """Try each pair that may differ by a rotated residual stream. Return whether any did."""
    pairs = filter(_can_fix_rotation, _many_columns_first(search.maybe_rotated))
    return _try_rotations(search, pairs, RotatedStreamFit)


def undo_stream_padding(search: Search) -> bool:
    """Do the same for a stream that has spare directions, which are empty or hold junk."""
    with _poor_matches_set_aside(search):
        if not search.missing:
            return False
        embeddings, others = (
            [pair for pair in pairs if _may_be_padded(search, pair)]
            for pairs in (_embedding_pairs(search), _many_columns_first(search.maybe_rotated))
        )
    # Apart, so that failures with the embedding do not use up the tries of the others.
    undone = _try_rotations(search, embeddings, PaddedStreamFit)
    return _try_rotations(search, others, PaddedStreamFit) or undone


def _many_columns_first(pairs: list[Piece]) -> list[Piece]:
    """Those fix a rotation best, and lose least mark to the fit."""
    return sorted(pairs, key=lambda pair: pair.target.size < 2 * pair.target.rows**2)


def _embedding_pairs(search: Search) -> Iterator[Piece]:
    """Pair the base's embedding with each matrix that is as long: junk can spoil its signature."""
    longest = max((max(shape) for shape in search.base.shapes.values() if shape), default=0)
    for target in filter(_is_embedding, search.ours.views(longest)[:1]):
        sources = [view for view in search.theirs.views() if view.columns >= longest]
        for source in sorted(sources, key=lambda view: view.columns):
            columns = ChannelMatch.assumed(Order.identity(target.columns, source.columns))
            if source.kernel_size == 1:
                yield Piece(target, source, ChannelMatch.empty(target.rows, source.rows), columns)


def _is_embedding(view: MatrixView) -> bool:
    """Whether its columns could be a vocabulary. An MLP seldom has as many."""
    return view.kernel_size == 1 and view.columns > 4 * view.rows


def _may_be_padded(search: Search, pair: Piece) -> bool:
    ours, theirs = pair.target.rows, pair.source.rows
    if not _has_enough_columns(pair) or not search.are_unmatched(pair.target, pair.source):
        return False
    if not ours <= theirs <= _MOST_PADDING * ours or pair.source.columns < pair.target.columns:
        return False
    matrices = load(search.base, pair.target), load(search.suspect, pair.source)
    if theirs == ours and not _has_large_mean(matrices[1]):
        return False
    return share_unexplained(*matrices, pair.columns.order) < _MOST_UNEXPLAINED


def _has_large_mean(matrix: Array) -> bool:
    """A LayerNorm subtracts the channels' mean, so that direction is spare without any padding."""
    sample = sample_columns(matrix, np.arange(matrix.shape[1]), 64).astype(np.float64)
    return bool((sample.mean(axis=0) ** 2).mean() > 0.1 * (sample**2).mean())


def _try_rotations(
    search: Search, pairs: Iterable[Piece], new_fit: Callable[[], StreamFit]
) -> bool:
    undone, failures = False, 0
    for pair in pairs:
        with _poor_matches_set_aside(search):
            if search.missing and search.are_unmatched(pair.target, pair.source):
                if _undo_rotation(search, pair, new_fit()):
                    undone = True
                else:
                    failures += 1
        if failures == MOST_FAILURES:
            break
    return undone


@contextmanager
def _poor_matches_set_aside(search: Search) -> Iterator[None]:
    """They may be chance matches of rotated matrices. Those that nothing replaces come back."""
    poor = [piece for piece in search.pieces if piece.fit < POOR_FIT and piece.rotation is None]
    for piece in poor:
        search.remove(piece)
    yield
    for piece in poor:
        if search.are_unmatched(piece.target, piece.source):
            search.add(piece)


def _can_fix_rotation(pair: Piece) -> bool:
    # A rotated stream may also have been cut short, as SliceGPT does.
    same_stream = pair.target.rows / 2 < pair.source.rows <= pair.target.rows
    return same_stream and _has_enough_columns(pair)


def _has_enough_columns(pair: Piece) -> bool:
    # Few columns leave most of a rotation free, and the fit costs the cube of the rows.
    return 2 * pair.target.size >= pair.target.rows**2 and pair.rotation is None


def _undo_rotation(search: Search, pair: Piece, stream: StreamFit) -> bool:
    """Fit a rotation to `pair`, and keep the matches under it if it explains another tensor too.

    A rotation always explains much of the pair that it was fitted to, so only others are evidence.
    While it improves, it is fitted again to all that it matched. A failure leaves no piece behind.
    """
    matrices = load(search.base, pair.target), load(search.suspect, pair.source)
    stream.add(*matrices, pair.columns.order)
    maybe_rotated, last_fit = search.maybe_rotated, 0.0
    for attempt in range(1, _MOST_FITS + 1):
        search.maybe_rotated = list(maybe_rotated)  # forget what the last attempt added
        new = _match_rotated(search, stream.rotation())
        others = [piece for piece in new if piece.target.name != pair.target.name]
        fit = sum(piece.fit for piece in others)
        final = attempt == _MOST_FITS or fit <= 1.1 * last_fit or fit > 0.8 * len(others)
        if final and any(_confirms(piece, pair) for piece in others):
            return True
        for piece in new:
            search.remove(piece)
        if final:
            break
        last_fit = fit
        for piece in others:
            flipped = piece.transposed  # so that the stream is its rows, as it is the pair's
            matrices = load(search.base, flipped.target), load(search.suspect, flipped.source)
            stream.add(*matrices, flipped.columns.order)
    search.maybe_rotated = maybe_rotated
    return False


def _confirms(piece: Piece, pair: Piece) -> bool:
    # A wider model that was trained apart embeds one vocabulary alike, in its output layer too.
    wider = pair.source.rows > pair.target.rows
    same_vocabulary = _is_embedding(pair.target) and piece.target.rows == pair.target.columns
    return piece.fit >= FAIR_FIT and not (wider and same_vocabulary)


def _match_rotated(search: Search, rotation: Floats) -> list[Piece]:
    """Match the views whose columns are the stream, under `rotation`. Return the new pieces."""
    before = set(search.pieces)
    their_width, our_width = rotation.shape
    ours = [view for view in search.ours.views(our_width) if view.kernel_size == 1]
    theirs = [view for view in search.theirs.views(their_width) if view.kernel_size == 1]
    search.match_in_place(ours, theirs, rotation)
    return [piece for piece in search.pieces if piece not in before]
