"""Recognise a federation's unmarked weights among whatever else is sent to a client.

This catches mistakes, such as a record that holds the last round's model. It compares tensors of
equal size, so it misses weights that were cut up, joined, transposed or compressed.
"""

import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tracing.federation.tensors import widened
from zkcred.arrays import Array, Model, as_array, as_model
from zkcred.errors import MalformedInput

_SAMPLE = 1024  # values kept of a tensor
_FEWEST = 64  # values that vary; with fewer, unrelated tensors could correlate by chance
_CLOSE = 0.8  # the correlation from which a tensor counts as a base's
_SAME = 0.99  # the correlation from which a sample adds nothing to an earlier one
_EXCERPT = 32  # consecutive values by which a tensor is recognised among raw bytes


@dataclass(frozen=True)
class _Sample:
    name: str
    direction: Array


class BaseDetector:
    """Keeps a little of each matrix of every base, since an earlier round's is as good a leak."""

    def __init__(self) -> None:
        self._samples: dict[int, list[_Sample]] = {}  # by the size of the tensor
        self._excerpts: dict[bytes, str] = {}
        self._lock = threading.RLock()

    def remember(self, base: Model) -> None:
        with self._lock:
            for name, tensor in as_model(base).items():
                if tensor.ndim < 2:  # a vector is never marked, so it is no secret
                    continue
                direction = _direction(tensor)
                if direction is not None and self._match(tensor, _SAME) is None:
                    self._samples.setdefault(tensor.size, []).append(_Sample(name, direction))
                excerpt = tensor.flat[:_EXCERPT]
                if len(np.unique(excerpt)) > _EXCERPT / 2:
                    self._excerpts[excerpt.tobytes()] = name

    def require_absent(self, payload: object, where: str) -> None:
        """Refuse nested mappings and lists that hold a base's tensor, or one that is close."""
        with self._lock:
            name = self._find(payload)
        if name is not None:
            raise MalformedInput(
                f"{where} holds the unmarked tensor {name!r}, or one close to it, so it is not "
                "sent; take it out, and let a client that needs an earlier model keep its own copy"
            )

    def _find(self, value: object) -> str | None:
        torch = sys.modules.get("torch")
        if isinstance(value, np.ndarray) or (torch and isinstance(value, torch.Tensor)):
            return self._match(value, _CLOSE)
        if isinstance(value, bytes | bytearray):
            return next((name for part, name in self._excerpts.items() if part in value), None)
        if isinstance(value, Mapping):
            value = list(value.values())
        if not isinstance(value, list | tuple):
            return None
        if _is_numbers(value) and (name := self._match(value, _CLOSE)):
            return name
        return next(filter(None, map(self._find, value)), None)

    def _match(self, value: object, least: float) -> str | None:
        try:
            tensor = as_array(value)
        except MalformedInput:  # text, or rows of unequal length
            return None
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


def _direction(tensor: Array) -> Array | None:
    """A sample, centred and of length one, so that the dot product of two is their correlation."""
    count = min(_SAMPLE, tensor.size)
    places = np.random.default_rng(0).choice(tensor.size, count, replace=False)
    values = np.nan_to_num(widened(tensor.flat[places]).real.astype(float), posinf=0, neginf=0)
    if count < _FEWEST or np.count_nonzero(values != np.median(values)) < _FEWEST:
        return None
    values -= values.mean()
    return np.asarray(values / np.linalg.norm(values), np.float32)
