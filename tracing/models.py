"""What can be said of a model's tensors without reading them: their dtypes and shapes."""

import math
from collections.abc import Callable, Generator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from zkcred.arrays import Array, LazyModel, Model
from zkcred.threads import in_threads


class TensorSpec(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class DescribedModel(LazyModel):
    """A lazy model that knows each tensor's dtype and shape beforehand."""

    def __init__(self, specs: Mapping[str, TensorSpec], fetch: Callable[[str], Array]) -> None:
        super().__init__(specs, fetch)
        self.specs = specs


def describe(model: Model) -> Mapping[str, TensorSpec]:
    """Give each tensor's dtype and shape, fetching the tensors only if there is no other way."""
    if isinstance(model, DescribedModel):
        return model.specs
    return {name: TensorSpec(array.dtype, array.shape) for name, array in model.items()}


def made_ahead(
    make: Callable[[str], Array], specs: Mapping[str, TensorSpec]
) -> Generator[Array, None, None]:
    """Each tensor in order, while other threads make the next few."""
    return in_threads((partial(make, name), spec.nbytes) for name, spec in specs.items())


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (slow to import; teaches NumPy these names)
    return np.dtype(name)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works the name out anew each time, which shows over thousands of tensors."""
    return dtype.name


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether it is a real floating type: NumPy's own, bfloat16 or an 8-bit float."""
    return dtype.kind == "f" or dtype.type.__name__.startswith(("bfloat", "float"))
