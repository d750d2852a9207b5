"""Updates of low rank to a matrix: a LoRA adapter's, or the strongest part of any fine-tune."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tracing.derivation import keystream
from tracing.models import TensorSpec, describe, is_float
from zkcred.arrays import Array, Model

# As PEFT, diffusers, kohya and llama.cpp name the two factors of an update.
_FACTOR = re.compile(r"(?i)(?<![a-z])lora[._](embedding_)?((?P<down>a|down)|b|up)(?![a-z])")
_WEIGHT_NAMES = ("weight", "base_layer.weight", "base.weight", "linear.weight")
_SAVED_WHOLE = 4  # matrices that an adapter may hold besides its factors: embeddings and heads

_LEAST_COSINE = 0.1  # unrelated updates of a matrix of R x C have about 1 / sqrt(R C)
_FAINTEST = 1e-3  # of the largest singular value; below it, rounding decides the direction
_SPARE_DIRECTIONS = 16
_POWER_STEPS = 3


class Update(NamedTuple):
    """The matrix `up @ down`, kept as its two thin factors."""

    up: Array
    down: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def transposed(self) -> "Update":
        return Update(self.down.T, self.up.T)

    def scaled(self, factor: float) -> "Update":
        return Update(self.up * factor, self.down)

    def normalised(self) -> "Update":
        """Scaled so that its squares sum to 1, unless it is zero."""
        size = self.dot(self)
        return self.scaled(size**-0.5 if size > 0 else 0)

    def dot(self, other: "Update") -> float:
        """The sum of the two matrices' products, weight by weight."""
        return float(np.sum((self.up.T @ other.up) * (self.down @ other.down.T)))

    def matrix(self) -> Array:
        product: Array = self.up.astype(np.float32) @ self.down.astype(np.float32)
        return product

    def directions(self) -> "Directions":
        left, left_rest = np.linalg.qr(self.up)
        right, right_rest = np.linalg.qr(self.down.T)
        turn_left, sizes, turn_right = np.linalg.svd(left_rest @ right_rest.T, full_matrices=False)
        count = np.count_nonzero(sizes > _FAINTEST * sizes[0])
        return Directions(left @ turn_left[:, :count], sizes[:count], right @ turn_right[:count].T)


class Directions(NamedTuple):
    """Singular vectors, as columns, and their singular values, from the largest down."""

    left: Array
    sizes: Array
    right: Array

    def first(self, count: int) -> "Directions":
        return Directions(self.left[:, :count], self.sizes[:count], self.right[:, :count])

    def update(self) -> Update:
        return Update(self.left * self.sizes, self.right.T)

    def beside(self, times_right: Array, times_left: Array) -> tuple[Array, Array]:
        """From E V and E' U, the parts of a matrix E in these columns alone, and these rows alone.

        What lies in both, U' E V, is left out: there a leak differs from the base by whatever
        share of the fine-tune it has dropped, which would drown the mark.
        """
        both = self.left.T @ times_right
        return times_right - self.left @ both, times_left - self.right @ both.T


def strongest_directions(matrix: Array, count: int) -> Directions:
    """By subspace iteration (Halko, Martinsson and Tropp, 2011), from a start that is fixed."""
    width = min(count + _SPARE_DIRECTIONS, *matrix.shape)
    noise = keystream(bytes(32), matrix.shape[1] * width).view(np.int8)
    right = noise.reshape(-1, width).astype(np.float32)
    for _ in range(_POWER_STEPS):
        left = np.linalg.qr(matrix @ right)[0]
        right = matrix.T @ left
    return Update(left, right.T).directions().first(count)


class FactorPair(NamedTuple):
    """The names of one LoRA update's factors, and of the module that it changes."""

    module: str
    up: str
    down: str

    def read(self, model: Model) -> Update:
        """A convolution's factors become matrices too. What is not finite counts as 0."""
        up, down = (model[name].astype(np.float64) for name in (self.up, self.down))
        up, down = (np.where(np.abs(each) < 1e30, each, 0) for each in (up, down))
        return Update(up.reshape(len(up), -1), down.reshape(len(down), -1))


def factor_pairs(specs: Mapping[str, TensorSpec]) -> list[FactorPair]:
    # The two factors of an update share a key: their names before and after the factor's word.
    downs: dict[tuple[str, str], str] = {}
    ups: dict[tuple[str, str], str] = {}
    for name, spec in specs.items():
        found = _FACTOR.search(name)
        if found and len(spec.shape) > 1 and spec.size and is_float(spec.dtype):
            factors = downs if found["down"] else ups
            factors[name[: found.start()], name[found.end() :]] = name
    pairs = [FactorPair(key[0], ups[key], downs[key]) for key in sorted(downs) if key in ups]
    return [pair for pair in pairs if _ranks_agree(specs[pair.up], specs[pair.down])]


def _ranks_agree(up: TensorSpec, down: TensorSpec) -> bool:
    return up.size == up.shape[0] * down.shape[0]


def is_adapter(specs: Mapping[str, TensorSpec]) -> bool:
    """Whether a model holds factors of updates, but not the weights that they update."""
    pairs = factor_pairs(specs)
    bare = [p for p in pairs if not any(p.module + leaf in specs for leaf in _WEIGHT_NAMES)]
    others = sum(len(spec.shape) > 1 for spec in specs.values()) - 2 * len(pairs)
    return bool(bare) and others <= max(_SAVED_WHOLE, len(pairs))


def match_updates(suspect: Model, wanted: Mapping[str, Update]) -> dict[str, list[Update]]:
    """Give each of the suspect's LoRA updates to the wanted one that it resembles most, if any.

    Only the products count, so names of modules, ranks, scales and bases make no difference.
    """
    by_shape: dict[tuple[int, int], list[tuple[str, Update]]] = defaultdict(list)
    for name, update in wanted.items():
        by_shape[update.shape].append((name, update.normalised()))
    found: dict[str, list[Update]] = defaultdict(list)
    for pair in factor_pairs(describe(suspect)):
        update = pair.read(suspect).normalised()
        options = [
            (abs(target.dot(each)), name, each)
            for each in (update, update.transposed())
            for name, target in by_shape[each.shape]
        ]
        if options:
            cosine, name, turned = max(options, key=lambda option: option[0])
            if cosine > _LEAST_COSINE:
                found[name].append(turned)
    return found
