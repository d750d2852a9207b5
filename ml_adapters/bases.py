"""Recognise a federation's unmarked weights among whatever else is sent to a client.

This catches mistakes, such as a record that holds the last round's model. It correlates tensors of
equal size, also transposed, and looks for exact float32 values, which survive any cutting, joining
and reordering. It misses weights that were compressed, or both rounded and cut up.
"""

import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tracing.carriers.spread.floats import widen
from tracing.federation.tensors import widened
from zkcred.arrays import Array, Model, as_array, as_model
from zkcred.errors import MalformedInput

_SAMPLE = 1024  # values kept of a tensor
_FEWEST = 64  # values that vary; with fewer, unrelated tensors could correlate by chance
_CLOSE = 0.8  # the correlation from which a tensor counts as a base's
_SAME = 0.99  # the correlation from which a sample adds nothing to an earlier one
_EXCERPT = 32  # consecutive values by which a tensor is recognised among raw bytes
_EXACT = 256  # values kept of a tensor to the last bit
_FEWEST_EXACT = 12  # of those, that must be found beyond what chance explains
_LARGE = 1 << 16  # values; smaller arrays are searched together


@dataclass(frozen=True)
class _Sample:
    name: str
    direction: Array


class BaseDetector:
    """Keeps a little of each matrix of every base, since an earlier round's is as good a leak."""

    def __init__(self) -> None:
        self._samples: dict[int, list[_Sample]] = {}  # by the size of the tensor
        self._excerpts: dict[bytes, str] = {}
        self._exact: dict[bytes, str] = {}  # the bits of some float32 values of a tensor
        self._lock = threading.RLock()

    def remember(self, base: Model) -> None:
        with self._lock:
            for name, tensor in as_model(base).items():
                if tensor.ndim < 2:  # a vector is never marked, so it is no secret
                    continue
                direction = _direction(tensor)
                if direction is not None and self._match(tensor, _SAME) is None:
                    samples = self._samples.setdefault(tensor.size, [])
                    for each in (direction, _direction(tensor.T)):
                        samples += [] if each is None else [_Sample(name, each)]
                if len(bits := _precise_bits(tensor)) >= _FEWEST:
                    self._exact[bits.tobytes()] = name
                excerpt = tensor.flat[:_EXCERPT]
                if len(np.unique(excerpt)) > _EXCERPT / 2:
                    self._excerpts[excerpt.tobytes()] = name

    def require_absent(self, payload: object, where: str) -> None:
        """Refuse nested mappings and lists that hold a base's tensor, or one that is close."""
        with self._lock:
            arrays: list[Array] = []
            name = self._find(payload, arrays) or self._find_exact(arrays)
        if name is not None:
            raise MalformedInput(
                f"{where} holds the unmarked tensor {name!r}, or one close to it, so it is not "
                "sent; take it out, and let a client that needs an earlier model keep its own copy"
            )

    def _find(self, value: object, arrays: list[Array]) -> str | None:
        """It also gathers the payload's `arrays`."""
        torch = sys.modules.get("torch")
        if isinstance(value, np.ndarray) or (torch and isinstance(value, torch.Tensor)):
            return self._match(value, _CLOSE, arrays)
        if isinstance(value, bytes | bytearray):
            return next((name for part, name in self._excerpts.items() if part in value), None)
        if isinstance(value, Mapping):
            value = list(value.values())
        if not isinstance(value, list | tuple):
            return None
        if _is_numbers(value) and (name := self._match(value, _CLOSE, arrays)):
            return name
        return next(filter(None, (self._find(each, arrays) for each in value)), None)

    def _find_exact(self, arrays: list[Array]) -> str | None:
        """A large payload holds some of any values by chance, and as many of their neighbours."""
        floats = [each for each in arrays if each.dtype.kind == "f" and each.itemsize >= 4]
        small = [each.ravel() for each in floats if 0 < each.size < _LARGE]
        groups = [each for each in floats if each.size >= _LARGE]
        for group in [*groups, np.concatenate(small)] if small else groups:
            present = np.sort(widen(group).ravel().view(np.uint32))
            for packed, name in self._exact.items():
                bits = np.frombuffer(packed, np.uint32)
                if _count_in(present, bits) >= _FEWEST_EXACT + 4 * _count_in(present, bits ^ 2):
                    return name
        return None

    def _match(self, value: object, least: float, arrays: list[Array] | None = None) -> str | None:
        try:
            tensor = as_array(value)
        except MalformedInput:  # text, or rows of unequal length
            return None
        if arrays is not None:
            arrays.append(tensor)
        samples = self._samples.get(tensor.size)
        direction = _direction(tensor) if samples else None
        if not samples or direction is None:
            return None
        for sample in reversed(samples):
            if abs(np.dot(sample.direction, direction)) >= least:
                return sample.name
        return None


def _is_numbers(value: object) -> bool:
    """Whether nested lists begin as `tolist` would make them."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float)


def _precise_bits(tensor: Array) -> Array:
    """Distinct values from all over a tensor that need all of float32, and so are rare."""
    if tensor.dtype.kind != "f" or tensor.itemsize < 4:
        return np.empty(0, np.uint32)
    places = np.random.default_rng(0).choice(tensor.size, min(_EXACT, tensor.size), replace=False)
    bits = np.unique(widen(tensor.flat[places]).view(np.uint32))
    return np.asarray(bits[bits % 256 != 0])


def _count_in(ordered: Array, values: Array) -> int:
    places = np.searchsorted(ordered, values).clip(max=len(ordered) - 1)
    return int(np.count_nonzero(ordered[places] == values))


def _direction(tensor: Array) -> Array | None:
    """A sample, centred and of length one, so that the dot product of two is their correlation."""
    count = min(_SAMPLE, tensor.size)
    places = np.random.default_rng(0).choice(tensor.size, count, replace=False)
    values = np.nan_to_num(widened(tensor.flat[places]).real.astype(float), posinf=0, neginf=0)
    if count < _FEWEST or np.count_nonzero(values != np.median(values)) < _FEWEST:
        return None
    values -= values.mean()
    return np.asarray(values / np.linalg.norm(values), np.float32)
