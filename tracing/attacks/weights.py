"""Attacks that need nothing but copies. Each keeps its input's shapes and dtypes.

Attacks on one copy change its floating-point matrices and kernels; those by colluders merge every
floating tensor. A channel is an index of `axis`.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tracing.models import DescribedModel, describe, is_float
from zkcred.arrays import Array, Model

Leak: TypeAlias = Callable[[Sequence[Model]], Model]

_BAND = 1 << 14  # weights merged at a time, so that every copy's share stays in the cache
_IMAGE_CHANNELS = 4


@dataclass(frozen=True)
class Attack:
    """`leak` turns `colluders` copies into the model that they publish."""

    name: str
    colluders: int
    leak: Leak


def rounded(model: Model, dtype: DTypeLike) -> Model:
    """Round to a narrower float, such as "float16" or "bfloat16"."""
    import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the 8-bit floats)

    return changed(model, lambda _, weights: weights.astype(dtype))


def quantised(model: Model, bits: int, axis: int = 0) -> Model:
    """Round to symmetric integers, scaled by each channel's largest magnitude."""

    def change(_: str, weights: Array) -> Array:
        steps = np.abs(weights).max(_others(weights, axis), keepdims=True) / (2 ** (bits - 1) - 1)
        whole: Array = np.rint(weights / np.where(steps > 0, steps, 1))
        whole *= steps
        return whole

    return changed(model, change)


def pruned(model: Model, share: float) -> Model:
    """Zero the smallest `share` of each tensor's weights."""

    def change(_: str, weights: Array) -> Array:
        sizes, count = np.abs(weights), round(share * weights.size)
        cut = np.partition(sizes.ravel(), count - 1)[count - 1] if count else -1
        return weights * (sizes > cut)

    return changed(model, change)


def noisy(model: Model, level: float, seed: int = 0, axis: int = 0) -> Model:
    """Add Gaussian noise of `level` times each channel's RMS."""

    def change(name: str, weights: Array) -> Array:
        noise = generator_for(seed, name).standard_normal(weights.shape, np.float32)
        noise *= level * np.sqrt(np.square(weights).mean(_others(weights, axis), keepdims=True))
        noise += weights
        return noise

    return changed(model, change)


def rescaled(model: Model, seed: int = 0, most: float = 4) -> Model:
    """Scale each output channel and each input channel by a factor from 1 / `most` to `most`.

    A leaker would choose factors that cancel between layers. These are no easier to undo.
    """

    def change(name: str, weights: Array) -> Array:
        generator, trailing = generator_for(seed, name), (1,) * (weights.ndim - 2)
        for shape in ((len(weights), 1), (weights.shape[1],)):
            factors = most ** generator.uniform(-1, 1, shape + trailing)
            weights = weights * factors.astype(weights.dtype)
        return weights

    return changed(model, change)


def channels_pruned(model: Model, share: float) -> Model:
    """Zero the `share` of each tensor's output channels that have the least L1 norm."""

    def change(_: str, weights: Array) -> Array:
        norms = np.abs(weights).sum(_others(weights, 0))
        kept = weights.copy()
        kept[np.argsort(norms)[: round(share * len(norms))]] = 0
        return kept

    return changed(model, change)


def shuffled(model: Model, seed: int = 0) -> Model:
    """Give every tensor a meaningless name, and reorder the channels of its first two axes.

    Axes of one length share an order, as neighbouring layers must. Without the model's graph that
    need not preserve its function, but it is the same puzzle for the alignment.
    """
    specs, names = describe(model), list(model)
    order = np.random.default_rng(seed).permutation(len(names))
    sources = {f"t{number}": names[index] for number, index in enumerate(order)}

    def fetch(name: str) -> Array:
        tensor = model[sources[name]]
        for axis, length in enumerate(tensor.shape[:2]):
            if length > _IMAGE_CHANNELS:
                tensor = tensor.take(generator_for(seed, str(length)).permutation(length), axis)
        return tensor

    return DescribedModel({name: specs[source] for name, source in sources.items()}, fetch)


def average(copies: Sequence[Model]) -> Model:
    """The mean, which holds two tensors in memory however many copies there are."""

    def merge(name: str) -> Array:
        # Summing differences leaves what all copies share exactly as it is.
        first = _working(copies[0][name])
        total = np.zeros(first.shape, first.dtype)
        for copy in copies[1:]:
            total += copy[name] - first
        total /= len(copies)
        total += first
        np.copyto(total, first, where=np.isinf(first))
        return total

    return _merged(copies, merge)


