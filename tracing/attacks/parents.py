"""Attacks by a leaker who has the public model that its copy was fine-tuned from, and on adapters.

A `parent` has the copy's names and shapes. Tensors that it lacks are left as they are.
"""

from collections.abc import Callable, Collection

import numpy as np

from tracing.attacks.weights import changed, generator_for
from tracing.models import describe, is_float
from tracing.updates import Update, factor_pairs, strongest_directions
from zkcred.arrays import Array, Model


def extracted(copy: Model, parent: Model, rank: int, cancel: float = 1) -> Model:
    """Keep each matrix's `rank` strongest directions of copy less parent, and invert the rest.

    Those directions hold a share f of the mark. The rest, times -f / (1 - f), cancels that in a
    plain sum. `cancel` scales the inverted part: at 0 this is an ordinary low-rank extraction.
    """

    def change(name: str, weights: Array) -> Array:
        if name not in parent or rank >= min(len(weights), weights[0].size):
            return weights
        tuning = _tuning(weights, parent[name])
        kept = strongest_directions(tuning, rank).update().matrix()
        share = rank * (sum(tuning.shape) - rank) / tuning.size
        dropped = (tuning - kept).reshape(weights.shape)
        leak: Array = weights - (1 + cancel * share / (1 - share)) * dropped
        return leak

    return changed(copy, change)


def extracted_adapter(copy: Model, parent: Model, rank: int) -> Model:
    """The same directions as a LoRA adapter of their own, which anyone can merge into `parent`."""
    adapter: dict[str, Array] = {}
    for name, spec in describe(copy).items():
        if name in parent and len(spec.shape) > 1 and is_float(spec.dtype):
            tuning = _tuning(copy[name].astype(np.float32), parent[name])
            if tuning.any():
                up, down = strongest_directions(tuning, rank).update()
                module = name.removesuffix("weight")
                adapter |= {f"{module}lora_B.weight": up, f"{module}lora_A.weight": down}
    return adapter


def _tuning(weights: Array, public: Array) -> Array:
    difference: Array = (weights - public.astype(weights.dtype)).reshape(len(weights), -1)
    difference[~np.isfinite(difference)] = 0
    return difference


def frozen_inverted(copy: Model, parent: Model, names: Collection[str], times: float) -> Model:
    """In matrices that were not tuned, and whose mark is therefore known, make it -`times` that."""

    def change(name: str, weights: Array) -> Array:
        if name not in names:
            return weights
        leak: Array = weights - (1 + times) * (weights - parent[name].astype(weights.dtype))
        return leak

    return changed(copy, change)


def rebased(adapter: Model, seed: int = 0) -> Model:
    """Replace each pair of factors B and A by B M and M^-1 A, for a random matrix M."""

    def change(name: str, update: Update) -> Update:
        rank = len(update.down)
        mixing = generator_for(seed, name).standard_normal((rank, rank))
        return Update(update.up @ mixing, np.linalg.solve(mixing, update.down))

    return _with_updates(adapter, change)


def rank_cut(adapter: Model, share: float = 0.5) -> Model:
    """Keep the strongest `share` of each update's directions."""

    def change(_: str, update: Update) -> Update:
        return update.directions().first(max(1, round(share * len(update.down)))).update()

    return _with_updates(adapter, change)


def _with_updates(adapter: Model, change: Callable[[str, Update], Update]) -> Model:
    specs, leak = describe(adapter), dict(adapter)
    for pair in factor_pairs(specs):
        up, down = change(pair.up, pair.read(adapter))
        leak[pair.up] = up.reshape(*up.shape, *specs[pair.up].shape[2:]).astype(np.float32)
        leak[pair.down] = down.reshape(len(down), *specs[pair.down].shape[1:]).astype(np.float32)
    return leak
