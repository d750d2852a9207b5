"""List the tensors of PyTorch checkpoints in a file's `Contents`."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from tracing.formats.contents import Contents
from tracing.formats.damage import MOST_ELEMENTS, Damage
from tracing.formats.junk import Origin
from tracing.formats.limits import REAL_GROWTH
from tracing.formats.torch.checkpoint_tree import suspect_tensors
from tracing.formats.torch.inert_pickle import Call
from tracing.formats.torch.sparse import SPARSE, SparseTensor, sparse_tensor
from tracing.formats.torch.tensors import Checkpoint, StorageView, quantiser_of, strided_view
from tracing.models import TensorSpec, dtype_named
from zkcred.arrays import Array

_USUAL_TYPES = ("float32", "float16", "bfloat16")


class TensorListing:
    """One file may hold several checkpoints, as TorchScript's attributes and constants are."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._listed: list[tuple[Checkpoint, StorageView]] = []
        self._inflated: tuple[int, str] | None = None  # a checkpoint keeps the last such storage
        contents.origins = lambda: [_origin(*listed) for listed in self._listed]

    def add_all(self, checkpoint: Checkpoint) -> None:
        """Every tensor of a suspect's pickle, or none if they are too many."""
        found = []
        for named in suspect_tensors(checkpoint.root):
            self._contents.count_tensors(1)
            found.append(named)
        self.add_pickled(checkpoint, found)

    def add_pickled(
        self, checkpoint: Checkpoint, tensors: Iterable[tuple[str, Call]]
    ) -> dict[str, StorageView]:
        contents = self._contents
        views: dict[str, StorageView] = {}
        for name, tensor in tensors:
            try:
                if tensor.function == SPARSE and contents.suspect:
                    self._add_sparse(name, sparse_tensor(checkpoint, tensor))
                    continue
                view, quantiser = checkpoint.checked_view(tensor), quantiser_of(tensor)
            except Damage as error:
                contents.reject(name, error)
                continue
            views[name] = view
            if quantiser is None:
                self.add_view(name, checkpoint, view)
            elif contents.suspect:
                real = TensorSpec(np.dtype(np.float32), view.spec.shape)
                load = partial(checkpoint.load_quantised, view, quantiser)
                self._add(name, real, load, checkpoint, view)
            else:
                contents.reject(
                    name, "it is quantised; give the checkpoint from before quantisation"
                )
        return views

    def add_view(self, name: str, checkpoint: Checkpoint, view: StorageView) -> None:
        self._add(name, view.spec, partial(checkpoint.load, view), checkpoint, view)

    def add_bare_storages(self, checkpoint: Checkpoint) -> None:
        """Without its pickle a storage has no type or shape. Tracing finds a tensor by content."""
        for key, size in checkpoint.sizes.items():
            for dtype in map(dtype_named, _USUAL_TYPES):
                if size % dtype.itemsize == 0 and size < MOST_ELEMENTS:
                    view = strided_view(key, dtype, 0, [size // dtype.itemsize], [1])
                    self.add_view(f"storage {key} as {dtype.name}", checkpoint, view)

    def _add_sparse(self, name: str, sparse: SparseTensor) -> None:
        checkpoint, unpacked = sparse.checkpoint, sparse.spec.nbytes
        for view in (sparse.values, *sparse.places):
            unpacked += max(view.spec.nbytes, checkpoint.sizes[view.storage])
        self._contents.add(name, sparse.spec, sparse.load, unpacked)
        self._listed.append((checkpoint, sparse.values))

    def _add(
        self,
        name: str,
        spec: TensorSpec,
        load: Callable[[], Array],
        checkpoint: Checkpoint,
        view: StorageView,
    ) -> None:
        unpacked, storage = view.spec.nbytes, (id(checkpoint), view.storage)
        if view.storage in checkpoint.deflated:  # however small the view, all of it is inflated
            size = checkpoint.sizes[view.storage]
            if storage != self._inflated or size > REAL_GROWTH * checkpoint.deflated[view.storage]:
                unpacked = max(unpacked, size)
            self._inflated = storage
        self._contents.add(name, spec, load, unpacked)
        self._listed.append((checkpoint, view))


def _origin(checkpoint: Checkpoint, view: StorageView) -> Origin:
    size = checkpoint.sizes[view.storage]
    spanned = min(view.span, view.spec.size) * view.spec.dtype.itemsize
    stored = spanned * checkpoint.deflated.get(view.storage, size) // max(size, 1)
    return Origin((id(checkpoint), view), stored, spanned == size, (id(checkpoint), view.storage))
