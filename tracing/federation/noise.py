"""The fold of a certified round: clip each update, average, and add Gaussian noise.

That bounds how much of a client's pattern can reach later bases (spec/certified-rounds.md). All
else that a reply decides here has few possible values, and `free_bits` counts them.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

import numpy as np

from tracing.federation.aggregators import Updates, is_statistic, weighted_mean
from tracing.federation.tensors import widened
from tracing.models import is_float
from zkcred.arrays import Array, Model

_CLIP_AT = 2  # times the median norm
_STATISTICS_SHARE = 0.1  # of the squared leakage
_STATISTICS_CHANGE = 0.25  # the root mean square that a fixed norm allows them, in their own units
_ROUNDING = 1.001  # covers float32's errors in clipping and averaging
_LEAST_KEPT = 1 / 16  # of a variance, in one round
_OUTSIDE_BITS = 32  # for what no code sees: metrics, timing, the operator's choices

random_bytes = os.urandom


def free_bits(base: Model) -> int:
    """16 bits for a reply's weight and for each of two norms, and 3 for each tensor.

    A tensor is in the reply or not, and its mean is zero, equal to a tied tensor's, or neither.
    """
    return 3 * 16 + 3 * sum(is_float(tensor.dtype) for tensor in base.values()) + _OUTSIDE_BITS


def coarse(value: float) -> float:
    """Round a positive number up to one of fewer than 2^16."""
    mantissa, exponent = math.frexp(min(max(value, 2.0**-60), 2.0**60))
    return math.ldexp(math.ceil(mantissa * 256) / 256, exponent)


class ClippedGroup:
    """Tensors that share one norm. A change is measured in its tensor's `units`."""

    def __init__(self, units: Mapping[str, Array | float], share: float, fixed: float | None):
        self.units = units
        self.share = share  # of the squared leakage
        self.fixed = fixed  # the clipping norm, if it does not follow the replies

    def norm(self, update: Model) -> float:
        squares = 0.0
        for name in self.units.keys() & update.keys():
            measured = np.divide(update[name], self.units[name], dtype=np.float64)
            squares += float(np.vdot(measured, measured))
        return math.sqrt(squares)

    def limit(self, norms: Sequence[float]) -> float:
        return self.fixed or coarse(min(max(norms), _CLIP_AT * median(norms)))

    def clipped(self, update: Model, norm: float, limit: float) -> dict[str, Array]:
        names = [name for name in update if name in self.units]
        if norm <= limit:
            return {name: update[name] for name in names}
        if not math.isfinite(norm):
            return {name: np.zeros_like(update[name]) for name in names}
        return {name: update[name] * (limit / norm) for name in names}


def clipped_groups(model: Model, clip_norm: float | None) -> list[ClippedGroup]:
    """Learnt tensors, and normalisation statistics, whose changes are on another scale.

    Integers and masks of infinities are in neither, and so never change.
    """
    learnt: dict[str, Array | float] = {}
    statistics: dict[str, Array | float] = {}
    for name, tensor in model.items():
        if not is_float(tensor.dtype) or not np.isfinite(widened(tensor)).all():
            continue
        if is_statistic(name) and tensor.ndim == 1:
            statistics[name] = _unit_of_statistic(name, model)
        else:
            learnt[name] = 1.0
    if not statistics:
        return [ClippedGroup(learnt, 1, clip_norm)]
    count = sum(model[name].size for name in statistics)
    fixed = _STATISTICS_CHANGE * math.sqrt(count) if clip_norm else None
    return [
        ClippedGroup(learnt, 1 - _STATISTICS_SHARE, clip_norm),
        ClippedGroup(statistics, _STATISTICS_SHARE, fixed),
    ]


def _unit_of_statistic(name: str, model: Model) -> Array | float:
    """A variance is its own unit, and a mean's is the standard deviation."""
    variance = name.replace("running_mean", "running_var").replace("moving_mean", "moving_variance")
    if variance not in model or model[variance].shape != model[name].shape:
        return 1.0
    floored = np.abs(widened(model[variance])) + 1e-5
    return floored if name == variance else np.sqrt(floored)


class NoisyMean:
    """One round's mechanism. `tied` lists the names of tensors that are equal in the base."""

    def __init__(
        self, base: Model, tied: Iterable[Sequence[str]], leakage: float, clip_norm: float | None
    ) -> None:
        self._base, self._leakage = base, leakage
        self._first_name = {name: names[0] for names in tied for name in names[1:]}
        self._groups = clipped_groups(base, clip_norm)

    def of_updates(self, updates: Updates) -> dict[str, Array]:
        weighted = [(update, coarse(weight)) for update, weight in updates]
        weights = defaultdict(list)
        for update, weight in weighted:
            for name in update:
                weights[name].append(weight)
        largest = {name: max(each) / sum(each) for name, each in weights.items()}
        step: dict[str, Array] = {}
        for group in self._groups:
            norms = [group.norm(update) for update, _ in weighted]
            limit = group.limit(norms)
            mean = weighted_mean(
                (group.clipped(update, norm, limit), weight)
                for (update, weight), norm in zip(weighted, norms, strict=True)
            )
            step |= self._noised(group, mean, limit, largest)
        return step

    def exceeds_norm(self, mean: Model) -> bool:
        """Whether no mean of updates that were clipped to the fixed norms could be this long."""
        return not all(each.norm(mean) <= _ROUNDING * (each.fixed or 0) for each in self._groups)

    def of_mean(self, mean: Model, largest_share: float) -> dict[str, Array]:
        """For a mean of updates that the clients clipped themselves."""
        step: dict[str, Array] = {}
        for group in self._groups:
            assert group.fixed
            own = {name: change for name, change in mean.items() if name in group.units}
            step |= self._noised(group, own, group.fixed, dict.fromkeys(own, largest_share))
        return step

    def _noised(
        self, group: ClippedGroup, mean: Model, limit: float, largest: Mapping[str, float]
    ) -> dict[str, Array]:
        """Frozen tensors get no noise, and tied ones stay tied."""
        deviation = _ROUNDING * limit / (self._leakage * math.sqrt(group.share))
        step: dict[str, Array] = {}
        for name, change in sorted(mean.items()):
            first = self._first_name.get(name)
            if first in step and np.array_equal(change, mean[first]):
                step[name] = step[first]
            elif change.any():
                noise = _gaussian(change.shape) * (deviation * largest[name] * group.units[name])
                noisy = (change + noise).astype(change.dtype)
                step[name] = _keeping_positive(name, widened(self._base[name]), noisy)
        return step


def _keeping_positive(name: str, tensor: Array, change: Array) -> Array:
    """Noise must not make a variance negative. In a list of arrays, only its signs tell of one."""
    named = name.endswith(("running_var", "moving_variance"))
    if named or (tensor.ndim == 1 and tensor.size >= 16 and (tensor > 0).all()):
        return np.maximum(change, (_LEAST_KEPT - 1) * tensor)
    return change


def _gaussian(shape: tuple[int, ...]) -> Array:
    """Standard normal values from the operating system, by Box and Muller's method."""
    size = math.prod(shape)
    words = np.frombuffer(random_bytes(16 * math.ceil(size / 2)), np.uint64).reshape(2, -1)
    uniform = (words + 0.5) * 2.0**-64
    radius, angle = np.sqrt(-2 * np.log(uniform[0])), 2 * np.pi * uniform[1]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size].reshape(shape)
