"""TraMark (Xu et al., ICLR 2026): its server, and the two kinds of triggers that it trains."""

from ml_adapters.pytorch.tramark.server import TraMark
from ml_adapters.pytorch.tramark.triggers import ClassTriggers, CodedTriggers

__all__ = ["ClassTriggers", "CodedTriggers", "TraMark"]
