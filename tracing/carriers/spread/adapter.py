"""A base that is a LoRA adapter: its modules, and the parent's tensors that they change."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracing.alignment.tensors import finite
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.sites import AdapterSettings
from tracing.formats.lora import AdapterConfig
from tracing.models import DescribedModel, TensorSpec, describe
from tracing.updates import Directions, FactorPair, Update, factor_pairs
from zkcred.arrays import Array, Model

_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class AdaptedModule:
    pair: FactorPair
    factors: Update  # as they are stored
    scaling: float

    @property
    def update(self) -> Update:
        return self.factors.scaled(self.scaling)

    @cached_property
    def directions(self) -> Directions:
        return self.update.directions()


@dataclass(frozen=True)
class Target:
    """The parent's tensor that a module changes."""

    module: AdaptedModule
    transposed: bool  # as GPT-2's layers and all embeddings are

    @property
    def update(self) -> Update:
        return self.module.update.transposed() if self.transposed else self.module.update


def adapter_settings(base: Model, config: AdapterConfig | None) -> AdapterSettings:
    """Without a configuration every scaling is 1. Reading hardly depends on it."""
    if config is None:
        return AdapterSettings()
    specs = describe(base)
    scalings = {
        pair.module: config.scaling(pair.module, rank=specs[pair.down].shape[0])
        for pair in factor_pairs(specs)
    }
    return AdapterSettings(scalings, config.fan_in_fan_out)


def adapted_modules(base: Model, settings: AdapterSettings) -> list[AdaptedModule]:
    """Those that change anything: a module that was never trained has a factor of zeros."""
    modules = (
        AdaptedModule(pair, pair.read(base), settings.scalings.get(pair.module, 1.0))
        for pair in factor_pairs(describe(base))
    )
    return [module for module in modules if module.update.dot(module.update) > 0]


def find_targets(
    modules: Sequence[AdaptedModule], settings: AdapterSettings, parent: Model
) -> dict[str, Target]:
    """Match by the ends of the names, since wrappers and heads add prefixes on either side.

    An adapter holds nothing that resembles the parent's weights, so content cannot tell.
    """
    specs, by_ending = describe(parent), defaultdict(list)
    for name, spec in specs.items():
        if len(spec.shape) > 1:
            for ending in _endings(name.removesuffix("weight")):
                by_ending[ending].append(name)
    targets = {}
    for module in modules:
        names = next(filter(None, map(by_ending.get, _endings(module.pair.module))), [])
        if len(names) == 1:
            spec, (height, width) = specs[names[0]], module.update.shape
            if spec.size == height * width and spec.shape[0] in (height, width):
                by_kind = settings.fan_in_fan_out or "lora_embedding" in module.pair.up
                transposed = by_kind if height == width else spec.shape[0] == width
                targets[names[0]] = Target(module, transposed)
    return targets


def _endings(name: str) -> Iterator[tuple[str, ...]]:
    """The name's last words, from the most to the fewest that still hold all of its numbers."""
    words = tuple(re.findall(r"[^./_]+", name))
    for start, word in enumerate(words):
        yield words[start:]
        if word.isdigit():
            return


def merged_model(parent: Model, targets: Mapping[str, Target]) -> Model:
    specs = dict(describe(parent))
    specs |= {name: TensorSpec(np.dtype(np.float32), specs[name].shape) for name in targets}

    def fetch(name: str) -> Array:
        if name not in targets:
            return parent[name]
        merged: Array = targets[name].update.matrix().reshape(specs[name].shape)
        merged += widen(parent[name])
        return merged

    return DescribedModel(specs, fetch)


def merged_energy(parent: Model, targets: Mapping[str, Target]) -> float:
    """What a mark of strength 1 on both factors adds to the parent, in squared strengths."""
    energy = 0.0
    for name, target in targets.items():
        tensor = parent[name]
        sample = widen(tensor[:: -(-len(tensor) // 64)])
        level = float(np.square(sample, dtype=np.float64).mean())
        energy += 2 * target.update.dot(target.update) / level if level > 0 else 0
    return energy


def share_merged(parent: Model, targets: Mapping[str, Target]) -> float:
    """At most how much of the adapter, and so of any copy's mark, was merged into `parent`."""
    along = length = variance = 0.0
    for name, target in targets.items():
        (up, down), square = target.update, target.update.dot(target.update)
        weights = finite(parent[name]).reshape(target.update.shape)
        along += float(np.sum(up * (weights @ down.T.astype(np.float32))))
        length += square
        variance += square * float(np.mean(np.square(weights)))
    return (abs(along) + _STANDARD_ERRORS * math.sqrt(variance)) / length
