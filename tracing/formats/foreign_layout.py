"""Check a layout that came from someone else, before a copy is written from it.

A writer trusts its layout. But an operator whose code ran when a sealed copy was loaded could take
the copy, and with it the recipient's secret.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from tracing.formats.damage import Damage, parsed
from tracing.formats.folder_files import is_plain
from tracing.formats.layout import FOLDER, Layout
from tracing.formats.model_file import stored_specs
from tracing.formats.torch.writer import is_plain_skeleton
from tracing.models import TensorSpec, dtype_named

_DATA_SUFFIXES = {"", ".json", ".txt", ".md", ".yaml", ".yml", ".jinja"} | {
    *(".model", ".spm", ".vocab", ".bpe", ".codes", ".tiktoken")  # tokenizers
}
_STORAGE = re.compile(r"data/[\w.-]+")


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
    paths = map(PurePosixPath, layout.side_files)
    return [
        str(path)
        for path in paths
        if path.suffix not in _DATA_SUFFIXES or any(part[0] == "." for part in path.parent.parts)
    ]
