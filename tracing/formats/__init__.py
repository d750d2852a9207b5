"""Model files and folders. `catalogue.py` lists the formats."""

from tracing.formats.layout import Layout
from tracing.formats.limits import DEFAULT_LIMITS, Limits
from tracing.formats.model_file import ModelFile
from tracing.formats.opening import open_model, open_stored
from tracing.formats.writing import layout_for, write_model
from tracing.models import describe

__all__ = [
    "DEFAULT_LIMITS",
    "Layout",
    "Limits",
    "ModelFile",
    "describe",
    "layout_for",
    "open_model",
    "open_stored",
    "write_model",
]
