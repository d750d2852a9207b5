"""A Hugging Face folder as one model, whose weight files are read as one mapping."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from tracing.formats import folder_files
from tracing.formats.contents import Contents, encodable
from tracing.formats.detection import NotAModel, UnreadFormat
from tracing.formats.folder_layout import folder_layout
from tracing.formats.folder_plan import FolderPlan
from tracing.formats.layout import Layout
from tracing.formats.limits import Limits, OverLimit
from tracing.formats.model_file import ModelFile
from tracing.formats.open_files import OpenFiles
from zkcred.errors import MalformedInput, ZkcredError

_DISTRIBUTED = ".metadata"  # the file that lists a torch.distributed.checkpoint


class _Shards:
    """The weight files of a folder."""

    def __init__(self, contents: Contents, open_file: Callable[[Path], ModelFile]) -> None:
        self._contents, self.files = contents, OpenFiles(open_file, most=32)

    def relative(self, path: Path) -> str:
        return path.relative_to(self._contents.path).as_posix()

    def prefix(self, part: Path) -> str:
        """What the names of a subfolder's tensors begin with."""
        return "" if part == self._contents.path else self.relative(part) + "/"

    def file(self, path: Path) -> ModelFile:
        return self.files.file(path)

    def add(self, path: Path, prefix: str) -> None:
        file, contents = self.file(path), self._contents
        contents.limits.check_tensors(contents.path, len(contents.specs) + len(file))
        for name, spec in file.specs.items():
            contents.add(prefix + name, spec, partial(self.files.fetch, path, name), unpacked=0)
        contents.skipped += [f"{self.relative(path)!r}: {line}" for line in file.skipped]
        contents.unread += file.unread

    def first_taken_name(self, path: Path, prefix: str) -> str | None:
        """The first tensor of this file whose name is taken."""
        taken = self._contents.specs
        return next((name for name in self.file(path) if prefix + name in taken), None)

    def close(self) -> None:
        self.files.close()


def read_folder(
    contents: Contents, open_file: Callable[[Path], ModelFile]
) -> Callable[[], Layout] | None:
    shards = contents.resources.enter_context(closing(_Shards(contents, open_file)))
    if not contents.suspect:
        return _read_base(contents, shards)
    _read_suspect(contents, shards)
    return None


def _read_base(contents: Contents, shards: _Shards) -> Callable[[], Layout]:
    """Read the weights that a copy holds."""
    plan = FolderPlan(contents.path, shards.files, contents.limits)
    if not plan.models:
        if (metadata := contents.path / _DISTRIBUTED).is_file():
            shards.file(metadata)  # which is refused with its format's name
        raise _no_weights(contents.path)
    for prefix, weights in plan.models.items():
        for path in weights.files:
            if (name := shards.first_taken_name(path, prefix)) is not None:
                raise MalformedInput(f"{name!r} is in {path} and in another shard; remove one")
            shards.add(path, prefix)
        if weights.index_file is not None:
            for name, shard in folder_files.weight_map(weights.index_file, contents.limits).items():
                if prefix + name not in contents.specs:
                    raise MalformedInput(
                        f"{weights.index_file.parent / shard} lacks {name!r}, "
                        "which the index lists; download it again"
                    )
    return partial(folder_layout, contents, plan, shards.files)


def _read_suspect(contents: Contents, shards: _Shards) -> None:
    """Read every model file, since the one that a loader would take may be a decoy."""
    folder = contents.path
    failures: dict[Path, Exception] = {}
    read: set[Path] = set()
    root = folder.resolve()
    # Where two files hold the same name, the safetensors file comes first and keeps it.
    for path in sorted(folder_files.walk(folder), key=lambda path: path.suffix != ".safetensors"):
        try:
            linked = path.is_symlink()  # only a link is resolved, which is slow in a deep folder
            if linked and not folder_files.is_confined(folder, path):
                raise MalformedInput(f"{path} links outside its folder; copy the file in")
            if not path.is_file():
                continue
            target = path.resolve() if linked else root / path.relative_to(folder)
            if target in read:
                continue
            read.add(target)
            prefix = shards.prefix(path.parent)
            while shards.first_taken_name(path, encodable(prefix)) is not None:
                prefix += path.name + "/"
        except (ZkcredError, OSError) as error:
            if type(error) is not NotAModel or folder_files.looks_like_weights(path):
                failures[path] = error
        else:
            shards.add(path, encodable(prefix))
    _require_shards(folder, contents.limits, failures, bool(contents.specs))
    if not contents.specs:
        weights = [path for path in failures if _may_be_weights(path, failures[path])]
        raise failures[weights[0]] if weights else _no_weights(folder)
    for failure in failures.values():  # repr escapes any control characters in a file's name
        line = repr(str(failure))[1:-1]
        if isinstance(failure, OverLimit | UnreadFormat):
            contents.leave_unread(line)
        else:
            contents.skipped.append(line)


def _may_be_weights(path: Path, failure: Exception) -> bool:
    named = path.name == _DISTRIBUTED or folder_files.looks_like_weights(path)
    return named or isinstance(failure, OverLimit | UnreadFormat)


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
