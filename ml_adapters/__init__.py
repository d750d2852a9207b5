"""Thin bindings to ML frameworks. Each loads on first use, and with it its framework."""

from importlib import import_module
from typing import Any

import tracing


def __getattr__(name: str) -> Any:
    if name in ("open_model", "write_model"):
        return getattr(tracing, name)
    if name in ("blackbox", "flower", "gnss", "llm", "nvflare", "pytorch"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
