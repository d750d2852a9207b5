"""Check a layout that came from someone else, before a copy is written from it.

A writer trusts its layout. But an operator whose code ran when a sealed copy was loaded could take
the copy, and with it the recipient's secret.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tracing.formats.catalogue import format_of_suffix
from tracing.formats.damage import Damage, parsed
from tracing.formats.folder_files import is_plain
from tracing.formats.layout import FOLDER, Layout
from tracing.formats.model_file import stored_specs
from tracing.formats.npz_file import is_text_array
from tracing.formats.side_files import is_found_by_name
from tracing.formats.torch.writer import is_plain_skeleton
from tracing.models import TensorSpec, dtype_named

_DATA_SUFFIXES = {".json", ".txt", ".md", ".yaml", ".yml", ".jinja"} | {
    *(".model", ".spm", ".vocab", ".bpe", ".codes", ".tiktoken")  # tokenizers
}
_STORAGE = re.compile(r"data/[\w.-]+")
_SUFFIX = re.compile(r"(\.\w+)?", re.ASCII)


def check_layout(
    layout: Layout, specs: Mapping[str, TensorSpec], can_tie: Callable[[str, str], bool]
) -> None:
    """Raise `Damage` unless it lays out just these tensors. `can_tie` judges two of their names."""
    _check_file(layout, "", specs, can_tie)
    if layout.format != FOLDER:
        return
    paths = [*layout.shards, *layout.variants, *layout.side_files]
    distinct = {str(PurePosixPath(path)).casefold() for path in paths}
    if len(distinct) < len(paths) or not all(map(is_plain, paths)):
        raise Damage("its layout names a file twice, or one outside its folder")
    stored = set()
    for shard in layout.shards.values():
        _check_file(shard.layout, shard.prefix, specs, can_tie)
        stored |= {(shard.prefix, name) for name in shard.layout.tensors}
    if {prefix + name for prefix, name in stored} != specs.keys():
        raise Damage("its shards and its tensors disagree")
    for variant in layout.variants.values():
        if not stored.issuperset((variant.prefix, name) for name in variant.layout.tensors):
            raise Damage("a variant holds a tensor that no shard does")
        # It has the shard's shapes, and types of its own.
        own = {
            variant.prefix + name: TensorSpec(
                number_type(dtype), specs[variant.prefix + name].shape
            )
            for name, (dtype, _) in variant.layout.tensors.items()
        }
        _check_file(variant.layout, variant.prefix, own, can_tie)


def _check_file(
    layout: Layout,
    prefix: str,
    specs: Mapping[str, TensorSpec],
    can_tie: Callable[[str, str], bool],
) -> None:
    own = {name: specs[prefix + name] for name in layout.tensors if prefix + name in specs}
    if stored_specs(own) != layout.tensors:
        raise Damage("its layout and its tensors disagree")
    for name, other in layout.ties.items():
        if not (name in own and other in own and can_tie(prefix + name, prefix + other)):
            raise Damage("its layout ties tensors that differ")
    if not _SUFFIX.fullmatch(layout.suffix):  # an error advises the recipient to use it
        raise Damage("its layout has a suffix that is none")
    # With a pickle among its members, an .npz file would also be a checkpoint.
    if layout.format == "npz" and not all(map(is_text_array, layout.side_files.values())):
        raise Damage("its archive holds other things than arrays")
    if layout.format == "torch":
        storages = all(map(_STORAGE.fullmatch, layout.side_files))
        if not (storages and is_plain_skeleton(layout.skeleton)):
            raise Damage("its checkpoint would run code when it is loaded")


def number_type(name: str) -> np.dtype[Any]:
    if not re.fullmatch(r"bool|(u?int|b?float|complex)\d+(_\w+)?", name, re.ASCII):
        raise Damage("a tensor is not of numbers")
    return parsed(dtype_named, name)


def possible_code(layout: Layout | None) -> list[str]:
    """The files of a folder that are not known to be mere data."""
    if layout is None or layout.format != FOLDER:
        return []
    # A loader goes by a file's name, and one format's header can be another's code.
    misnamed = [
        path
        for path, file in (layout.shards | layout.variants).items()
        if format_of_suffix(Path(path).suffix) != file.layout.format
    ]
    return misnamed + [path for path in layout.side_files if not _is_data(Path(path))]


def _is_data(path: Path) -> bool:
    if any(part.startswith(".") for part in path.parts):  # editors and shells obey hidden files
        return False
    if "." not in path.name:  # LICENSE is data, and Makefile is not
        return is_found_by_name(path)
    return path.suffix in _DATA_SUFFIXES
