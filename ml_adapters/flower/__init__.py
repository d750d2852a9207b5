"""Flower: `Traced` wraps the server's strategy, and `TracedClientApp` replaces `ClientApp`."""

from typing import TYPE_CHECKING, Any

from tracing.extras import require
from zkcred.lazy import lazy_export

if TYPE_CHECKING:
    from ml_adapters.flower.client import TracedClientApp, credential_mod
    from ml_adapters.flower.strategy import Traced
    from ml_adapters.flower.tramark import TraMarkStrategy

__all__ = ["TraMarkStrategy", "Traced", "TracedClientApp", "credential_mod"]

# A node starts a process for every message, and must not pay for the server's imports.
_HOMES = {
    "TraMarkStrategy": "tramark",
    "Traced": "strategy",
    "TracedClientApp": "client",
    "credential_mod": "client",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        require("flwr", "flower", "A Flower federation")
    return lazy_export(__name__, _HOMES, name)
