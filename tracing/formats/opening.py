"""Open a model file or folder, whatever its suffix, without reading any tensor yet."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from tracing.formats.catalogue import FORMATS
from tracing.formats.detection import detect
from tracing.formats.folder import read_folder
from tracing.formats.folder_files import walk
from tracing.formats.limits import DEFAULT_LIMITS, NO_LIMITS, Limits, OverLimit
from tracing.formats.model_file import ModelFile
from tracing.formats.packed import unread_packing
from zkcred.errors import MalformedInput, UnsupportedModel, ZkcredError
from zkcred.outputs import PathLike

_SMALLEST_WEIGHT = 1024  # numbers; a suspect without any such tensor shows no mark


def open_model(
    path: PathLike, *, limits: Limits = DEFAULT_LIMITS, suspect: bool = False
) -> ModelFile:
    """Open a model file or folder in any format.

    In a `suspect`, junk is skipped instead of refused, and weights are sought everywhere.
    Only a suspect may be in a format that is never written, such as ONNX.
    """
    path = Path(path)
    model = _open(path, limits, suspect)
    try:
        if model.unread and all(spec.size < _SMALLEST_WEIGHT for spec in model.specs.values()):
            raise MalformedInput(model.unread[0])
        if suspect and (line := unread_packing(model)):
            model.skipped.insert(0, line)
            model.unread.append(line)
        if not model:
            cause = f" ({model.skipped[0]})" if model.skipped else ""
            raise MalformedInput(f"{path} holds no tensors{cause}; give a file of model weights")
    except ZkcredError:
        model.close()
        raise
    return model


def open_stored(path: Path, limits: Limits = NO_LIMITS) -> ModelFile:
    """Open a file or folder that zkcred wrote. It may hold any tensors, or none."""
    return _open(path, limits, suspect=False)


def _open(path: Path, limits: Limits, suspect: bool) -> ModelFile:
    if not path.is_dir():
        return _open_file(path, limits, suspect)
    shares = _shares_of_limits(path, limits) if suspect else {}

    def open_file(file: Path) -> ModelFile:
        return _open_file(file, shares.get(file, limits), suspect)

    return ModelFile(partial(read_folder, open_file=open_file), path, limits, suspect)


def _shares_of_limits(folder: Path, limits: Limits) -> dict[Path, Limits]:
    """Each model file gets an equal part of the limits or, if that is more, a part by its size.

    So neither a project's other files nor many tiny models crowd out the real one.
    """
    files = list(walk(folder))
    equal_part = replace(limits, shared_by=max(1, len(files)))
    sizes = {path: _size_if_a_model(path, equal_part) for path in files}
    count, total = sum(map(bool, sizes.values())), sum(sizes.values())
    return {
        path: replace(limits, shared_by=min(count, total // size)) if size else equal_part
        for path, size in sizes.items()
    }


def _size_if_a_model(path: Path, limits: Limits) -> int:
    try:
        if not path.is_symlink():  # which is not read until it is known to stay in the folder
            with suppress(OverLimit):
                detect(path, limits)
        return path.stat().st_size
    except (ZkcredError, OSError):
        return 0


def _open_file(path: Path, limits: Limits, suspect: bool) -> ModelFile:
    entry = FORMATS[detect(path, limits)]
    if entry.writer is None and not suspect:
        raise UnsupportedModel(
            f"{path} is in {entry.title} format, which can only be traced; "
            "give the checkpoint that it was exported from"
        )
    return ModelFile(resolve_name(entry.reader), path, limits, suspect)
