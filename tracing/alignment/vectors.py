"""Match scales and biases, which cannot be ordered by themselves, by the matrices' orders."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from tracing.alignment.channels import deviations
from tracing.alignment.orders import Order
from tracing.alignment.tensors import Floats, Shape, Tensors, finite, is_vector, standardised
from zkcred.arrays import Array


class VectorMatch(NamedTuple):
    source: str
    order: Order
    fit: float  # its correlation with the base's vector

    def arrange(self, tensor: Array, shape: Shape) -> Array:
        if self.order.is_identity:
            return tensor.reshape(shape)
        picked = tensor.reshape(-1)[self.order.places].astype(np.float32)
        return np.where(self.order.places < 0, np.float32("nan"), picked).reshape(shape)


def match_vectors(
    base: Tensors,
    suspect: Tensors,
    names: Collection[str],
    sources: Collection[str],
    orders: Iterable[Order],
) -> dict[str, VectorMatch]:
    """Give each vector the source and order that correlate best with it, each source once."""
    ours = _by_length(base, names)
    theirs = _by_length(suspect, [name for name in sources if is_vector(suspect.shapes[name])])
    candidates = []
    for order in [*(Order.identity(length, length) for length in ours), *orders]:
        if len(order.places) in ours and order.length in theirs:
            (targets, x), (others, y) = ours[len(order.places)], theirs[order.length]
            fits = standardised(x[:, order.known]) @ standardised(y[:, order.known_places]).T
            scores = deviations(fits, len(order.known))
            # A name is no proof, but it lowers what the numbers have to show.
            scores += 3 * (np.array(targets)[:, None] == np.array(others))
            for i, j in zip(*np.nonzero((scores > 5) & (fits > 0.3)), strict=True):
                match = VectorMatch(others[j], order, float(fits[i, j]))
                candidates.append((float(scores[i, j]), targets[i], match))
    found: dict[str, VectorMatch] = {}
    taken = set()
    for _, name, match in sorted(candidates, key=lambda entry: -entry[0]):
        if name not in found and match.source not in taken:
            found[name] = match
            taken.add(match.source)
    return found


def _by_length(model: Tensors, names: Iterable[str]) -> dict[int, tuple[list[str], Floats]]:
    groups = defaultdict(list)
    for name in names:
        groups[max(model.shapes[name])].append(name)
    return {
        length: (group, np.stack([finite(model.fetch(name).reshape(-1)) for name in group]))
        for length, group in groups.items()
    }
