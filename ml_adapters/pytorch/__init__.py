"""Live PyTorch modules: trace their outputs, and give them marks that survive distillation."""

from tracing.extras import require

require("torch", "torch", "marking a PyTorch module")

from ml_adapters.pytorch.outputs import judge_outputs, tied_inputs, trace_outputs  # noqa: E402
from ml_adapters.pytorch.rehearsal import audit  # noqa: E402
from ml_adapters.pytorch.releases import ModuleRelease, open_release, release  # noqa: E402
from ml_adapters.pytorch.suspects import margin_certificate, trace  # noqa: E402
from ml_adapters.pytorch.training import as_tensor  # noqa: E402

__all__ = [
    "ModuleRelease",
    "as_tensor",
    "audit",
    "judge_outputs",
    "margin_certificate",
    "open_release",
    "release",
    "tied_inputs",
    "trace",
    "trace_outputs",
]
