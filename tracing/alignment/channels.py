"""Given the order of a matrix's columns, find that of its rows, and the other way round.

Rows are compared by cosine on a sample of columns, after balancing, so no scale or sign of a row
or column matters. A row is matched only if one candidate stands out, since a channel that was
removed has no partner; that also spares an assignment solver.

Throughout, x holds the base's sampled rows and y the suspect's, and `places[i]` is the row of y
that is the partner of row i of x, or -1. A margin is by how many standard deviations of chance a
partner must beat the runner-up.
"""

import math
from dataclasses import dataclass

import numpy as np

from tracing.alignment.orders import Order
from tracing.alignment.tensors import Floats, Indices, balanced, finite, standardised, unit
from zkcred.arrays import Array

STRONG_COSINE = 0.8
_NARROW, _WIDE = 128, 768  # columns: most rows are paired on few, and the rest on more
SHORT_CHANNEL = 32  # numbers; fewer identify a channel only if it has hardly changed
_ANCHORS = 48  # matched rows from which the columns' scales and signs are worked out
_CHUNK = 1 << 22  # cosines held at once


@dataclass(frozen=True)
class ChannelMatch:
    order: Order
    cosines: Floats  # of each of the base's rows with its partner; zero where it has none

    @classmethod
    def empty(cls, base_length: int, length: int) -> "ChannelMatch":
        return cls(Order(np.full(base_length, -1), length), np.zeros(base_length, np.float32))

    @classmethod
    def assumed(cls, order: Order) -> "ChannelMatch":
        """An order that was found in another matrix, and is not checked in this one."""
        return cls(order, (order.places >= 0).astype(np.float32))

    @property
    def fit(self) -> float:
        """The share of the smaller matrix's variance that the match explains."""
        return float(self.cosines @ self.cosines) / min(self.order.lengths)


