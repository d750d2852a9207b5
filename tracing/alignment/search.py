"""Find the base's matrices in a suspect whose channels were permuted, with no graph and no names.

Some axis is nearly always left in order: an image's colours, a vocabulary, positions. A matrix with
that axis as its columns reveals the order of its rows. That is the order of the next layer's
columns, and so on through the model.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tracing.alignment import signatures
from tracing.alignment.channels import ChannelMatch, match_both_axes, match_rows
from tracing.alignment.invariants import SHORTEST_AXIS, guess_column_order, invariants
from tracing.alignment.orders import Order
from tracing.alignment.pieces import Piece, load
from tracing.alignment.signatures import ViewPair
from tracing.alignment.tensors import Floats, Tensors
from tracing.alignment.unmatched import UnmatchedViews
from tracing.alignment.views import MatrixView, base_views, suspect_views
from tracing.progress import track

FAIR_FIT = 0.5
POOR_FIT = 0.3  # a rotation of 16 channels or more leaves less than this
MOST_FAILURES = 3  # after which a costly step is not tried again
_VOCABULARY = 20_000  # an axis this long is too costly to solve just for its order


class Search:
    """A search of the suspect's tensors `sources` for the base's tensors `targets`.

    `match_in_place` and `match_without_known_axis` find first pieces, and `follow_orders` goes on
    from those. Each stops once the `needed` targets are found; the others only supply orders.
    """

    def __init__(
        self,
        base: Tensors,
        suspect: Tensors,
        targets: Iterable[str],
        sources: Iterable[str],
        needed: Collection[str],
    ) -> None:
        self.base, self.suspect, self.needed = base, suspect, needed
        ours = [view for name in targets for view in base_views(name, base.shapes[name])]
        # Of two tied tensors, the needed one must be the first to claim their single copy.
        ours.sort(key=lambda view: view.name not in needed)
        kernel_sizes = {view.kernel_size for view in ours}
        lengths = {length for shape in base.shapes.values() for length in shape}
        theirs = [
            view
            for name in sources
            for view in suspect_views(name, suspect.shapes[name], kernel_sizes, lengths)
        ]
        self.ours = UnmatchedViews(ours, base.shapes)
        self.theirs = UnmatchedViews(theirs, suspect.shapes)
        self.missing = sum(view.name in needed for view in ours)  # needed, and still unmatched
        self.pieces: dict[Piece, None] = {}  # a set that keeps its order
        self.orders: dict[tuple[int, bytes], Order] = {}  # each one in which a channel moved
        self.maybe_rotated: list[Piece] = []  # the signatures agree, but the rows do not pair off

        self._orders_to_follow: deque[Order] = deque()
        self._orders_to_flatten: deque[Order] = deque()  # a convolution may feed a dense layer
        self._postponed: list[Piece] = []  # a neighbouring layer's order may yet complete these
        self._signatures_left = 10 * len(ours) + 500  # real networks need far fewer
        # For `match_without_known_axis`. A view's second try comes when fewer rivals are left.
        self._untried = deque(sorted(ours, key=lambda view: view.size) * 2)
        self._failures_in_a_row = 0
        self._profiles: dict[tuple[int, int, int], tuple[list[MatrixView], Floats]] = {}

    def match_in_place(
        self,
        ours: Sequence[MatrixView],
        theirs: Sequence[MatrixView],
        rotation: Floats | None = None,
    ) -> None:
        """Match views whose columns are in order, though some may be cut off or appended.

        With a `rotation`, the suspect's columns are rotated by it first.
        """
        for width in sorted({min(view.columns, signatures.WIDTH) for view in ours}):
            targets = [view for view in ours if min(view.columns, signatures.WIDTH) == width]
            sources = [view for view in theirs if min(view.columns, signatures.WIDTH) == width]
            pairs = self._likely_pairs(targets, sources, Order.identity(width, width), rotation)
            self._try_pairs(pairs, None, rotation)

    def follow_orders(self) -> None:
        """Try each order that was found as the order of the unmatched views' columns.

        Then accept the postponed pieces for which nothing better has turned up.
        """
        while self.missing and (self._orders_to_follow or self._orders_to_flatten):
            if not self._orders_to_follow:
                self._orders_to_follow.extend(self._flattenings(self._orders_to_flatten.popleft()))
            # Along a chain of equal layers, trying every order on every view is quadratic.
            elif self._signatures_left > 0 or not self.match_without_known_axis():
                order = self._orders_to_follow.popleft()
                targets = self.ours.views(len(order.places))
                sources = self.theirs.views(order.length)
                self._try_pairs(self._likely_pairs(targets, sources, order), order)
        for piece in sorted(self._postponed, key=lambda piece: -piece.paired_weights):
            if self.are_unmatched(piece.target, piece.source):
                self.add(piece)
        self._postponed.clear()

    def match_without_known_axis(self) -> bool:
        """Match one more view, the smallest first, by its invariants. Return whether one was."""
        while self.missing and self._untried and self._failures_in_a_row < MOST_FAILURES:
            target = self._untried.popleft()
            if target not in self.ours or min(target.rows, target.columns) < SHORTEST_AXIS:
                continue
            sources, profiles = self._profiles_of_same_shape(target)
            if not any(source in self.theirs for source in sources):
                continue
            ours = invariants(load(self.base, target))
            ranks = np.argsort(np.abs(profiles - ours.profile).sum(axis=1), kind="stable")
            nearest = [sources[rank] for rank in ranks if sources[rank] in self.theirs]
            for source in nearest[:2]:
                columns = guess_column_order(ours, invariants(load(self.suspect, source)))
                if self._try_pair(target, source, columns):
                    self._failures_in_a_row = 0
                    return True
            self._failures_in_a_row += 1
        return False

    def are_unmatched(self, target: MatrixView, source: MatrixView) -> bool:
        return target in self.ours and source in self.theirs

    def add(self, piece: Piece) -> None:
        """Accept a piece, and queue those of its orders that are new."""
        self.pieces[piece] = None
        self._count_matched(piece, piece.size)
        self._queue_orders(piece)

    def _queue_orders(self, piece: Piece) -> None:
        for order in (piece.rows.order, piece.columns.order):
            key = order.length, order.places.tobytes()
            if not order.in_place and key not in self.orders:
                self.orders[key] = order
                self._orders_to_follow.append(order)
                if piece.target.kernel_size > 1:
                    self._orders_to_flatten.append(order)

    def remove(self, piece: Piece) -> None:
        del self.pieces[piece]
        self._count_matched(piece, -piece.size)

    def _count_matched(self, piece: Piece, weights: int) -> None:
        was_unmatched = piece.target in self.ours
        self.ours.count_matched(piece.target, weights)
        self.theirs.count_matched(piece.source, weights)
        if piece.target.name in self.needed:
            self.missing += int(piece.target in self.ours) - int(was_unmatched)

    def _likely_pairs(
        self,
        ours: Sequence[MatrixView],
        theirs: Sequence[MatrixView],
        columns: Order,
        rotation: Floats | None = None,
    ) -> list[ViewPair]:
        """The unmatched views whose signatures agree on the known `columns`, best first."""
        ours = [view for view in ours if view in self.ours and self._worth_solving(view, view.rows)]
        most_rows = max([_VOCABULARY, *(4 * view.rows for view in ours)])
        theirs = [view for view in theirs if view in self.theirs and view.rows < most_rows]
        if rotation is not None:
            rotation = rotation[:, : signatures.WIDTH]  # a signature needs no more columns
        pairs: list[ViewPair] = []
        for size in sorted({v.kernel_size for v in ours} & {v.kernel_size for v in theirs}):
            targets = {
                view: signatures.signature(load(self.base, view), columns.known)
                for view in ours
                if view.kernel_size == size
            }
            sources = {
                view: signatures.signature(load(self.suspect, view, rotation), columns.known_places)
                for view in theirs
                if view.kernel_size == size
            }
            self._signatures_left -= len(targets) + len(sources)
            pairs += signatures.agreeing_pairs(targets, sources)
        return sorted(pairs, key=lambda pair: -round(pair.score, 5))

    def _try_pairs(
        self, pairs: list[ViewPair], order: Order | None, rotation: Floats | None = None
    ) -> None:
        """Try pairs in turn, with their columns in `order` or, if that is None, in place."""
        failures: Counter[MatrixView] = Counter()
        for target, source, _, unbalanced_score in track(pairs, "Aligning channels"):
            given_up = failures[target] >= MOST_FAILURES
            if not self.missing or given_up or not self.are_unmatched(target, source):
                continue
            width = source.columns if rotation is None else rotation.shape[1]
            columns = order or Order.identity(target.columns, width)
            piece = self._try_pair(target, source, columns, rotation)
            poor = piece is None or piece.fit < POOR_FIT
            if poor and unbalanced_score > FAIR_FIT and not failures[target]:
                axes = ChannelMatch.empty(target.rows, source.rows), ChannelMatch.assumed(columns)
                self.maybe_rotated.append(Piece(target, source, *axes, rotation))
            if piece is None:
                failures[target] += 1

    def _try_pair(
        self, target: MatrixView, source: MatrixView, columns: Order, rotation: Floats | None = None
    ) -> Piece | None:
        """If the channels of two views match, accept or postpone the piece, and return it."""
        matrices = load(self.base, target), load(self.suspect, source, rotation)
        if rotation is None and self._worth_solving(target, target.columns):
            axes = match_both_axes(*matrices, columns)
        else:
            rows = match_rows(*matrices, columns)
            axes = None if rows is None else (rows, ChannelMatch.assumed(columns))
        if axes is None:
            return None
        piece = Piece(target, source, *axes, rotation)
        if rotation is None and piece.lacks_short_channels:
            self._queue_orders(piece)
            self._postponed.append(piece)
        else:
            self.add(piece)
        return piece

    def _worth_solving(self, view: MatrixView, axis_length: int) -> bool:
        return axis_length < _VOCABULARY or view.name in self.needed

    def _flattenings(self, order: Order) -> list[Order]:
        """The orders that a dense layer's inputs could have, if it reads these channels flat."""
        ours, theirs = order.lengths
        widths = {view.columns for view in self.ours.views() if view.kernel_size == 1}
        return [
            order.flattened(width // ours)
            for width in sorted(widths)
            if width > ours and width % ours == 0 and self.theirs.views(width // ours * theirs)
        ]

    def _profiles_of_same_shape(self, target: MatrixView) -> tuple[list[MatrixView], Floats]:
        """The suspect's views of the target's shape, and their profiles, worked out once."""
        if target.shape not in self._profiles:
            as_wide = self.theirs.views(target.columns)
            views = [view for view in as_wide if view.shape == target.shape]
            profiles = [
                invariants(load(self.suspect, view)).profile
                for view in track(views, "Comparing tensors")
            ]
            self._profiles[target.shape] = views, np.array(profiles)
        return self._profiles[target.shape]
