"""Read the files that PyTorch saves a model in, without PyTorch."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress

from tracing.formats import Layout
from tracing.formats.archive import open_archive
from tracing.formats.catalogue import FORMATS
from tracing.formats.contents import Contents
from tracing.formats.damage import Damage
from tracing.formats.detection import NotAModel
from tracing.formats.limits import OverLimit
from tracing.formats.mapped_file import MappedFile
from tracing.formats.model_file import raw_bytes, stored_specs
from tracing.formats.torch.checkpoint_tree import suspect_tensors
from tracing.formats.torch.exported import list_exported
from tracing.formats.torch.legacy import open_legacy
from tracing.formats.torch.listing import TensorListing
from tracing.formats.torch.pruning import NoStateDict, PrunedCheckpoint
from tracing.formats.torch.records import PICKLE, TorchRecords, records_of
from tracing.formats.torch.tensors import Checkpoint, StorageView, tensor_call
from tracing.formats.torch.writer import skeleton, was_written_here
from zkcred.errors import UnsupportedModel

_KEPT_SUFFIXES = (*FORMATS["torch"].suffixes, ".tar")  # as in checkpoint.pth.tar
_CONSTANTS = "constants.pkl"


def read_torch(contents: Contents) -> Callable[[], Layout] | None:
    """What `torch.save`, TorchScript and `pickle.dump` write."""
    file = contents.mapped()
    if file.read(0, 2) != b"PK":
        checkpoint = open_legacy(contents, file)
        if not contents.suspect:
            return _read_base(contents, checkpoint, is_a_copy=False)
        TensorListing(contents).add_all(checkpoint)
        return None
    records = _open_records(contents, file)
    if PICKLE not in records.members:
        raise Damage("its first folder has no pickle")
    if not contents.suspect:
        checkpoint = records.unpickled(PICKLE, "data")
        return _read_base(contents, checkpoint, is_a_copy=was_written_here(file))
    listing = TensorListing(contents)
    _list_or_salvage(records, listing, [PICKLE], "data")
    if _CONSTANTS in records.members:
        _list_or_salvage(records, listing, [_CONSTANTS], "constants")
    return None


def read_package(contents: Contents) -> None:
    """What `torch.package` writes: pickles under any names, which share their storages."""
    records = _open_records(contents, contents.mapped())
    pickles = [
        name
        for name, member in records.members.items()
        if member.file_size and not name.endswith((".storage", ".py", "debug_pkl", "_id"))
        if not name.endswith(("extern_modules", "version", "byteorder"))
    ]
    _list_or_salvage(records, TensorListing(contents), pickles, ".data")


def read_exported(contents: Contents) -> None:
    list_exported(_open_records(contents, contents.mapped()), TensorListing(contents))
    if not contents.specs and not contents.skipped:
        raise UnsupportedModel(
            f"{contents.path} is an exported program with no stored weights, as AOTInductor "
            "compiles them in; save the model's state_dict()"
        )


def _open_records(contents: Contents, file: MappedFile) -> TorchRecords:
    with open_archive(contents.path, contents.limits) as archive:
        return TorchRecords(contents, file, records_of(archive), contents.count_values)


def _list_or_salvage(
    records: TorchRecords, listing: TensorListing, pickles: list[str], folder: str
) -> None:
    """List a suspect's tensors. Where junk puts a pickle past a limit, list its bare storages."""
    contents = records.contents
    try:
        for name in pickles:
            _list_pickle(records, listing, name, folder)
    except OverLimit as error:
        storages = dataclasses.replace(records, count_values=lambda count: None)
        listing.add_bare_storages(storages.checkpoint(None, 0, folder))
        contents.leave_unread(f"names and shapes went unread, since {error}")


def _list_pickle(records: TorchRecords, listing: TensorListing, name: str, folder: str) -> None:
    contents = records.contents
    try:
        checkpoint = records.unpickled(name, folder)
    except Damage as error:
        if name == PICKLE:
            raise
        contents.skipped.append(f"{name[:200]!r} is not a pickle ({str(error)[:200]})")
        return
    if contents.path.suffix == ".distcp" and _is_one_chunk(checkpoint):
        raise NotAModel(f"{contents.path} is a part of a distributed checkpoint; give its folder")
    # Freezing makes a script's weights constants. Otherwise they are a few numbers of its code.
    if name != _CONSTANTS or _holds_a_matrix(checkpoint):
        listing.add_all(checkpoint)


def _holds_a_matrix(checkpoint: Checkpoint) -> bool:
    for _, tensor in suspect_tensors(checkpoint.root):
        with suppress(Damage):
            if len(checkpoint.checked_view(tensor).spec.shape) > 1:
                return True
    return False


def _is_one_chunk(checkpoint: Checkpoint) -> bool:
    return not checkpoint.sizes or tensor_call(checkpoint.root) is not None


def _read_base(
    contents: Contents, checkpoint: Checkpoint, *, is_a_copy: bool
) -> Callable[[], Layout]:
    path = contents.path
    try:
        pruned = PrunedCheckpoint(checkpoint, is_a_copy=is_a_copy)
    except NoStateDict:
        raise UnsupportedModel(
            f"{path} holds a pickled object, not a state dict of plain tensors; "
            "save module.state_dict(), with any sharded or quantised tensors made whole"
        ) from None
    views = TensorListing(contents).add_pickled(checkpoint, pruned.tensors)

    def layout() -> Layout:
        if pruned.faults:
            raise UnsupportedModel(f"in {path}, {pruned.faults[0]}")
        first: dict[StorageView, str] = {}
        owners = {name: first.setdefault(view, name) for name, view in views.items()}
        ties = {name: owner for name, owner in owners.items() if owner != name}
        return Layout(
            format="torch",
            suffix=path.suffix if path.suffix in _KEPT_SUFFIXES else ".pt",
            tensors=stored_specs(contents.specs),
            ties=ties,
            skeleton=skeleton(pruned.root, contents.specs, ties),
            side_files={
                f"data/{each.key}": bytes(raw_bytes(each.array)) for each in pruned.constants
            },
            left_out=tuple(pruned.left_out),
            reasons=pruned.left_out,
        )

    return layout
