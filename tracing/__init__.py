"""Fingerprint copies of a model, trace a leak, and certify the finding."""

from typing import TYPE_CHECKING

from zkcred.lazy import export_lazily

if TYPE_CHECKING:
    from tracing.federation import Federation as Federation
    from tracing.formats import open_model as open_model
    from tracing.formats import write_model as write_model
    from tracing.formats.sealed_model import unseal as unseal
    from tracing.judgement.public import PublicJudgement as PublicJudgement
    from tracing.judgement.public import judge_public as judge_public
    from tracing.judgement.replay import judge as judge
    from tracing.judgement.ruling import Judgement as Judgement
    from tracing.records.finding import Finding as Finding
    from tracing.records.finding import Verdict as Verdict
    from tracing.records.receipts import Receipt as Receipt
    from tracing.records.suspects import Answers as Answers
    from tracing.registry.registry import Registry as Registry
    from tracing.registry.release import Release as Release

export_lazily(
    __name__,
    Answers="tracing.records.suspects",
    Federation="tracing.federation",
    Finding="tracing.records.finding",
    Judgement="tracing.judgement.ruling",
    PublicJudgement="tracing.judgement.public",
    Receipt="tracing.records.receipts",
    Registry="tracing.registry.registry",
    Release="tracing.registry.release",
    Verdict="tracing.records.finding",
    judge="tracing.judgement.replay",
    judge_public="tracing.judgement.public",
    open_model="tracing.formats",
    unseal="tracing.formats.sealed_model",
    write_model="tracing.formats",
)
