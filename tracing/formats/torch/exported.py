"""The archives of `torch.export.save`: bare storages, and JSON that says how to view them."""

import posixpath

import msgspec

from tracing.formats.damage import Damage, parsed
from tracing.formats.torch.listing import TensorListing
from tracing.formats.torch.records import OLD_EXPORT, TorchRecords, nested_checkpoint
from tracing.formats.torch.tensors import Checkpoint, StorageView, strided_view
from tracing.models import dtype_named

_FOLDERS = ("data/weights", "data/constants")
_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64"], 1)),
    **dict(enumerate(["float16", "float32", "float64"], 6)),
    **dict(enumerate(["complex64", "complex128", "bool", "bfloat16"], 10)),
    **dict(enumerate(["uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"], 28)),
    **dict(enumerate(["float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"], 32)),
}


class _ExportedInt(msgspec.Struct):
    as_int: int


class _ExportedView(msgspec.Struct):
    dtype: int
    sizes: list[_ExportedInt]
    strides: list[_ExportedInt]
    storage_offset: _ExportedInt


class _ExportedTensor(msgspec.Struct):
    path_name: str
    use_pickle: bool = False  # its record is a checkpoint, as for a tensor subclass
    tensor_meta: _ExportedView | None = None


class _ExportedTable(msgspec.Struct):
    config: dict[str, msgspec.Raw]


def list_exported(records: TorchRecords, listing: TensorListing) -> None:
    """Earlier versions of PyTorch put a whole checkpoint in one record instead."""
    for name in records.members:
        folder = posixpath.dirname(name)
        if folder in _FOLDERS and name.endswith("_config.json"):
            _list_table(records, listing, name, folder)
        elif name == OLD_EXPORT or (folder in _FOLDERS and name.endswith(".pt")):
            try:
                listing.add_all(_nested(records, name))
            except Damage as error:
                records.contents.reject(name, error)


def _list_table(records: TorchRecords, listing: TensorListing, table: str, folder: str) -> None:
    contents = records.contents
    try:
        entries = parsed(msgspec.json.Decoder(_ExportedTable).decode, records.header(table)).config
    except Damage as error:
        contents.reject(table, error)
        return
    contents.count_tensors(len(entries))
    storages = records.checkpoint(None, 0, folder)
    for name, text in entries.items():
        try:
            contents.count_values(len(text) // 16)
            entry = parsed(msgspec.json.Decoder(_ExportedTensor).decode, text)
            key = entry.path_name.lower()
            if entry.use_pickle:
                listing.add_all(_nested(records, f"{folder}/{key}"))
            else:
                listing.add_view(name, storages, storages.checked(_view(key, entry.tensor_meta)))
        except Damage as error:
            contents.reject(name, error)


def _nested(records: TorchRecords, name: str) -> Checkpoint:
    if name not in records.members:
        raise Damage("its record is missing")
    return nested_checkpoint(records.contents, records.read(name), records.count_values)


def _view(key: str, view: _ExportedView | None) -> StorageView:
    if view is None or view.dtype not in _DTYPES:
        raise Damage("its type is not supported")
    shape, strides = ([n.as_int for n in numbers] for numbers in (view.sizes, view.strides))
    dtype = dtype_named(_DTYPES[view.dtype])
    return strided_view(key, dtype, view.storage_offset.as_int, shape, strides)
