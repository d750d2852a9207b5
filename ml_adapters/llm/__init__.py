"""Trace a language model, or a model of embeddings, through an OpenAI-compatible API."""

from tracing.extras import require

for _module in ("torch", "transformers", "openai"):
    require(_module, "llm", "tracing a language model's answers")

from ml_adapters.llm.client import EndpointError  # noqa: E402
from ml_adapters.llm.endpoints import judge, trace_endpoint, trace_transcript  # noqa: E402
from ml_adapters.llm.rehearsal import forecast_tokens  # noqa: E402

__all__ = ["EndpointError", "forecast_tokens", "judge", "trace_endpoint", "trace_transcript"]
