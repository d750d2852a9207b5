"""Choose a code's length from the recipients, the colluders, the noise and the budget."""

import math

from tracing.budget import DEFAULT_BUDGET, BudgetLike, parse_budget
from tracing.codes import (
    MAX_COLLUDERS,
    MAX_LENGTH,
    Scheme,
    default_scheme,
    paper_scheme,
    require_capacity,
    require_count,
)
from zkcred.errors import MalformedInput

DEFAULT_NOISE = 0.04
MAX_NOISE = 0.4

_STEP = 256


def plan_scheme(
    capacity: int,
    colluders: int = 8,
    budget: BudgetLike = DEFAULT_BUDGET,
    noise: float = DEFAULT_NOISE,
) -> Scheme:
    """The default scheme, long enough to name one of `colluders` who flip `noise` of the bits.

    The length is a fit to simulations and decides only how often a leak is traced. The bound on
    false accusations holds at any length.
    """
    _require_settings(capacity, colluders, noise)
    # The decoders' gain over the symmetric score fades as noise grows, and a loose budget saves
    # less than its logarithm suggests.
    evidence = max(math.log(capacity / parse_budget(budget)), 14)
    needed = (2.4 + 5 * noise) * max(colluders, 3) ** 2 * evidence / (1 - 2 * noise) ** 2
    return default_scheme(_rounded_up(needed), colluders)


def plan_paper_scheme(capacity: int, colluders: int = 8) -> Scheme:
    """ZK-Trace's settings, at its own estimate of the length for the default budget and noise."""
    return paper_scheme(_rounded_up(paper_estimate(capacity, colluders)), colluders)


def paper_estimate(
    capacity: int, colluders: int, budget: BudgetLike = DEFAULT_BUDGET, noise: float = DEFAULT_NOISE
) -> int:
    """ZK-Trace's (pi^2 / 2) c^2 (1 - 2q)^-2 ln(N / eps): an asymptotic trend, not a guarantee."""
    _require_settings(capacity, colluders, noise)
    evidence = math.log(capacity / parse_budget(budget))
    return math.ceil(math.pi**2 / 2 * colluders**2 * evidence / (1 - 2 * noise) ** 2)


def _require_settings(capacity: int, colluders: int, noise: float) -> None:
    require_capacity(capacity)
    require_count("colluders", colluders, MAX_COLLUDERS)
    if not 0 <= noise <= MAX_NOISE:
        raise MalformedInput(f"noise is a share of bits from 0 to {MAX_NOISE}, not {noise}")


def _rounded_up(needed: float) -> int:
    length = _STEP * math.ceil(needed / _STEP)
    if length > MAX_LENGTH:
        raise MalformedInput(
            f"these settings need {length:,} positions, and a code has at most {MAX_LENGTH:,}; "
            "plan for fewer colluders or less noise"
        )
    return length
