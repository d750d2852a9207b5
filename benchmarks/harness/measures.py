"""Timings and intervals, taken the same way in every benchmark."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Timing:
    """Seconds per call. CPU time counts this process's threads, and no child process."""

    wall_min: float
    wall_median: float
    cpu_min: float
    cpu_median: float


def time_calls(
    calls: Mapping[str, Callable[[], object]], repeats: int = 7, warmups: int = 1
) -> dict[str, Timing]:
    """Time the calls in turn, `repeats` times over, so that a busy moment hits all alike."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for _ in range(warmups + repeats):
        for name, call in calls.items():
            wall, cpu = time.perf_counter(), time.process_time()
            call()
            samples[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    timings = {}
    for name, pairs in samples.items():
        walls, cpus = zip(*pairs[warmups:], strict=True)
        timings[name] = Timing(
            min(walls), statistics.median(walls), min(cpus), statistics.median(cpus)
        )
    return timings


@dataclass(frozen=True)
class Interval:
    """A mean and its confidence interval, which is unbounded after a single run."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        spread = f" [{self.low:.2f}, {self.high:.2f}]" if math.isfinite(self.low) else ""
        return f"{self.mean:.2f}{spread}"


def interval(values: Iterable[float], confidence: float = 0.95) -> Interval:
    """Student's interval for the mean of independent runs."""
    from scipy.special import stdtrit

    runs = [float(value) for value in values]
    mean, margin = statistics.fmean(runs), math.inf
    if len(runs) > 1:
        quantile = float(stdtrit(len(runs) - 1, (1 + confidence) / 2))
        margin = quantile * statistics.stdev(runs) / math.sqrt(len(runs))
    return Interval(mean, mean - margin, mean + margin)


def paired_interval(
    first: Iterable[float], second: Iterable[float], confidence: float = 0.95
) -> Interval:
    """The interval for first - second, where runs at the same place share their seed."""
    return interval((a - b for a, b in zip(first, second, strict=True)), confidence)


def grouped(
    rows: Iterable[dict[str, Any]], *keys: str
) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """The rows that have all of `keys`, gathered by their values."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        if all(key in row for key in keys):
            groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return [(dict(zip(keys, values, strict=True)), members) for values, members in groups.items()]


def mean_by(rows: Iterable[Mapping[str, Any]], *keys: str) -> list[dict[str, Any]]:
    """One row for each value of `keys`: the means of its numeric columns but "seed", and "runs"."""
    groups: dict[tuple[Any, ...], list[Mapping[str, Any]]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)
    means = []
    for values, group in groups.items():
        mean = dict(zip(keys, values, strict=True))
        for column in dict.fromkeys(column for row in group for column in row):
            numbers = [row[column] for row in group if isinstance(row.get(column), int | float)]
            if numbers and column not in (*keys, "seed"):
                mean[column] = statistics.fmean(numbers)
        means.append(mean | {"runs": len(group)})
    return means