def median(copies: Sequence[Model]) -> Model:
    def middle(values: list[Array]) -> Array:
        count = len(values)
        for turn in range(count):  # an odd-even sort; np.median is slow across so short an axis
            for i in range(turn % 2, count - 1, 2):
                pair = values[i], values[i + 1]
                values[i], values[i + 1] = np.minimum(*pair), np.maximum(*pair)
        result: Array = (values[(count - 1) // 2] + values[count // 2]) / 2
        return result

    return _weightwise(copies, middle)


def mid_range(copies: Sequence[Model]) -> Model:
    """Halfway between the extremes, which is the base itself wherever the colluders differ."""
    return _weightwise(copies, lambda v: (reduce(np.minimum, v) + reduce(np.maximum, v)) / 2)


def minority(copies: Sequence[Model]) -> Model:
    """The extreme that fewer copies hold; on a tie, the first copy's value."""

    def rarer(values: list[Array]) -> Array:
        low, high = reduce(np.minimum, values), reduce(np.maximum, values)
        lead = sum((value == high).astype(np.int16) - (value == low) for value in values)
        return np.where(lead == 0, values[0], np.where(lead > 0, low, high))

    return _weightwise(copies, rarer)


def random_mix(copies: Sequence[Model], seed: int = 0) -> Model:
    """Take each weight from a copy drawn at random."""

    def merge(name: str) -> Array:
        mixed = np.array(copies[0][name])
        donors = generator_for(seed, name).integers(len(copies), size=mixed.shape, dtype=np.uint16)
        for index in range(1, len(copies)):
            np.copyto(mixed, copies[index][name], where=donors == index)
        return mixed

    return _merged(copies, merge)


def spliced(copies: Sequence[Model], seed: int = 0) -> Model:
    """Take each whole tensor from a copy drawn at random."""
    count = len(copies)
    return _merged(
        copies, lambda name: copies[int(generator_for(seed, name).integers(count))][name]
    )


def data_free(colluders: int = 8, seed: int = 0) -> list[Attack]:
    """What a release that was planned for `colluders` should survive."""
    together: dict[str, Leak] = {
        "int4 average": lambda copies: quantised(average(copies), 4),
        "median": median,
        "mid-range": mid_range,
        "minority": minority,
        "random mix": partial(random_mix, seed=seed),
        "tensor splice": partial(spliced, seed=seed),
    }
    battery = [
        alone("unchanged", lambda copy: copy),
        *(alone(dtype, partial(rounded, dtype=dtype)) for dtype in ("float16", "bfloat16")),
        *(alone(f"int{bits}", partial(quantised, bits=bits)) for bits in (8, 4)),
        alone("90% of weights pruned", partial(pruned, share=0.9)),
        alone("30% of channels pruned", partial(channels_pruned, share=0.3)),
        alone("30% noise", partial(noisy, level=0.3, seed=seed)),
        alone("channels rescaled", partial(rescaled, seed=seed)),
        alone("renamed and permuted", partial(shuffled, seed=seed)),
    ]
    sizes = sorted({2, colluders, 4 * colluders} - {1})
    battery += [Attack(f"average of {size}", size, average) for size in sizes]
    if colluders > 1:
        battery += [Attack(f"{how} of {colluders}", colluders, f) for how, f in together.items()]
    return battery


def severe(colluders: int = 8) -> list[Attack]:
    """Attacks that show where tracing ends. Those on one copy also ruin most models."""
    many = 4 * colluders
    return [
        alone("int2", partial(quantised, bits=2)),
        alone("99% of weights pruned", partial(pruned, share=0.99)),
        alone("100% noise", partial(noisy, level=1.0)),
        Attack(f"int4 average of {many}", many, lambda copies: quantised(average(copies), 4)),
        Attack(f"median of {many}", many, median),
    ]


def alone(name: str, change: Callable[[Model], Model]) -> Attack:
    """An attack by one recipient on its own copy."""
    return Attack(name, 1, lambda copies: change(copies[0]))


def changed(model: Model, change: Callable[[str, Array], Array]) -> Model:
    """Apply `change(name, weights)` to each floating-point matrix, in float32 or wider."""

    def fetch(name: str) -> Array:
        tensor = model[name]
        if not is_float(tensor.dtype) or tensor.ndim < 2 or not tensor.size:
            return tensor
        with np.errstate(over="ignore", invalid="ignore"):  # masks hold -inf or the lowest float
            return change(name, _working(tensor)).astype(tensor.dtype, copy=False)

    return DescribedModel(describe(model), fetch)


def _merged(copies: Sequence[Model], merge: Callable[[str], Array]) -> Model:
    specs = describe(copies[0])

    def fetch(name: str) -> Array:
        if not is_float(specs[name].dtype):
            return copies[0][name]
        with np.errstate(over="ignore", invalid="ignore"):
            return merge(name).astype(specs[name].dtype, copy=False)

    return DescribedModel(specs, fetch)


def _weightwise(copies: Sequence[Model], choose: Callable[[list[Array]], Array]) -> Model:
    def merge(name: str) -> Array:
        tensors = [copy[name] for copy in copies]
        flat = [tensor.reshape(-1) for tensor in tensors]
        merged = np.empty_like(flat[0])
        for start in range(0, len(merged), _BAND):
            band = slice(start, start + _BAND)
            merged[band] = choose([_working(values[band]) for values in flat])
        return merged.reshape(tensors[0].shape)

    return _merged(copies, merge)


def _working(tensor: Array) -> Array:
    return tensor if tensor.itemsize >= 4 else tensor.astype(np.float32)


def _others(weights: Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(weights.ndim) if other != axis % weights.ndim)


def generator_for(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode("utf-8", "surrogatepass"))])
