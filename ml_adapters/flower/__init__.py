"""Flower: `Traced` wraps the server's strategy, and `TracedClientApp` replaces `ClientApp`."""

from typing import TYPE_CHECKING

from tracing.extras import require
from zkcred.lazy import export_lazily

if TYPE_CHECKING:
    from ml_adapters.flower.client import TracedClientApp, credential_mod, update_mod
    from ml_adapters.flower.legacy import TracedServerApp, TracedWorkflow
    from ml_adapters.flower.strategy import Traced
    from ml_adapters.flower.traced_run import hand_out
    from ml_adapters.flower.tramark import TraMarkStrategy

__all__ = [
    "TraMarkStrategy",
    "Traced",
    "TracedClientApp",
    "TracedServerApp",
    "TracedWorkflow",
    "credential_mod",
    "hand_out",
    "update_mod",
]

require("flwr", "flower", "A Flower federation")
# A node starts a process for every message, and must not pay for the server's imports.
export_lazily(
    __name__,
    TraMarkStrategy="ml_adapters.flower.tramark",
    Traced="ml_adapters.flower.strategy",
    TracedClientApp="ml_adapters.flower.client",
    TracedServerApp="ml_adapters.flower.legacy",
    TracedWorkflow="ml_adapters.flower.legacy",
    credential_mod="ml_adapters.flower.client",
    hand_out="ml_adapters.flower.traced_run",
    update_mod="ml_adapters.flower.client",
)
