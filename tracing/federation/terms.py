"""What a run fixes at its start. The release of its rounds stores it."""

import math

import msgspec

from tracing.federation.aggregators import Aggregator
from zkcred.errors import MalformedInput


class CertifiedRounds(msgspec.Struct, frozen=True):
    """Settings for `certify_rounds=`, where True stands for these defaults.

    A suspect is certified if it correlates with a round's pattern by somewhat over `correlation`.
    The noise is 1 / (correlation * clients) of one update. `clip_norm` fixes the norm that updates
    are clipped to. By default it follows each round's replies, which a secure sum hides.
    """

    correlation: float = 0.1
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.correlation <= 0.5:
            raise MalformedInput(f"correlation is above 0 and at most 0.5, not {self.correlation}")
        if self.clip_norm is not None and not 0 < self.clip_norm < math.inf:
            raise MalformedInput(f"clip_norm must be a positive number, not {self.clip_norm}")


class RunTerms(msgspec.Struct, frozen=True, omit_defaults=True):
    aggregator: Aggregator
    colluders: int
    certified: CertifiedRounds | None = None
    stale_rounds: int = 0
    refuse_washed_out: bool = False
