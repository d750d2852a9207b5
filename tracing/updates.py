"""Updates of low rank to a matrix: a LoRA adapter's, or the strongest part of any fine-tune."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Set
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

    def thinned(self) -> "Update":
        """The same matrix, with factors no wider than its shorter side."""
        height, width = self.shape
        if len(self.down) <= min(height, width):
            return self
        product = self.up @ self.down
        return (
            Update(product, np.eye(width)) if width <= height else Update(np.eye(height), product)
        )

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


class FoundUpdate(NamedTuple):
    update: Update
    sources: Set[str]  # the names of its factors in the suspect


def match_updates(suspect: Model, wanted: Mapping[str, Update]) -> dict[str, FoundUpdate]:
    """For each wanted update, the suspect's that resembles it most, scaled to length 1.

    Only the products count, so names of modules, ranks, scales and bases make no difference.
    """
    by_shape: dict[tuple[int, int], dict[str, Update]] = defaultdict(dict)
    for name, update in wanted.items():
        by_shape[update.shape][name] = update.normalised()
    stacks = {shape: _Stack(updates) for shape, updates in by_shape.items()}
    best: dict[str, tuple[float, FoundUpdate]] = {}
    for update, sources in _candidates(suspect, stacks.keys()):
        for turned in (update, update.transposed()):
            if stack := stacks.get(turned.shape):
                name, cosine = stack.nearest(turned)
                if cosine > best.get(name, (_LEAST_COSINE,))[0]:
                    best[name] = cosine, FoundUpdate(turned, sources)
    return {name: found for name, (_, found) in best.items()}


def _candidates(suspect: Model, shapes: Collection[tuple[int, int]]) -> Iterator[FoundUpdate]:
    """Each update of one of these shapes, either way round, and the sum of each module's."""
    specs, by_module = describe(suspect), defaultdict(list)
    for pair in factor_pairs(specs):
        shape = specs[pair.up].shape[0], specs[pair.down].size // specs[pair.down].shape[0]
        if shape in shapes or shape[::-1] in shapes:
            by_module[pair.module, shape].append(pair)
    for pairs in by_module.values():
        updates = [pair.read(suspect) for pair in pairs]
        sources = [{pair.up, pair.down} for pair in pairs]
        if len(updates) > 1:
            ups, downs = zip(*updates, strict=True)
            updates.append(Update(np.hstack(ups), np.vstack(downs)))
            sources.append(set().union(*sources))
        for update, names in zip(updates, sources, strict=True):
            yield FoundUpdate(update.thinned().normalised(), names)


class _Stack:
    """Updates of one shape and of length 1, side by side, to be compared all at once."""

    def __init__(self, updates: Mapping[str, Update]) -> None:
        self._names = list(updates)
        ups, downs = zip(*updates.values(), strict=True)
        self._up, self._down = np.hstack(ups), np.vstack(downs)
        self._starts = np.cumsum([0, *map(len, downs[:-1])])

    def nearest(self, update: Update) -> tuple[str, float]:
        products = (self._up.T @ update.up) * (self._down @ update.down.T)
        cosines = np.abs(np.add.reduceat(products.sum(axis=1), self._starts))
        return self._names[cosines.argmax()], float(cosines.max())
