"""TraMark (Xu et al., ICLR 2026): its server, and the two kinds of triggers that it trains."""

from ml_adapters.pytorch.tramark.class_triggers import ClassTriggers
from ml_adapters.pytorch.tramark.coded_triggers import CodedTriggers
from ml_adapters.pytorch.tramark.server import TraMark

__all__ = ["ClassTriggers", "CodedTriggers", "TraMark"]