def sample_columns(matrix: Array, channels: Indices, width: int) -> Floats:
    """Up to `width` numbers of each row, spread over `channels` and the kernel's positions."""
    kernel_size = matrix.shape[2]
    steps = np.arange(min(width, len(channels) * kernel_size))
    return finite(matrix[:, channels[steps * len(channels) // len(steps)], steps % kernel_size])


def match_both_axes(
    base: Array, suspect: Array, columns: Order
) -> tuple[ChannelMatch, ChannelMatch] | None:
    """Match rows and columns in turn, from a partly right order of the columns."""
    found = None
    for _ in range(4):
        rows = match_rows(base, suspect, columns)
        if rows is None:
            break
        across = match_rows(base.swapaxes(0, 1), suspect.swapaxes(0, 1), rows.order, columns)
        # A column of a few numbers, as in an output layer, is lost to a change that its rows
        # survive. Such columns may add to the order that found the rows, but never take from it.
        short_columns = len(base) * base.shape[2] < SHORT_CHANNEL
        if across is None or (short_columns and len(across.order.known) < len(columns.known)):
            return rows, ChannelMatch.assumed(columns)
        found = rows, across
        well_founded = 4 * len(columns.known) > len(across.order.known)
        if well_founded and columns.agreement(across.order) > 0.95:
            break
        columns = across.order
    return found


def match_rows(
    base: Array, suspect: Array, columns: Order, hint: Order | None = None
) -> ChannelMatch | None:
    """Find each row of `base` in `suspect`, or return None if too few rows pair off.

    `columns` is the order of the columns. `hint` says where to look first; by default, in place.
    """
    hint = hint or Order.identity(len(base), len(suspect))
    possible = min(len(base), len(suspect))
    enough = max(2, possible // 8)
    x = _sampled_rows(base, columns.known, _NARROW)
    y = _sampled_rows(suspect, columns.known_places, _NARROW)

    places = _confirm_hint(x, y, hint)
    _pair_rest(x, y, places, margin=2)
    if _paired(places) < possible / 2:
        # Magnitudes are noisier, but do not depend on the signs of the columns.
        _pair_rest(standardised(np.abs(x)), standardised(np.abs(y)), places, margin=2)
    if _paired(places) < min(enough, 4):
        return None
    cosines = _pair_rest_with_signs(x, y, places, margins=(2,))
    if _paired(places) < possible:
        # Once the matrices are known to be related, a row need only beat chance.
        margins = (2, 0, 0) if _paired(places) >= enough else (2,)
        _pair_rest_on_more_columns(base, suspect, columns, places, cosines, margins)
    if _paired(places) < enough:
        return None

    order = Order(places, len(suspect))
    if order.agreement(hint) > 0.9:
        # The hint holds, so it also outweighs a poor match, as among dead channels.
        doubtful = (places != hint.places) & (hint.places >= 0) & (cosines < STRONG_COSINE)
        order = Order(np.where(doubtful, -1, places), len(suspect)).completed_by(hint)
    return ChannelMatch(order, cosines)


def _paired(places: Indices) -> int:
    return int(np.count_nonzero(places >= 0))


def _confirm_hint(x: Floats, y: Floats, hint: Order) -> Indices:
    """The places of `hint` that the rows confirm. This spares a search of every pair."""
    places = np.full(len(x), -1)
    rows = hint.known
    ours, theirs = x[rows], y[hint.places[rows]]
    cosines = _cosines(ours, theirs)
    least = 0.95
    if len(rows) > 4 * _ANCHORS and np.median(cosines) < least:
        # Noise or negated columns may hide a good hint. Test it by a full search for a few rows.
        step = len(rows) // _ANCHORS
        signs = _column_signs(ours[::step], theirs[::step])
        i, j = _pairs(ours[1::step] * signs, y, margin=2)
        if len(i) > _ANCHORS // 2 and (hint.places[rows[1::step][i]] == j).all():
            cosines = _cosines(ours * signs, theirs)
            least = 0.6 * float(np.median(cosines))
    places[rows[cosines > least]] = hint.places[rows[cosines > least]]
    return places


def _pair_rest(x: Floats, y: Floats, places: Indices, margin: float) -> None:
    """Pair off the rows of x and y that have no partner yet, filling in `places`."""
    vacant = np.ones(len(y), bool)
    vacant[places[places >= 0]] = False
    ours, theirs = np.flatnonzero(places < 0), np.flatnonzero(vacant)
    if len(ours) and len(theirs):
        i, j = _pairs(x[ours], y[theirs], margin)
        places[ours[i]] = theirs[j]


def _pair_rest_with_signs(
    x: Floats, y: Floats, places: Indices, margins: tuple[int, ...]
) -> Floats:
    """Take the columns' signs from the paired rows, pair more rows, and return all cosines."""
    anchors = np.flatnonzero(places >= 0)
    anchors = anchors[:: max(1, len(anchors) // _ANCHORS)]
    x = x * _column_signs(x[anchors], y[places[anchors]])
    cosines = _cosines(x, y[places])
    places[cosines < 0.6 * np.median(cosines[anchors])] = -1  # misled by magnitudes, perhaps
    for margin in margins:
        _pair_rest(x, y, places, margin)
    return np.where(places < 0, np.float32(0), _cosines(x, y[places]))


def _pair_rest_on_more_columns(
    base: Array,
    suspect: Array,
    columns: Order,
    places: Indices,
    cosines: Floats,
    margins: tuple[int, ...],
) -> None:
    """Compare the unpaired rows again, beside the best pairs. Updates `places` and `cosines`."""
    anchors = np.argsort(-cosines, kind="stable")[: min(_ANCHORS, _paired(places))]
    ours = np.union1d(np.flatnonzero(places < 0), anchors)
    theirs = np.union1d(np.setdiff1d(np.arange(len(suspect)), places), places[anchors])
    x = _sampled_rows(base[ours], columns.known, _WIDE)
    y = _sampled_rows(suspect[theirs], columns.known_places, _WIDE)
    places_in_y = np.where(places[ours] < 0, -1, np.searchsorted(theirs, places[ours]))
    cosines[ours] = _pair_rest_with_signs(x, y, places_in_y, margins)
    places[ours] = np.where(places_in_y < 0, -1, theirs[places_in_y])


def _sampled_rows(matrix: Array, channels: Indices, width: int) -> Floats:
    return unit(balanced(sample_columns(matrix, channels, width)))


def _cosines(x: Floats, y: Floats) -> Floats:
    cosines: Floats = np.abs(np.einsum("ij,ij->i", x, y))
    return cosines


def _column_signs(x: Floats, y: Floats) -> Floats:
    """The signs in y = rows * x * columns, by power iteration on the products."""
    products = x * y
    columns = products[np.abs(products).sum(axis=1).argmax()]
    for _ in range(3):
        columns = np.sign(products @ columns) @ products
    return np.where(columns < 0, np.float32(-1), np.float32(1))


def _pairs(x: Floats, y: Floats, margin: float) -> tuple[Indices, Indices]:
    """Pair rows whose cosine beats chance, and the runner-up by `margin` deviations."""
    if len(x) > len(y):
        return _pairs(y, x, margin)[::-1]
    # If a few rows find no partners, the others will not either.
    if margin and len(x) > 128 and len(_pairs(x[:: len(x) // 32], y, margin)[0]) < 2:
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    best = np.empty(len(x), np.intp)
    first, second = np.empty((2, len(x)))
    step = max(1, _CHUNK // len(y))
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        cosines = x[part] @ y.T
        np.abs(cosines, out=cosines)
        best[part] = cosines.argmax(axis=1)
        winners = np.arange(len(cosines)), best[part]
        first[part] = cosines[winners]
        cosines[winners] = 0
        second[part] = cosines.max(axis=1)
    first, second = (deviations(cosine, x.shape[1]) for cosine in (first, second))
    chance = math.sqrt(2 * math.log(len(y))) + 2
    # An exact duplicate is no rival: widened layers and shared attention heads have them.
    clear = (first - second >= margin) | (second > 30)
    ranked = np.argsort(-first, kind="stable")
    ranked = ranked[((first > chance) & clear)[ranked]]
    kept = ranked[np.unique(best[ranked], return_index=True)[1]]
    return kept, best[kept]


def deviations(correlations: Array, samples: int) -> Array:
    """Fisher's z: correlations of `samples` numbers, in standard deviations of chance."""
    z: Array = np.arctanh(np.clip(correlations, -0.99999, 0.99999)) * math.sqrt(max(samples - 3, 0))
    return z
