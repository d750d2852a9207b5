"""What the library means by a model: a mapping of names to NumPy arrays, fetched lazily."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from zkcred.errors import MalformedInput

Array: TypeAlias = NDArray[Any]
Model: TypeAlias = Mapping[str, Array]
ModelLike: TypeAlias = Mapping[str, Any] | Sequence[Any]


class LazyModel(Mapping[str, Array]):
    """A model that calls `fetch(name)` at each access and keeps nothing in memory."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Array]) -> None:
        self._names = dict.fromkeys(names)
        self._fetch = fetch

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def as_array(value: Any, name: str = "the value") -> Array:
    """View an array or a framework's tensor as a NumPy array, copying only off a device."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            value = _from_torch(torch, value)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MalformedInput(f"{name} is not a dense array of numbers: {error}") from error
    if array.dtype.kind in "OSUMm" or array.dtype.type is np.void:
        raise MalformedInput(f"{name} is a {type(value).__name__}, not an array of numbers")
    return array


def _from_torch(torch: Any, tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not dtype.startswith(("bfloat16", "float8")):
        return tensor.numpy(force=True)
    import ml_dtypes

    bits = torch.int16 if tensor.element_size() == 2 else torch.uint8
    return tensor.view(bits).numpy().view(getattr(ml_dtypes, dtype))


def as_model(state: ModelLike) -> Model:
    """View a mapping of arrays or tensors as a model. A list is named "0", "1", ..."""
    if isinstance(state, LazyModel):
        return state
    if isinstance(state, list | tuple):
        state = {str(index): value for index, value in enumerate(state)}
    if not isinstance(state, Mapping):
        raise MalformedInput(
            f"a model is a mapping of names to arrays, not a {type(state).__name__}; "
            "pass module.state_dict(), or open a file with tracing.open_model(path)"
        )
    mapping = state
    for name in mapping:
        if not isinstance(name, str):
            raise MalformedInput(f"a tensor's name must be text, not {name!r}")
    return LazyModel(mapping, lambda name: as_array(mapping[name], f"tensor {name!r}"))
