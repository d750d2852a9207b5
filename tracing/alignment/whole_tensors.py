"""Match whole tensors whose numbers are still in order, from a few hundred samples of each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np
from blake3 import blake3

from tracing.alignment.tensors import Floats, Shape, Shapes, Tensors, finite, squeezed, unit
from tracing.derivation import keystream
from zkcred.arrays import Array

SAMPLES = 256
# A tensor that fits this well has under a twentieth of its weights out of place.
GOOD_FIT = 0.95
# Unrelated samples correlate with a deviation of 1/16, and there may be millions of pairs.
_WEAK_FIT = 0.4


@dataclass(frozen=True)
class TensorMatch:
    """A suspect's tensor that becomes the base's once its axes are reordered and reshaped."""

    source: str
    axes: Shape | None = None  # None if they are in order already
    fit: float = 0.0  # the correlation of its samples with the base's
    equals_base: bool = False  # at the sampled positions

    def arrange(self, tensor: Array, shape: Shape) -> Array:
        tensor = _transposed(tensor, self.axes)
        return tensor if tensor.shape == shape else tensor.reshape(shape)


class SampleMatcher:
    """Compares the base with a suspect at positions that only a holder of the base can know.

    With public positions, a decoy could be right at just those.
    """

    def __init__(self, base: Tensors, suspect: Tensors, names: Sequence[str]) -> None:
        self._base, self._suspect, self._names = base, suspect, names

    @cached_property
    def _fractions(self) -> Array:
        secret = blake3()
        for name in self._names[:: max(1, len(self._names) // 4)]:
            tensor = self._base.fetch(name)
            secret.update(tensor.flat[:SAMPLES].astype("<f4").tobytes())
        return np.sort(keystream(secret.digest(), 4 * SAMPLES).view("<u4") / 2**32)

    def _sample(self, tensor: Array) -> Floats:
        positions = (self._fractions * tensor.size).astype(np.intp)
        if tensor.flags.c_contiguous:
            return finite(tensor.reshape(-1)[positions])
        return finite(tensor.flat[positions])

    def by_name(self, shapes: Shapes) -> dict[str, TensorMatch]:
        """Compare each tensor with the suspect's of that name and shape, however badly they fit."""
        names = [name for name, shape in shapes.items() if self._suspect.shape(name) == shape]
        if not names:
            return {}
        ours = np.stack([self._sample(self._base.fetch(name)) for name in names])
        theirs = np.stack([self._sample(self._suspect.fetch(name)) for name in names])
        fits = np.einsum("ij,ij->i", _clipped(ours), _clipped(theirs))
        equal = (ours == theirs).all(axis=1)
        return {
            name: TensorMatch(name, None, 1.0 if same else float(fit), bool(same))
            for name, fit, same in zip(names, fits, equal, strict=True)
        }

    def by_content(self, shapes: Shapes) -> dict[str, TensorMatch]:
        """Find the nearest tensor of each one's size, in any layout, where there is a near one."""
        wanted = defaultdict(list)
        for name, shape in shapes.items():
            wanted[math.prod(shape)].append(name)
        layouts = {squeezed(shape) for shape in shapes.values()}
        candidates = defaultdict(list)
        for source, shape in self._suspect.shapes.items():
            if math.prod(shape) in wanted:
                for axes in _axis_orders(squeezed(shape), layouts):
                    sample = self._sample(_transposed(self._suspect.fetch(source), axes))
                    candidates[math.prod(shape)].append((source, axes, sample))

        found = {}
        for size, options in candidates.items():
            theirs = np.stack([sample for *_, sample in options])
            clipped = _clipped(theirs)
            index_of = {source: i for i, (source, axes, _) in enumerate(options) if axes is None}
            for start in range(0, len(wanted[size]), 256):
                names = wanted[size][start : start + 256]
                ours = np.stack([self._sample(self._base.fetch(name)) for name in names])
                for name, sample, fits in zip(names, ours, _clipped(ours) @ clipped.T, strict=True):
                    best, equal = _choose(fits, sample, theirs, index_of.get(name))
                    if fits[best] >= (_WEAK_FIT if size > 4 * SAMPLES else GOOD_FIT):
                        found[name] = TensorMatch(*options[best][:2], float(fits[best]), equal)
        return found


def _choose(fits: Floats, ours: Floats, theirs: Floats, same_name: int | None) -> tuple[int, bool]:
    """The best fit, and whether it equals the base. One that does has no mark, so it ranks low."""
    exact = np.flatnonzero(fits > 0.9999)
    exact = exact[(theirs[exact] == ours).all(axis=1)]
    ranks = fits.astype(np.float64)
    ranks[exact] = GOOD_FIT
    if same_name is not None and same_name not in exact:
        # Among near twins, such as experts cloned from one layer, the name decides.
        ranks[same_name] += max(0, 1 - ranks[same_name]) / 2
    best = int(ranks.argmax())
    return best, best in exact


def _transposed(tensor: Array, axes: Shape | None) -> Array:
    return tensor if axes is None else tensor.squeeze().transpose(axes)


def _axis_orders(shape: Shape, layouts: set[Shape]) -> Iterator[Shape | None]:
    yield None
    if len(shape) <= 5:
        for axes in list(permutations(range(len(shape))))[1:]:
            if tuple(shape[axis] for axis in axes) in layouts:
                yield axes


def _clipped(samples: Floats) -> Floats:
    """Centre and clip each row, so that a few huge weights cannot vouch for the rest."""
    centred = samples - np.partition(samples, SAMPLES // 2, axis=1)[:, SAMPLES // 2, None]
    rank = SAMPLES * 15 // 16
    limits = np.partition(np.abs(centred), rank, axis=1)[:, rank, None]
    return unit(np.clip(centred / np.maximum(limits, np.float32(1e-20)), -1, 1))
