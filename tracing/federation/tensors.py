"""Hold what clients and frameworks return to the names, shapes and dtypes of the base."""

from collections.abc import Iterator

import numpy as np

from tracing.carriers.spread.floats import widen
from tracing.models import is_float
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput


def checked(state: ModelLike, base: Model, whose: str) -> Iterator[tuple[str, Array]]:
    """Each tensor, widened, if the base has its like. Some of the base's may be absent."""
    model = as_model(state)
    if not model:
        raise MalformedInput(f"{whose} holds no tensors")
    for name in model:
        if name not in base:
            raise MalformedInput(
                f"{whose} has a tensor {name!r} that the federation's model lacks; keep its names"
            )
        tensor = widened(model[name])
        if tensor.shape != base[name].shape:
            raise MalformedInput(
                f"{name!r} has the shape {tensor.shape} in {whose}, not {base[name].shape}"
            )
        if np.iscomplexobj(tensor) and not np.iscomplexobj(base[name]):
            raise MalformedInput(f"{name!r} holds complex values in {whose}; leave it out")
        if not np.isfinite(tensor).all() and not np.array_equal(tensor, widened(base[name])):
            raise MalformedInput(f"{name!r} holds NaN or infinite values in {whose}; leave it out")
        yield name, tensor


def require_finite(model: Model, base: Model, whose: str) -> None:
    """Refuse a tensor that has overflowed. With many infinities it would pass for a mask."""
    for _ in checked(model, base, whose):
        pass


def completed(state: ModelLike, base: Model) -> dict[str, Array]:
    """The base with `state`'s tensors, in the base's dtypes: Flower averages counters to floats."""
    tensors = checked(state, base, "the new model")
    return dict(base) | {name: cast_like(tensor, base[name]) for name, tensor in tensors}


def conformed(state: ModelLike, base: Model) -> dict[str, Array]:
    """Like `completed`, but refuses a model that lacks any of the base's tensors."""
    model = as_model(state)
    whole = completed(model, base)
    for name in base:
        if name not in model:
            raise MalformedInput(f"the new model lacks the tensor {name!r}; give the whole model")
    return whole


def change_from(old: Array, new: Array) -> Array:
    """new - old, widened. A mask's infinities do not subtract, and are no change."""
    old, new = widened(old), widened(new)
    return np.subtract(new, old, out=np.zeros(old.shape, old.dtype), where=np.isfinite(old))


def moved(tensor: Array, change: Array) -> Array:
    """The sum in `tensor`'s dtype. Without a change, even a 64-bit integer stays exact."""
    return cast_like(widened(tensor) + change, tensor) if change.any() else tensor


def widened(tensor: Array) -> Array:
    """The tensor in a dtype that can hold differences and means of its kind."""
    if is_float(tensor.dtype) and tensor.itemsize <= 4:
        return widen(tensor)
    return tensor.astype(np.result_type(tensor, np.float64), copy=False)


def cast_like(values: Array, like: Array) -> Array:
    """A new array of `like`'s dtype; counters and flags take the nearest whole value."""
    return np.array(np.rint(values) if like.dtype.kind in "biu" else values, like.dtype, order="C")
