"""A Hugging Face folder as one model: its shards read as one mapping, and written back."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from threading import Lock
from typing import TypeAlias

from tracing.formats import folder_files
from tracing.formats.contents import encodable, no_layout
from tracing.formats.detection import NotAModel
from tracing.formats.layout import Layout, Shard
from tracing.formats.limits import Limits, OverLimit
from tracing.formats.model_file import ModelFile, layout_specs, stored_specs
from tracing.models import DescribedModel, TensorSpec
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput, ZkcredError

Writer: TypeAlias = Callable[[Model, Layout, Path], None]

_MOST_OPEN = 32  # some systems allow a process only 256 descriptors


class _Shards:
    """The weight files of a folder, of which only those used last are kept open."""

    def __init__(self, folder: Path, limits: Limits, open_file: Callable[[Path], ModelFile]):
        self.folder = folder
        self.specs: dict[str, TensorSpec] = {}
        self.skipped: list[str] = []
        self._limits = limits
        self._open_file = open_file
        self._places: dict[str, tuple[Path, str]] = {}
        self._open: dict[Path, ModelFile] = {}
        self._lock = Lock()

    def relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def file(self, path: Path) -> ModelFile:
        file = self._open.pop(path) if path in self._open else self._open_file(path)
        if len(self._open) >= _MOST_OPEN:
            self._open.pop(next(iter(self._open))).close()
        self._open[path] = file
        return file

    def add(self, path: Path, prefix: str) -> None:
        file = self.file(path)
        self._limits.check_tensors(self.folder, len(self.specs) + len(file))
        for name, spec in file.specs.items():
            self.specs[prefix + name] = spec
            self._places[prefix + name] = path, name
        self.skipped += [f"{self.relative(path)!r}: {line}" for line in file.skipped]

    def clash(self, path: Path, prefix: str) -> str | None:
        """The first tensor of this file whose name is taken."""
        return next((name for name in self.file(path) if prefix + name in self.specs), None)

    def fetch(self, name: str) -> Array:
        path, local_name = self._places[name]
        with self._lock:
            return self.file(path)[local_name]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def open_folder(
    folder: Path, limits: Limits, suspect: bool, open_file: Callable[[Path], ModelFile]
) -> ModelFile:
    shards = _Shards(folder, limits, open_file)
    with ExitStack() as resources:
        resources.callback(shards.close)
        layout = _read_suspect(shards, limits) if suspect else _read_base(shards, limits)
        return ModelFile(
            shards.specs,
            shards.fetch,
            layout=layout,
            resources=resources.pop_all(),
            skipped=shards.skipped,
        )


def _read_base(shards: _Shards, limits: Limits) -> Callable[[], Layout]:
    """Read the weights that `from_pretrained` would load."""
    folder = shards.folder
    parts = folder_files.components(folder, limits)
    prefixes: dict[Path, str] = {}
    indexes = []
    for part in parts:
        paths, index = folder_files.weight_files(part, limits)
        prefix = "" if part == folder else shards.relative(part) + "/"
        for path in paths:
            if (name := shards.clash(path, prefix)) is not None:
                raise MalformedInput(f"{name!r} is in {path} and in another shard; remove one")
            shards.add(path, prefix)
            prefixes[path] = prefix
        if index is not None:
            indexes.append(index)
            for name, shard in folder_files.weight_map(index, limits).items():
                if prefix + name not in shards.specs:
                    raise MalformedInput(
                        f"{part / shard} lacks {name!r}, which the index lists; download it again"
                    )
    if not prefixes:
        raise _no_weights(folder)

    def layout() -> Layout:
        sides = indexes + [
            p for part in parts for p in folder_files.side_files(folder, part, limits)
        ]
        for path in sides:
            limits.check_header(path, path.stat().st_size)
        layouts = {
            shards.relative(path): Shard(prefix, shards.file(path).layout)
            for path, prefix in prefixes.items()
        }
        outside = folder_files.left_out(folder, {*prefixes, *sides})
        inside = [
            f"{at}: {what}" for at, shard in layouts.items() for what in shard.layout.left_out
        ]
        return Layout(
            format="folder",
            suffix="",
            tensors=stored_specs(shards.specs),
            shards=layouts,
            side_files={shards.relative(path): path.read_bytes() for path in sides},
            left_out=(*(shards.relative(path) + "/" * path.is_dir() for path in outside), *inside),
        )

    return layout


def _read_suspect(shards: _Shards, limits: Limits) -> Callable[[], Layout]:
    """Read every model file, since the one that a loader would take may be a decoy."""
    folder = shards.folder
    failures: dict[Path, Exception] = {}
    read: set[Path] = set()
    for path in sorted(folder_files.walk(folder), key=lambda path: path.suffix != ".safetensors"):
        try:
            if not folder_files.is_confined(folder, path):
                raise MalformedInput(f"{path} links outside its folder; copy the file in")
            if path.is_file() and path.resolve() not in read:
                read.add(path.resolve())
                prefix = "" if path.parent == folder else shards.relative(path.parent) + "/"
                while shards.clash(path, encodable(prefix)) is not None:
                    prefix += path.name + "/"
                shards.add(path, encodable(prefix))
        except OverLimit:
            raise
        except (ZkcredError, OSError) as error:
            if not isinstance(error, NotAModel) or folder_files.looks_like_weights(path):
                failures[path] = error
    _require_shards(folder, limits, failures, bool(shards.specs))
    if not shards.specs:
        causes = (
            error for path, error in failures.items() if folder_files.looks_like_weights(path)
        )
        raise next(causes, _no_weights(folder))
    shards.skipped += [repr(str(error))[1:-1] for error in failures.values()]
    return no_layout(folder)


def _require_shards(
    folder: Path, limits: Limits, failures: dict[Path, Exception], found_weights: bool
) -> None:
    """Refuse half a download, before an investigation is spent on it."""
    index = folder_files.usual_weights(folder)
    if index is None or not folder_files.is_index(index) or not index.is_file():
        return
    try:
        paths = folder_files.shard_paths(index, limits)
    except MalformedInput as error:
        failures[index] = error
        return
    absent = [path for path in paths if path in failures or not path.is_file()]
    # With none of its shards here, an index is a leftover from another set of weights.
    if absent and (len(absent) < len(paths) or not found_weights):
        cause = failures.get(absent[0], f"the shard {absent[0]} is missing; restore it")
        remedy = f", or remove {index.name} to trace what is left" if found_weights else ""
        raise MalformedInput(f"{cause}{remedy}")


def _no_weights(folder: Path) -> MalformedInput:
    return MalformedInput(f"{folder} holds no weights; give the model's own folder, or its file")


def write_folder(model: Model, layout: Layout, folder: Path, write_file: Writer) -> None:
    def place(relative: str) -> Path:
        if not folder_files.is_plain(relative):
            raise MalformedInput(f"the layout names {relative!r}, which is outside the folder")
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        return folder / relative

    folder.mkdir()
    for relative, shard in layout.shards.items():
        write_file(_part(model, shard), shard.layout, place(relative))
    for relative, data in layout.side_files.items():
        place(relative).write_bytes(data)


def _part(model: Model, shard: Shard) -> Model:
    return DescribedModel(layout_specs(shard.layout), lambda name: model[shard.prefix + name])
