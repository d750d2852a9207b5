"""Write a model as a file or a folder, one tensor at a time."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeAlias

import numpy as np

from tracing.formats.catalogue import FORMATS, format_of_suffix
from tracing.formats.folder_files import is_plain, walk
from tracing.formats.layout import FOLDER, Layout, Shard
from tracing.formats.model_file import ModelFile, layout_specs
from tracing.formats.open_files import OpenFiles
from tracing.formats.opening import open_stored
from tracing.formats.variants import rounded
from tracing.models import DescribedModel, TensorSpec, describe
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.model_digest import digest
from zkcred.outputs import PathLike

Writer: TypeAlias = Callable[[Model, Layout | None, Path], None]


def write_model(model: ModelLike, layout: Layout | None, path: PathLike) -> None:
    """Write a model as `layout` describes, or else in the format that `path`'s suffix names.

    Each tensor is fetched once, and at most two are held. The write is not atomic: give it a
    path from `zkcred.outputs.staged`.
    """
    in_memory = isinstance(model, dict | list)
    model, layout = as_model(model), layout_for(path, layout)
    if layout.tensors:
        model = _as_laid_out(model, layout)
    elif in_memory:
        model = DescribedModel(describe(model), model.__getitem__)
    write = _write_folder if layout.format == FOLDER else _write_file
    write(model, layout, Path(path))


def layout_for(path: PathLike, layout: Layout | None) -> Layout:
    """The layout that `write_model` would use. Refuses a suffix that promises another format."""
    path = Path(path)
    named = format_of_suffix(path.suffix.lower())
    layout = layout or Layout(format=named or "safetensors", suffix=path.suffix)
    for shard in (*layout.shards.values(), *layout.variants.values()):
        _require_writer(shard.layout.format)
    if layout.format != FOLDER:
        _require_writer(layout.format)
        if named not in (None, layout.format):
            raise MalformedInput(
                f"a copy keeps its model's format, {FORMATS[layout.format].title}; "
                f"name it {path.stem}{layout.suffix} instead of {path.name}"
            )
    return layout


def is_as_written(copy: ModelFile, layout: Layout | None) -> bool:
    """Whether it holds what `write_model` puts beside the tensors, which no digest covers.

    Anything more could be unmarked weights. Hidden files, which systems add, are ignored.
    """
    if layout is None or layout.format != FOLDER:
        return copy.path.is_file() and not _has_extras(copy)
    folder = copy.path
    found = {path.relative_to(folder).as_posix() for path in walk(folder)}
    if {name for name in found if not Path(name).name.startswith(".")} != layout.files:
        return False
    if any((folder / name).read_bytes() != data for name, data in layout.side_files.items()):
        return False
    with closing(OpenFiles(open_stored, most=32)) as files:
        for relative, variant in layout.variants.items():
            expected = digest(_rounded_tensors(variant, layout, folder, files))
            with open_stored(folder / relative) as written:
                if digest(written) != expected:
                    return False
        weights = (*layout.shards, *layout.variants)
        return not any(_has_extras(files.file(folder / relative)) for relative in weights)


def _has_extras(file: ModelFile) -> bool:
    """Whether it holds anything that a copy of it would leave out."""
    try:
        return bool(file.layout.left_out)
    except UnsupportedModel:  # an earlier version's release may hold what is now taken for a secret
        return False


def _require_writer(name: str) -> str:
    """Where a format's writer is. Refuses a format that has none."""
    if name not in FORMATS:
        raise UnsupportedModel(f"the layout's format {name!r} is unknown; upgrade zkcred")
    entry = FORMATS[name]
    if entry.writer is None:
        raise UnsupportedModel(f"{entry.title} files are never written; use safetensors")
    return entry.writer


def _write_file(model: Model, layout: Layout, path: Path) -> None:
    resolve_name(_require_writer(layout.format))(model, layout, path)


def _write_folder(model: Model, layout: Layout, folder: Path) -> None:
    def place(relative: str) -> Path:
        if not is_plain(relative):
            raise MalformedInput(f"the layout names {relative!r}, which is outside the folder")
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        return folder / relative

    def tensors_of(shard: Shard) -> Model:
        return DescribedModel(layout_specs(shard.layout), lambda name: model[shard.prefix + name])

    folder.mkdir()
    for relative, shard in layout.shards.items():
        _write_file(tensors_of(shard), shard.layout, place(relative))
    for relative, data in layout.side_files.items():
        place(relative).write_bytes(data)
    # From the files, since marking and hashing each tensor once is enough.
    with closing(OpenFiles(open_stored, most=32)) as files:
        for relative, variant in layout.variants.items():
            tensors = _rounded_tensors(variant, layout, folder, files)
            _write_file(tensors, variant.layout, place(relative))


def _rounded_tensors(variant: Shard, layout: Layout, folder: Path, files: OpenFiles) -> Model:
    specs = layout_specs(variant.layout)
    homes = {
        name: folder / relative
        for relative, shard in layout.shards.items()
        if shard.prefix == variant.prefix
        for name in shard.layout.tensors
    }
    return DescribedModel(specs, lambda name: rounded(files.fetch(homes[name], name), specs[name]))


def _as_laid_out(model: Model, layout: Layout) -> Model:
    """View `model` in the layout's order, and refuse any tensor that the layout does not expect."""
    specs = layout_specs(layout)
    if strays := specs.keys() ^ model.keys():
        raise MalformedInput(f"the model and its layout disagree on whether {min(strays)!r} exists")

    def fetch(name: str) -> Array:
        array = model[name]
        if TensorSpec(np.dtype(array.dtype.type), array.shape) != specs[name]:
            raise MalformedInput(
                f"tensor {name!r} is {array.dtype.name} {array.shape}, "
                f"but its layout says {specs[name].dtype.name} {specs[name].shape}"
            )
        return array

    return DescribedModel(specs, fetch)
