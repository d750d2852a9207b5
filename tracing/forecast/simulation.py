"""Simulated collusions against a scheme, on fresh keys, through the decoders that a trace uses."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracing.certificates.accusation import accuse
from tracing.codes import Code, Scheme
from tracing.derivation import KEY_BYTES

Words: TypeAlias = NDArray[np.float64]

# The chance of a 1, from the share of the colluders who hold a 1 at a position where they differ.
STRATEGIES: Mapping[str, Callable[[Words], Words]] = {
    "interleaving": lambda share: share,
    "majority": lambda share: (1 + np.sign(2 * share - 1)) / 2,
    "minority": lambda share: (1 - np.sign(2 * share - 1)) / 2,
    "coin flip": lambda share: np.full_like(share, 0.5),
    "all ones": np.ones_like,
}
ATTACKS = (*STRATEGIES, "average")

MAX_ISSUED = 1000  # further innocents would only add time; the bounds still count the capacity


def forge(rows: NDArray[np.uint8], attack: str, noise: float, rng: np.random.Generator) -> Words:
    """The readout that the holders of `rows` make, with each sign then flipped at rate `noise`."""
    share = rows.mean(axis=0)
    if attack == "average":
        readout = 2 * share - 1
    else:
        ones = np.where((share == 0) | (share == 1), share, STRATEGIES[attack](share))
        readout = np.where(rng.random(len(share)) < ones, 1.0, -1.0)
    flipped: Words = np.where(rng.random(len(share)) < noise, -readout, readout)
    return flipped


def colluders_named(
    scheme: Scheme,
    attack: str,
    rng: np.random.Generator,
    *,
    capacity: int,
    budget: Fraction,
    noise: float,
) -> int:
    """How many members of a full coalition one investigation certifies on the positive tail."""
    code, size = Code(scheme, rng.bytes(KEY_BYTES)), min(scheme.colluders, capacity)
    readout = forge(code.rows(range(size)), attack, noise, rng)
    # Only the hard decoder looks at other people's rows, so only it needs innocents beside them.
    issued = min(capacity, MAX_ISSUED) if "hard" in dict(scheme.decoders) else size
    found = accuse(readout, code, np.arange(issued), capacity=capacity, budget=budget)
    return sum(hit.slot < size and hit.tail == "positive" for hit in found.hits)
