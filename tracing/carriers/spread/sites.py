"""A site is one marked matrix: its place in the keystream, its amplitudes and its grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracing.carriers.interface import Fitted
from zkcred.arrays import Model
from zkcred.errors import MalformedInput

Floats: TypeAlias = NDArray[np.float32]


class Grid(msgspec.Struct, frozen=True, array_like=True):
    """The numbers that a tensor is made of, and so the numbers that its copies are made of."""

    precision: int  # significant bits
    finest: int  # every value is a multiple of 2 ** finest
    axis: int = 0
    run: int = 0  # if not 0, each `run` weights along `axis` share an evenly spaced scale


@dataclass(frozen=True)
class Site:
    """Weight (r, c) of the matrix moves by about rows[r] * columns[c]."""

    names: tuple[str, ...]  # equal tensors share a site, so they stay equal
    start: int  # how many weights the earlier sites hold
    grid: Grid
    rows: Floats = field(repr=False)
    columns: Floats = field(repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Split off the first axis or the last, whichever is longer: kernels keep outputs there."""
    first, last = (shape[0], math.prod(shape[1:])), (math.prod(shape[:-1]), shape[-1])
    return first if min(first) >= min(last) else last


def inverse(scales: Floats) -> Floats:
    """1 / scales, and 0 for a channel that carries nothing."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)


class AdapterSettings(msgspec.Struct, frozen=True):
    """How a base that is a LoRA adapter is merged."""

    scalings: dict[str, float] = {}  # by module; 1 for any other
    fan_in_fan_out: bool = False  # whether the parent's square matrices are transposed


class SpreadSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    sites: list[tuple[tuple[str, ...], int, int, Grid]]
    adapter: AdapterSettings | None = None
    transposes: dict[str, str] = {}  # a tensor, and the marked one whose transpose it is


def store_sites(
    sites: Sequence[Site], version: int, adapter: AdapterSettings | None, transposes: dict[str, str]
) -> Fitted:
    places = [(site.names, *site.shape, site.grid) for site in sites]
    settings = SpreadSettings(version, places, adapter, transposes)
    scales = np.concatenate([part for site in sites for part in (site.rows, site.columns)])
    return Fitted(msgspec.to_builtins(settings), {"scales": scales})


def load_sites(settings: SpreadSettings, arrays: Model) -> list[Site]:
    scales = np.array(arrays.get("scales", ()), np.float32)
    sites, start, used = [], 0, 0
    for names, height, width, grid in settings.sites:
        rows, columns = scales[used : used + height], scales[used + height : used + height + width]
        sites.append(Site(names, start, grid, rows, columns))
        start, used = start + height * width, used + height + width
    if scales.shape != (used,):
        raise MalformedInput("the spread carrier's scales do not match its settings")
    return sites
