"""Fingerprint copies of a model, trace a leak, and certify the finding."""

from typing import TYPE_CHECKING, Any

from zkcred.lazy import lazy_export

if TYPE_CHECKING:
    from tracing.federation import Federation
    from tracing.formats import open_model, write_model
    from tracing.judgement.replay import Judgement, judge
    from tracing.records.finding import Finding, Verdict
    from tracing.records.receipts import Receipt
    from tracing.records.suspects import Answers
    from tracing.registry.registry import Registry
    from tracing.registry.release import Release

__all__ = [
    "Answers",
    "Federation",
    "Finding",
    "Judgement",
    "Receipt",
    "Registry",
    "Release",
    "Verdict",
    "judge",
    "open_model",
    "write_model",
]

_HOMES = {
    "Answers": "records.suspects",
    "Federation": "federation",
    "Finding": "records.finding",
    "Judgement": "judgement.replay",
    "Receipt": "records.receipts",
    "Registry": "registry.registry",
    "Release": "registry.release",
    "Verdict": "records.finding",
    "judge": "judgement.replay",
    "open_model": "formats",
    "write_model": "formats",
}


def __getattr__(name: str) -> Any:
    return lazy_export(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return __all__
