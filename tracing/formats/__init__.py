"""Model files and folders, in every format that is read or written."""

from tracing.formats.dispatch import CORE, layout_for
from tracing.formats.layout import Layout
from tracing.formats.limits import DEFAULT_LIMITS, Limits
from tracing.formats.lora import refuse_bare_adapter
from tracing.formats.model_file import ModelFile
from tracing.models import describe
from zkcred.errors import MalformedInput, ZkcredError
from zkcred.outputs import PathLike

__all__ = [
    "DEFAULT_LIMITS",
    "Layout",
    "Limits",
    "ModelFile",
    "describe",
    "layout_for",
    "open_model",
    "write_model",
]

write_model = CORE.write_model


def open_model(
    path: PathLike, *, limits: Limits = DEFAULT_LIMITS, suspect: bool = False
) -> ModelFile:
    """Open a model file or folder in any format, without reading any tensor yet.

    In a `suspect`, junk is skipped instead of refused. Only a suspect may be ONNX or GGUF.
    """
    model = CORE.open_model(path, limits=limits, suspect=suspect)
    try:
        if not model:
            cause = f" ({model.skipped[0]})" if model.skipped else ""
            raise MalformedInput(f"{path} holds no tensors{cause}; give a file of model weights")
        refuse_bare_adapter(model.specs, path, suspect)
    except ZkcredError:
        model.close()
        raise
    return model
