"""A file that lies inside another, and is read from memory as a `MappedFile` is from disk."""

from typing import Protocol

import numpy as np

from tracing.formats.damage import Damage
from tracing.models import TensorSpec
from zkcred.arrays import Array


class ByteSource(Protocol):
    size: int

    def read(self, offset: int, count: int) -> bytes: ...

    def array(self, offset: int, spec: TensorSpec) -> Array: ...


class HeldBytes:
    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def read(self, offset: int, count: int) -> bytes:
        self._require(offset + count)
        return self._data[offset : offset + count]

    def array(self, offset: int, spec: TensorSpec) -> Array:
        self._require(offset + spec.nbytes)
        array = np.frombuffer(self._data, spec.dtype, spec.size, offset).reshape(spec.shape)
        return array if array.flags.aligned else array.copy()

    def _require(self, end: int) -> None:
        if end > self.size:
            raise Damage("it is shorter than its file says")
