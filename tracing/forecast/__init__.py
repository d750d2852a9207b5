"""What a planned code will do, with what is proved kept apart from what is simulated."""

from fractions import Fraction

import msgspec
import numpy as np

from tracing.budget import DEFAULT_BUDGET, BudgetLike, format_budget, parse_budget
from tracing.certificates.certifier import decimal_bound
from tracing.codes import require_count
from tracing.forecast.completeness import drawn_law, guarantee, proved_length
from tracing.forecast.simulation import ATTACKS, colluders_named
from tracing.planner import DEFAULT_NOISE, paper_estimate, plan_scheme
from tracing.progress import track

TARGET_MISS = 0.01

_DEFAULT_TRIALS = 100
_DEFAULT_POSITIONS = 200_000  # of all an attack's trials together, so that long codes run fewer


class Proved(msgspec.Struct, frozen=True):
    """The bound on false accusations holds for any attack and length.

    The rest is ZK-Trace's Theorem 4 on this code's biases. It concerns the symmetric score at its
    a-priori threshold, not the default decoders: the chance of naming no colluder at the planned
    length, and the length from which that chance is at most TARGET_MISS. Each is None if the
    theorem gives nothing.
    """

    false_accusation: str
    symmetric_score_miss: str | None
    symmetric_score_length: int | None


class Simulated(msgspec.Struct, frozen=True):
    """How the default decoders did against one attack by a full coalition."""

    attack: str
    trials: int
    named_someone: int
    named_everyone: int


class Forecast(msgspec.Struct, frozen=True):
    """A plan's settings, its length, and the grounds for it."""

    recipients: int
    colluders: int
    noise: float
    budget: str
    length: int
    paper_estimate: int
    proved: Proved
    simulated: tuple[Simulated, ...]


def forecast(
    capacity: int,
    colluders: int = 8,
    budget: BudgetLike = DEFAULT_BUDGET,
    noise: float = DEFAULT_NOISE,
    trials: int | None = None,
) -> Forecast:
    """Plan a code, bound what can be bounded, and simulate each attack on fresh keys."""
    scheme = plan_scheme(capacity, colluders, budget, noise)
    if trials is None:
        trials = max(1, min(_DEFAULT_TRIALS, _DEFAULT_POSITIONS // scheme.length))
    require_count("trials", trials, 1_000_000)
    allowed, size = parse_budget(budget), min(colluders, capacity)
    law, text = drawn_law(scheme), format_budget(allowed)
    chance = float(allowed)
    miss = guarantee(law, scheme.length, size, capacity=capacity, budget=chance, noise=noise).miss
    enough = proved_length(law, size, TARGET_MISS, capacity=capacity, budget=chance, noise=noise)
    proved = Proved(text, decimal_bound(miss, Fraction(1)) if miss < 0.99 else None, enough)
    rng, simulated = np.random.default_rng(), []
    for attack in ATTACKS:
        named = [
            colluders_named(scheme, attack, rng, capacity=capacity, budget=allowed, noise=noise)
            for _ in track(range(trials), f"Simulating {attack}")
        ]
        simulated.append(Simulated(attack, trials, trials - named.count(0), named.count(size)))
    estimate = paper_estimate(capacity, colluders, budget, noise)
    return Forecast(
        capacity, colluders, noise, text, scheme.length, estimate, proved, tuple(simulated)
    )
