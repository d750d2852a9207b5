"""Open and write a model in any of a set of formats, each imported when a file needs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from tracing.formats.contents import open_file
from tracing.formats.detection import detect
from tracing.formats.folder import open_folder, write_folder
from tracing.formats.layout import Format, Layout
from tracing.formats.limits import DEFAULT_LIMITS, Limits
from tracing.formats.model_file import ModelFile, layout_specs
from tracing.models import DescribedModel, TensorSpec, describe
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.outputs import PathLike

_TITLES = {
    "safetensors": "safetensors",
    "npz": ".npz",
    "torch": "PyTorch",
    "onnx": "ONNX",
    "gguf": "GGUF",
}
_SUFFIXES = {
    ".safetensors": "safetensors",
    ".npz": "npz",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin"), "torch"),
    ".onnx": "onnx",
    ".gguf": "gguf",
}
_WRITABLE: dict[str, Format] = {"safetensors": "safetensors", "npz": "npz", "torch": "torch"}


@dataclass(frozen=True)
class Formats:
    """Each format's reader and writer, spelled "module:function"."""

    readers: Mapping[str, str]
    writers: Mapping[str, str]

    def open_model(
        self, path: PathLike, *, limits: Limits = DEFAULT_LIMITS, suspect: bool = False
    ) -> ModelFile:
        """Open a model file or folder, whatever its suffix, without reading any tensor yet.

        In a `suspect`, junk is skipped instead of refused, and weights are sought everywhere.
        """
        path = Path(path)
        if path.is_dir():
            return open_folder(
                path, limits, suspect, lambda part: self._open(part, limits, suspect)
            )
        return self._open(path, limits, suspect)

    def write_model(self, model: ModelLike, layout: Layout | None, path: PathLike) -> None:
        """Write a model as `layout` describes, or else in the format that `path`'s suffix names.

        Each tensor is fetched once, and at most two are held. The write is not atomic: give it a
        path from `zkcred.outputs.staged`.
        """
        path, in_memory, model = Path(path), isinstance(model, dict | list), as_model(model)
        layout = layout_for(path, layout)
        if layout.tensors:
            model = _as_laid_out(model, layout)
        elif in_memory:
            model = DescribedModel(describe(model), model.__getitem__)
        if layout.format == "folder":
            write_folder(model, layout, path, self._write)
        else:
            self._write(model, layout, path)

    def _open(self, path: Path, limits: Limits, suspect: bool) -> ModelFile:
        kind = detect(path, limits)
        if kind not in _WRITABLE and not suspect:
            raise UnsupportedModel(
                f"{path} is in {_TITLES[kind]} format, which can only be traced; "
                "give the checkpoint that it was exported from"
            )
        return open_file(resolve_name(self.readers[kind]), path, limits, suspect)

    def _write(self, model: Model, layout: Layout, path: Path) -> None:
        resolve_name(self.writers[layout.format])(model, layout, path)


def layout_for(path: PathLike, layout: Layout | None) -> Layout:
    """The layout that `write_model` would use. Refuses a suffix that promises another format."""
    path = Path(path)
    named = _SUFFIXES.get(path.suffix.lower())
    if layout is None:
        if named and named not in _WRITABLE:
            raise UnsupportedModel(f"{_TITLES[named]} files are never written; use safetensors")
        return Layout(format=_WRITABLE[named or "safetensors"], suffix=path.suffix)
    if layout.format != "folder" and named not in (None, layout.format):
        raise MalformedInput(
            f"a copy keeps its model's format, {_TITLES[layout.format]}; "
            f"name it {path.stem}{layout.suffix} instead of {path.name}"
        )
    return layout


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


CORE = Formats(
    readers={
        "safetensors": "tracing.formats.safetensors_file:read_safetensors",
        "npz": "tracing.formats.npz_file:read_npz",
        "torch": "tracing.formats.torch.reader:read_torch",
        "onnx": "tracing.formats.onnx.reader:read_onnx",
        "gguf": "tracing.formats.gguf_file:read_gguf",
    },
    writers={
        "safetensors": "tracing.formats.safetensors_file:write_safetensors",
        "npz": "tracing.formats.npz_file:write_npz",
        "torch": "tracing.formats.torch.writer:write_torch",
    },
)
