"""The worst case for a certified round: an innocent whose reply is its own pattern.

Its peers are hostile, and return their copies all but unchanged, so that nothing masks its reply.
The attacker sees both bases, and amplifies their difference.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from statistics import fmean, stdev
from unittest import mock

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.harness.measures import grouped
from benchmarks.support.marked_runs import scratch_registry
from tracing import Federation, Registry
from tracing.carriers.rounds.carrier import RoundsCarrier
from tracing.carriers.rounds.patterns import with_pattern
from tracing.certificates.certifier import pattern_tail
from tracing.federation import CertifiedRounds, noise
from tracing.records.certified_rounds import PatternTerms
from zkcred.arrays import Array, Model

TEST_BUDGET = 0.01
PEERS = ["peer-1", "peer-2"]

_SHAPE, _CLIP_NORM = (96, 96), 0.3


def worst_rounds(registry: Registry, rounds: int, *, noisy: bool, mark: bool) -> Iterator[Row]:
    """Each round is one trial, with a fresh pattern and fresh noise.

    With `mark`, the innocent's reply holds its row's mark too, so that a trace finds it as a lead.
    """
    registry.enroll_many(["innocent", *PEERS])
    state = {"w": np.random.default_rng(0).normal(size=_SHAPE).astype(np.float32)}
    terms = CertifiedRounds(clip_norm=_CLIP_NORM)
    federation = Federation.create(registry, state, name="run", colluders=3, certify_rounds=terms)
    release = registry.get_release("run-rounds")
    carrier, slot = release.carrier("rounds"), registry.recipient("innocent").slot
    assert isinstance(carrier, RoundsCarrier)
    leakage = PatternTerms.of(release.terms).leakage
    silenced = mock.patch.object(noise, "_gaussian", np.zeros)
    for _ in range(rounds):
        round_, copy = carrier.current(), federation.dispatch("innocent")
        key = release.run_log.pattern_key(slot, round_.number, round_.digest)
        own = copy if mark else with_pattern(round_.base, round_.sites, key)
        replies = {peer: federation.dispatch(peer) for peer in PEERS}
        replies["innocent"] = _moved(copy, round_.base, own, 2 * _CLIP_NORM)  # then clipped
        with nullcontext() if noisy else silenced:
            federation.fold(replies, {"innocent": 2, "peer-1": 1, "peer-2": 1})
        size = float(np.linalg.norm(copy["w"] - round_.base["w"]))
        suspect = _moved(round_.base, round_.base, federation.base, size)
        [score] = carrier.score_patterns(round_, suspect, [key])
        yield {
            "noise": noisy,
            "reply": "mark and pattern" if mark else "pattern",
            "excess": score.total / math.sqrt(score.variance) - leakage,
            "bare": bool(pattern_tail(score.total, score.variance, leakage) <= TEST_BUDGET),
            "suspect": suspect,
        }


def _moved(start: Model, old: Model, new: Model, length: float) -> dict[str, Array]:
    direction = new["w"] - old["w"]
    return {"w": start["w"] + direction * np.float32(length / np.linalg.norm(direction))}


def measure(runs: int, noisy: bool, mark: bool) -> Iterator[Row]:
    for _ in range(runs):
        with scratch_registry(total_budget=0.5) as registry:
            for row in worst_rounds(registry, 1, noisy=noisy, mark=mark):
                finding = registry.trace(row.pop("suspect"), budget=TEST_BUDGET)
                yield row | {"traced": bool(finding.accused), "lead": bool(finding.leads)}


def summaries(rows: list[Row]) -> Iterator[Row]:
    for keys, runs in grouped(rows, "noise", "reply"):
        excess = [run["excess"] for run in runs]
        yield keys | {
            "runs": len(runs),
            "certified by a trace": sum(run["traced"] for run in runs),
            "leads": sum(run["lead"] for run in runs),
            "past the bare bound": sum(run["bare"] for run in runs),
            "score less leakage": fmean(excess),
            "its deviation": stdev(excess),
        }


def cells(settings: Settings) -> Mapping[str, Cell]:
    runs = settings.pick(20, 2000)
    return {
        "noise, pattern": partial(measure, runs, noisy=True, mark=False),
        "noise, both": partial(measure, runs // 10, noisy=True, mark=True),
        "no noise, pattern": partial(measure, runs // 10, noisy=False, mark=False),
        "no noise, both": partial(measure, runs // 10, noisy=False, mark=True),
    }


EXPERIMENT = Experiment(
    "Certified rounds: the worst innocent",
    cells,
    [
        Table(
            rows=summaries,
            note=f"The budget is {TEST_BUDGET}. The bare bound is one pattern's, with no union "
            "over clients, rounds or side effects, and is tried whether or not there is a lead.",
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
