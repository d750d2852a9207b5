"""The steps of a search that undo rotations: when to try one, and which results to keep.

The arithmetic is in `rotations.py`.
"""

from collections import Counter
from dataclasses import replace

from tracing.alignment.channels import STRONG_COSINE
from tracing.alignment.pieces import Piece, load
from tracing.alignment.rotations import cross_products, head_sizes, match_heads, nearest_rotation
from tracing.alignment.search import FAIR_FIT, MOST_FAILURES, POOR_FIT, Search
from tracing.alignment.tensors import Floats
from tracing.progress import track

_MOST_FITS = 4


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
    # Those with many columns come first: they fix a rotation best, and lose least mark to the fit.
    pairs = sorted(search.maybe_rotated, key=lambda p: p.target.size < 2 * p.target.rows**2)
    undone, failures = False, 0
    for pair in filter(_can_fix_rotation, pairs):
        # Poor matches may be chance matches of rotated matrices, so they make way for the attempt.
        poor = [piece for piece in search.pieces if piece.fit < POOR_FIT and piece.rotation is None]
        for piece in poor:
            search.remove(piece)
        if search.missing and search.are_unmatched(pair.target, pair.source):
            if _undo_rotation(search, pair):
                undone = True
            else:
                failures += 1
        for piece in poor:
            if search.are_unmatched(piece.target, piece.source):
                search.add(piece)
        if failures == MOST_FAILURES:
            break
    return undone


def _can_fix_rotation(pair: Piece) -> bool:
    # A rotated stream may also have been cut short, as SliceGPT does.
    same_stream = pair.target.rows / 2 < pair.source.rows <= pair.target.rows
    # Few columns leave most of a rotation free, and the fit costs the cube of the rows.
    enough_columns = 2 * pair.target.size >= pair.target.rows**2
    return same_stream and enough_columns and pair.rotation is None


def _undo_rotation(search: Search, pair: Piece) -> bool:
    """Fit a rotation to `pair`, and keep the matches under it if it explains another tensor too.

    A rotation always explains much of the pair that it was fitted to, so only others are evidence.
    While it improves, it is fitted again to all that it matched. A failure leaves no piece behind.
    """
    matrices = load(search.base, pair.target), load(search.suspect, pair.source)
    products = cross_products(*matrices, pair.columns.order)
    maybe_rotated, last_fit = search.maybe_rotated, 0.0
    for attempt in range(1, _MOST_FITS + 1):
        search.maybe_rotated = list(maybe_rotated)  # forget what the last attempt added
        new = _match_rotated(search, nearest_rotation(products))
        others = [piece for piece in new if piece.target.name != pair.target.name]
        fit = sum(piece.fit for piece in others)
        final = attempt == _MOST_FITS or fit <= 1.1 * last_fit or fit > 0.8 * len(others)
        if final and any(piece.fit >= FAIR_FIT for piece in others):
            return True
        for piece in new:
            search.remove(piece)
        if final:
            break
        last_fit = fit
        for piece in others:
            flipped = piece.transposed  # so that the stream is its rows, as it is the pair's
            matrices = load(search.base, flipped.target), load(search.suspect, flipped.source)
            products += cross_products(*matrices, flipped.columns.order)
    search.maybe_rotated = maybe_rotated
    return False


def _match_rotated(search: Search, rotation: Floats) -> list[Piece]:
    """Match the views whose columns are the stream, under `rotation`. Return the new pieces."""
    before = set(search.pieces)
    their_width, our_width = rotation.shape
    ours = [view for view in search.ours.views(our_width) if view.kernel_size == 1]
    theirs = [view for view in search.theirs.views(their_width) if view.kernel_size == 1]
    search.match_in_place(ours, theirs, rotation)
    return [piece for piece in search.pieces if piece not in before]
