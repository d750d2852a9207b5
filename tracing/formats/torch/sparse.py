"""Sparse tensors, as a pruned model may be saved: values, and their places in a dense tensor."""

from dataclasses import dataclass

import numpy as np

from tracing.formats.damage import Damage, parsed
from tracing.formats.torch.inert_pickle import Call
from tracing.formats.torch.tensors import Checkpoint, StorageView, size_of, tensor_call
from tracing.models import TensorSpec
from zkcred.arrays import Array

SPARSE = "torch._utils._rebuild_sparse_tensor"


@dataclass(frozen=True)
class SparseTensor:
    """COO lists each value's coordinates. CSR lists where each row starts, and then the columns."""

    checkpoint: Checkpoint
    layout: str
    spec: TensorSpec
    values: StorageView
    places: list[StorageView]

    def load(self) -> Array:
        places = [self.checkpoint.load(view) for view in self.places]
        if self.layout != "coo":
            starts, others = places
            lines = np.searchsorted(starts, np.arange(len(others)), side="right") - 1
            places = [np.stack([lines, others] if self.layout == "csr" else [others, lines])]
        dense = np.zeros(self.spec.shape, self.spec.dtype)
        # A place that is listed twice holds the sum.
        parsed(np.add.at, dense, tuple(places[0]), self.checkpoint.load(self.values))
        return dense


def sparse_tensor(checkpoint: Checkpoint, tensor: Call) -> SparseTensor:
    match tensor.arguments:
        case [Call(arguments=["torch.sparse_coo"]), [indices, values, size, *_]]:
            layout, parts, axes = "coo", [values, indices], [2]
        case [
            Call(arguments=["torch.sparse_csr" | "torch.sparse_csc" as name]),
            [starts, others, values, size],
        ]:
            layout, parts, axes = name[-3:], [values, starts, others], [1, 1]
        case _:
            raise Damage("it is sparse in blocks, or in no known way; save it as a dense tensor")
    calls = list(filter(None, map(tensor_call, parts)))
    if len(calls) < len(parts):
        raise Damage("its values or their places are missing")
    stored, *places = map(checkpoint.checked_view, calls)
    shape = size_of(size)
    if [len(view.spec.shape) for view in places] != axes or places[0].spec.shape[0] < 1:
        raise Damage("it is a batch of sparse tensors, or has no axes")
    if any(view.spec.dtype.kind != "i" for view in places):
        raise Damage("its places are not whole numbers")
    # Otherwise a few places could each stand for a whole slice, and take any time to fill.
    coordinates = places[0].spec.shape[0] if layout == "coo" else 2
    if stored.spec.shape != (places[-1].spec.shape[-1], *shape[coordinates:]):
        raise Damage("its values and their places disagree")
    return SparseTensor(checkpoint, layout, TensorSpec(stored.spec.dtype, shape), stored, places)
