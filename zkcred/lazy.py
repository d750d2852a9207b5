"""Exports that load on first use, so that a process pays only for the modules that it runs."""

import sys
from importlib import import_module
from typing import Any


def export_lazily(package: str, **homes: str) -> None:
    """Export each name from the module that `homes` gives for it. A submodule is its own home."""

    def fetch(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = import_module(homes[name])
        return home if homes[name] == f"{package}.{name}" else getattr(home, name)

    namespace = vars(sys.modules[package])
    namespace.setdefault("__all__", list(homes))
    namespace.update(__getattr__=fetch, __dir__=lambda: [*namespace, *homes])  # PEP 562
