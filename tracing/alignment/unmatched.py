"""Which of a model's matrices a search has not matched yet."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from tracing.alignment.tensors import Shapes
from tracing.alignment.views import MatrixView


class UnmatchedViews:
    """Holds each view and its transpose until matches account for all of its weights."""

    def __init__(self, views: Iterable[MatrixView], shapes: Shapes) -> None:
        self._all = list(views)
        self._shapes = shapes
        self._matched: Counter[MatrixView | str] = Counter()  # weights, by view and by tensor
        self._by_name = defaultdict(list)
        self._by_columns: dict[int, dict[MatrixView, None]] = defaultdict(dict)
        for view in self._all:
            self._by_name[view.name].append(view)
            self._update(view)

    def __contains__(self, view: MatrixView) -> bool:
        return view in self._by_columns[view.columns]

    def views(self, columns: int | None = None) -> list[MatrixView]:
        """The unmatched views and their transposes; only those of `columns` columns, if given."""
        if columns is not None:
            return list(self._by_columns[columns])
        return [each for view in self._all if view in self for each in (view, view.transposed)]

    def count_matched(self, view: MatrixView, weights: int) -> None:
        """Count this many weights of a view as matched. A negative number takes that back."""
        self._matched[view.name] += weights
        self._matched[view.untransposed] += weights
        for other in self._by_name[view.name]:
            self._update(other)

    def _update(self, view: MatrixView) -> None:
        # A tensor may have several views, and each of its weights can be matched only once.
        weights_left = self._matched[view.name] < math.prod(self._shapes[view.name])
        for each in (view, view.transposed):
            if weights_left and self._matched[view] < view.size:
                self._by_columns[each.columns][each] = None
            else:
                self._by_columns[each.columns].pop(each, None)
