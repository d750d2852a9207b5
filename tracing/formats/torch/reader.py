"""Read what `torch.save` writes, in its zip format or its older one, without PyTorch."""

import io
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import IO, Any, cast

import numpy as np

from tracing.formats import Layout
from tracing.formats.archive import data_offset, open_archive, read_member
from tracing.formats.catalogue import FORMATS
from tracing.formats.contents import Contents
from tracing.formats.damage import Damage, truncated
from tracing.formats.detection import NotAModel
from tracing.formats.mapped_file import MappedFile
from tracing.formats.model_file import stored_specs
from tracing.formats.torch import inert_pickle
from tracing.formats.torch.checkpoint_tree import NoStateDict, PrunedCheckpoint, suspect_tensors
from tracing.formats.torch.inert_pickle import Call
from tracing.formats.torch.tensors import Checkpoint, StorageView, quantiser_of, storage_of
from tracing.formats.torch.writer import skeleton
from tracing.models import TensorSpec
from zkcred.arrays import Array
from zkcred.errors import UnsupportedModel

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_KEPT_SUFFIXES = (*FORMATS["torch"].suffixes, ".tar")  # as in checkpoint.pth.tar


def read_torch(contents: Contents) -> Callable[[], Layout] | None:
    path, file = contents.path, contents.mapped()
    open_checkpoint = _open_zip if file.read(0, 2) == b"PK" else _open_legacy
    checkpoint = open_checkpoint(contents, file)
    if contents.suspect:
        _add_tensors(contents, checkpoint, suspect_tensors(checkpoint.root))
        return None
    try:
        pruned = PrunedCheckpoint(checkpoint.root, steps=16 * checkpoint.pickle_size)
    except NoStateDict:
        raise UnsupportedModel(
            f"{path} holds a pickled object, not a state dict of plain tensors; "
            "save module.state_dict(), with any sharded or quantised tensors made whole"
        ) from None
    views = _add_tensors(contents, checkpoint, pruned.tensors)

    def layout() -> Layout:
        first: dict[StorageView, str] = {}
        owners = {name: first.setdefault(view, name) for name, view in views.items()}
        ties = {name: owner for name, owner in owners.items() if owner != name}
        return Layout(
            format="torch",
            suffix=path.suffix if path.suffix in _KEPT_SUFFIXES else ".pt",
            tensors=stored_specs(contents.specs),
            ties=ties,
            skeleton=skeleton(pruned.root, contents.specs, ties),
            left_out=tuple(pruned.left_out),
        )

    return layout


def _add_tensors(
    contents: Contents, checkpoint: Checkpoint, tensors: Iterable[tuple[str, Call]]
) -> dict[str, StorageView]:
    views: dict[str, StorageView] = {}
    for name, tensor in tensors:
        try:
            view, quantiser = checkpoint.checked_view(tensor), quantiser_of(tensor)
        except Damage as error:
            contents.reject(name, error)
            continue
        views[name] = view
        if quantiser is None:
            contents.add(name, view.spec, partial(checkpoint.load, view), view.spec.nbytes)
        elif contents.suspect:
            real = TensorSpec(np.dtype(np.float32), view.spec.shape)
            load = partial(checkpoint.load_quantised, view, quantiser)
            contents.add(name, real, load, view.spec.nbytes)
        else:
            contents.reject(name, "it is quantised; give the checkpoint from before quantisation")
    return views


def _open_zip(contents: Contents, file: MappedFile) -> Checkpoint:
    archive = contents.resources.enter_context(open_archive(contents.path, contents.limits))
    pickle = next(name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
    folder = pickle.removesuffix("data.pkl")
    records = {
        member.filename.removeprefix(folder): member
        for member in archive.infolist()
        if member.filename.startswith(folder)
    }
    contents.check_unpacked(sum(m.file_size for m in records.values()))
    size = records["data.pkl"].file_size
    contents.limits.check_header(contents.path, size)
    storages = {
        name.removeprefix("data/"): member
        for name, member in records.items()
        if name.startswith("data/")
    }
    contents.limits.check_tensors(contents.path, len(storages))
    root = inert_pickle.load(io.BytesIO(read_member(archive, records["data.pkl"])), size, [])
    order = records.get("byteorder")
    swapped = order is not None and order.file_size == 3 and read_member(archive, order) == b"big"
    inflate = lru_cache(maxsize=1)(partial(read_member, archive))  # views may share a storage

    def read(key: str, start: int, spec: TensorSpec) -> Array:
        member = storages[key]
        if member.compress_type == zipfile.ZIP_STORED:
            elements = file.array(data_offset(file, member) + start, spec)
        else:
            data = inflate(member)
            if start + spec.nbytes > len(data):
                raise Damage("it is shorter than the archive says")
            elements = np.frombuffer(data, spec.dtype, spec.size, start)
        return elements.byteswap() if swapped else elements

    return Checkpoint(root, size, {key: m.file_size for key, m in storages.items()}, read)


def _open_legacy(contents: Contents, file: MappedFile) -> Checkpoint:
    """Five pickles, then each storage: its number of elements, and its bytes."""
    references: list[Call] = []
    with file.map() as pages:

        def next_pickle() -> Any:
            longest = contents.limits.max_header_bytes
            value = inert_pickle.load(cast(IO[bytes], pages), longest, references)
            contents.limits.check_header(contents.path, pages.tell())
            return value

        if _LEGACY_MAGIC.to_bytes(10, "little") not in pages[:32]:
            raise NotAModel(
                f"{contents.path} is a pickle, not a checkpoint; save it with torch.save"
            )
        _magic, _version, _system, root, keys = (next_pickle() for _ in range(5))
        end = size = pages.tell()
    elements = {}
    for reference in references:
        with suppress(Damage):  # not every persistent id is a storage
            key, dtype = storage_of(reference)
            elements[key] = dtype
    if not isinstance(keys, list | tuple | dict):
        raise Damage("it does not list its storages")
    starts, sizes = {}, {}
    for key in filter(lambda key: isinstance(key, str), keys):
        if key not in elements:
            raise Damage("it has a storage of no known type")
        starts[key] = end + 8
        sizes[key] = int.from_bytes(file.read(end, 8), "little") * elements[key].itemsize
        end = starts[key] + sizes[key]
        if end > file.size:
            raise truncated(contents.path)
    return Checkpoint(root, size, sizes, lambda key, at, spec: file.array(starts[key] + at, spec))
