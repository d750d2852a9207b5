"""What leakers do to their copies without any data. Tests, benchmarks and the audit share these.

Each attack returns a lazy model. Seeds choose an attack's noise, and protect nothing.
"""

from tracing.attacks.parents import (
    extracted,
    extracted_adapter,
    frozen_inverted,
    rank_cut,
    rebased,
)
from tracing.attacks.weights import (
    Attack,
    Leak,
    alone,
    average,
    channels_pruned,
    data_free,
    median,
    mid_range,
    minority,
    noisy,
    pruned,
    quantised,
    random_mix,
    rescaled,
    rounded,
    severe,
    shuffled,
    spliced,
)

__all__ = [
    "Attack", "Leak", "alone", "average", "channels_pruned", "data_free", "extracted",
    "extracted_adapter", "frozen_inverted", "median", "mid_range", "minority", "noisy", "pruned",
    "quantised", "random_mix", "rank_cut", "rebased", "rescaled", "rounded", "severe", "shuffled",
    "spliced",
]  # fmt: skip
