"""Keep the caller's own weights out of a readout. Its module may be a recipient's copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zkcred.errors import MalformedInput


class _Operands(TorchDispatchMode):
    """Notes where the operands of every operation are stored, so that a view is no disguise."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.addresses: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.addresses |= _addresses((args, kwargs))
        return func(*args, **(kwargs or {}))


def _addresses(values: Any) -> set[int]:
    found = set()
    for value in tree_leaves(values):
        if isinstance(value, Tensor):
            try:
                found.add(value.untyped_storage().data_ptr())
            except RuntimeError:  # it has no storage of its own, as if it is sparse
                found.add(id(value))
    return found - {0}


@contextmanager
def weights_unused(module: nn.Module) -> Iterator[None]:
    """Refuse a block that computes with any tensor of the module's state."""
    state = list(module.state_dict(keep_vars=True).values())  # kept, so no address is reused
    with _Operands() as operands:
        yield
    if operands.addresses & _addresses(state):
        raise MalformedInput(
            "`forward` uses your own module's weights, which could carry a recipient's mark; "
            "it must use only the module that it is given"
        )
