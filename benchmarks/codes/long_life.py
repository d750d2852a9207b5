"""What is left of a registry's budget after a scan of unrelated models and many real cases."""

import tempfile
import time
from fractions import Fraction
from functools import partial
from pathlib import Path

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.registries import seeded_registry, small_model
from tracing import attacks
from zkcred.errors import UnsupportedModel

NAMES = [f"client {number}" for number in range(20)]
_STAGES = 4


def measure(unrelated: int, cases: int) -> list[Row]:
    """All under default terms. Each case is one recipient's copy with fresh noise."""
    with tempfile.TemporaryDirectory() as folder:
        registry = seeded_registry(Path(folder))
        registry.enroll_many(NAMES)
        release = registry.release(small_model(), name="v1")
        copies = {name: release.issue(name) for name in NAMES}
        rows: list[Row] = []

        def record(stage: str, count: int, right: int, started: float) -> None:
            status, seconds = registry.status(), time.perf_counter() - started
            rows.append(
                {
                    "stage": stage,
                    "suspects": count,
                    "right": right,
                    "left": float(Fraction(status.left)),
                    "next budget": status.default_budget,
                    "ms each": 1000 * seconds / count,
                }
            )

        refused, started = 0, time.perf_counter()
        for seed in range(1, unrelated + 1):
            try:
                registry.trace(small_model(seed))
            except UnsupportedModel:
                refused += 1
        record("unrelated models", unrelated, refused, started)

        size = cases // _STAGES
        for first in range(0, cases, size):
            right, started = 0, time.perf_counter()
            for seed in range(first, first + size):
                owner = NAMES[seed % len(NAMES)]
                finding = registry.trace(attacks.noisy(copies[owner], 0.05, seed))
                right += [entry.name for entry in finding.accused] == [owner]
            record(f"cases to {first + size:,}", size, right, started)

        started = time.perf_counter()
        finding = registry.trace(attacks.average([copies[name] for name in NAMES[:8]]))
        right = sorted(entry.name for entry in finding.accused) == NAMES[:8]
        record("then an average of 8", 1, right, started)
        return rows


def cells(settings: Settings) -> dict[str, Cell]:
    return {"life": partial(measure, *settings.pick((200, 40), (10_000, 2000)))}


EXPERIMENT = Experiment(
    "A registry's long life",
    cells,
    [Table(note="Right is a refusal for an unrelated model, and exactly the owners for a case.")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
