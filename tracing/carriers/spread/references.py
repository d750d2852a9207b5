"""A reference is the base, quantised or pruned as a suspect may have been.

Rounding hides a faint mark from most weights, and magnifies it in the few that lie near a boundary
between two levels. So a reference gives each weight's mean over all marks, and its gain: how far it
moves, on average, for each unit of mark. spec/outputs.md has the formulas.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import TypeAlias

import numpy as np

from tracing.carriers.spread import quantisers
from tracing.carriers.spread.quantisers import BLOCK, SUPER_BLOCK, Levels, Quantiser
from tracing.carriers.spread.sites import Floats
from zkcred.jit import kernel

# Of the amplitude: the copy's own rounding and its blocks' scales add to the mark.
_BLUR = np.float32(1.25)
_LEAST_BLUR = np.float32(1e-30)
_FINE = np.float32(3)  # amplitudes; a finer step than this hides nothing
_FALLBACKS: dict[Quantiser, Quantiser] = {
    quantisers.q4_k: quantisers.q5_0,
    quantisers.q6_k: quantisers.q8_0,
}
_LAYER = re.compile(r"\.(\d+)\.")

# The normal law, as a table. At its ends, a weight is sure to stay on its side of the boundary.
_REACH = 4  # deviations
_SCORES = np.linspace(-_REACH, _REACH, 4097)
_CHANCES = np.array([0, *map(NormalDist().cdf, _SCORES[1:-1]), 1], np.float32)
_DENSITIES = np.array([0, *map(NormalDist().pdf, _SCORES[1:-1]), 0], np.float32)


@dataclass(frozen=True)
class Weights:
    """One of a network's matrices or kernels, with a row for each output."""

    names: tuple[str, ...]
    values: Floats
    amplitudes: Floats  # of the mark, in the same shape; 0 where there is none
    marked: bool
    layers: int  # in the whole network


# The means and the gains, or None for a matrix that is left as it is.
Reference: TypeAlias = Callable[[Weights], tuple[Floats, Floats] | None]
Family: TypeAlias = dict[str, Reference]  # by name, from the mildest on


def count_layers(names: Sequence[str]) -> int:
    return 1 + max(map(_layer_of, names), default=0)


def _layer_of(name: str) -> int:
    found = _LAYER.search(name)
    return int(found[1]) if found else 0


def _rounded(weights: Weights, levels: Levels) -> tuple[Floats, Floats]:
    shape = len(levels.steps), -1
    found = np.empty((2, *weights.values.shape), np.float32)
    _expect_rounding(
        weights.values.reshape(shape),
        weights.amplitudes.reshape(shape),
        levels.steps.ravel(),
        levels.offsets.ravel(),
        levels.lowest,
        levels.highest,
        found[0].reshape(shape),
        found[1].reshape(shape),
    )
    return found[0], found[1]


@kernel
def _crossing(distance: np.float32, blur: np.float32) -> tuple[np.float32, np.float32]:
    """The chance that a weight ends above a boundary, and its density at the boundary.

    A table, float32 and no branch keep the loops that call this vectorised.
    """
    middle = np.float32(len(_SCORES) // 2)
    place = distance / blur * (middle / np.float32(_REACH)) + middle
    last = middle + middle
    place = max(place, np.float32(0)) if place < last else last  # also for 0 / 0
    index = np.uint32(np.rint(place))
    return _CHANCES[index], _DENSITIES[index] / max(blur, _LEAST_BLUR)


@kernel
def _expect_rounding(
    blocks: Floats,
    amplitudes: Floats,
    steps: Floats,
    offsets: Floats,
    lowest: int,
    highest: int,
    means: Floats,
    gains: Floats,
) -> None:
    first, last = np.float32(lowest), np.float32(highest - 1)
    for b in range(len(blocks)):
        step, offset = steps[b], offsets[b]
        for i in range(blocks.shape[1]):
            weight, amplitude = blocks[b, i], amplitudes[b, i] / abs(step)
            place = (weight - offset) / step
            below = min(max(np.floor(place), first), last)
            chance, density = _crossing(place - below - np.float32(0.5), _BLUR * amplitude)
            hides = _FINE * amplitude <= 1  # false for a step of 0
            means[b, i] = offset + step * (below + chance) if hides else weight
            gains[b, i] = density if hides else np.float32(1)


@kernel
def _expect_pruning(
    values: Floats, amplitudes: Floats, cut: np.float32, means: Floats, gains: Floats
) -> None:
    for i in range(len(values)):
        weight = values[i]
        chance, density = _crossing(abs(weight) - cut, _BLUR * amplitudes[i])
        means[i], gains[i] = chance * weight, chance + cut * density


def _pruned(share: float, weights: Weights) -> tuple[Floats, Floats]:
    """Without the smallest `share` of each matrix."""
    values, found = weights.values.ravel(), np.empty((2, *weights.values.shape), np.float32)
    cut = np.float32(np.quantile(np.abs(values), share))
    _expect_pruning(values, weights.amplitudes.ravel(), cut, found[0].ravel(), found[1].ravel())
    return found[0], found[1]


def _integers(bits: int, weights: Weights) -> tuple[Floats, Floats]:
    return _rounded(weights, quantisers.per_channel(weights.values, bits))


def _gguf(usual: Quantiser, weights: Weights) -> tuple[Floats, Floats] | None:
    """llama.cpp gives some matrices more bits, and falls back where a row fits no super-block."""
    width, quantiser = weights.values.shape[1], usual
    if width % BLOCK:
        return None
    is_head = any(name.startswith("lm_head") for name in weights.names)
    if usual is not quantisers.q8_0 and is_head:
        quantiser = quantisers.q6_k
    if usual is quantisers.q4_k and _gets_more_bits(weights.names[0], weights.layers):
        quantiser = quantisers.q6_k
    if width % SUPER_BLOCK:
        quantiser = _FALLBACKS.get(quantiser, quantiser)
    return _rounded(weights, quantiser(weights.values))


def _gets_more_bits(name: str, layers: int) -> bool:
    """In Q4_K_M: two matrices of the first and last eighth of the layers, and of every third."""
    inner = _layer_of(name) - layers // 8
    chosen = inner < 0 or _layer_of(name) >= 7 * layers // 8 or inner % 3 == 2
    return chosen and name.endswith(("v_proj.weight", "down_proj.weight"))


def _inner_only(reference: Reference, weights: Weights) -> tuple[Floats, Floats] | None:
    """Many tools spare the first and last layers, which are seldom marked."""
    return reference(weights) if weights.marked else None


def _gguf_type(name: str, quantiser: Quantiser) -> Family:
    return {f"{name} rounding": partial(_gguf, quantiser)}


def _whole_and_inner(family: Family) -> list[Family]:
    inner = {f"{name} of inner layers": partial(_inner_only, each) for name, each in family.items()}
    return [family, dict(inner)]


# Those that change the outputs about as much as the mark does, and those that change them more.
FINE = [
    _gguf_type("Q8_0", quantisers.q8_0),
    *_whole_and_inner({"int8 rounding": partial(_integers, 8)}),
]
COARSE = [
    _gguf_type("Q5_0", quantisers.q5_0),
    _gguf_type("Q4_K_M", quantisers.q4_k),
    _gguf_type("Q4_0", quantisers.q4_0),
    *_whole_and_inner({"int4 rounding": partial(_integers, 4)}),
    *_whole_and_inner({f"{n}% pruning": partial(_pruned, n / 100) for n in range(10, 100, 10)}),
]
REFERENCES = {name: each for family in (*FINE, *COARSE) for name, each in family.items()}
