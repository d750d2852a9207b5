"""A throwaway registry in which 1,000 recipients hold a copy of one model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import tracing
from benchmarks.harness import Row
from tracing.registry.release import Release
from zkcred.arrays import Model
from zkcred.errors import UnsupportedModel

RECIPIENTS = [f"recipient-{number}" for number in range(1000)]


@dataclass(frozen=True)
class Handout:
    registry: tracing.Registry
    release: Release
    scratch: Path

    def copy(self, name: str) -> Model:
        """The tensors that `release.issue(name)` returns, made one at a time."""
        row = self.release.code("spread").row(self.registry.recipient(name).slot)
        return self.release.carrier("spread").embed(self.release.base, row).model

    def trace(self, suspect: Model, members: Sequence[str], parent: Model | None = None) -> Row:
        """Trace a leak by `members`, and count who was named."""
        return outcome(lambda: self.registry.trace(dict(suspect), parent=parent), members)


def outcome(trace: Callable[[], tracing.Finding], members: Sequence[str]) -> Row:
    try:
        finding = trace()
    except UnsupportedModel as error:
        return {"verdict": f"error: {str(error).partition(', so')[0]}"}
    guilty = [e.score for e in finding.accused if e.name in members and e.tail == "positive"]
    named, coverage = (*finding.accused, *finding.leads), finding.readings[0].coverage
    return {
        "verdict": str(finding.verdict),
        "colluders": len(members),
        "named": len(guilty),
        "innocents named": sum(entry.name not in members for entry in named),
        "weakest named score": min(guilty, default=None),
        "readers": sorted({entry.reader for entry in finding.accused}),
        "fit": coverage.fit,
        "read": coverage.read,
        "undone": list(coverage.notes),
    }


@contextmanager
def handout(
    base: Model, parent: Model | None = None, within: Path | None = None, strength: float = 1
) -> Iterator[Handout]:
    """Release `base` with default settings, so that a trace scores every recipient's row."""
    with TemporaryDirectory(dir=within) as scratch:
        registry = tracing.Registry.create(Path(scratch, "registry"), total_budget="1e-2")
        registry.enroll_many(RECIPIENTS)
        release = registry.release(
            base, name="v1", capacity=len(RECIPIENTS), parent=parent, strength=strength
        )
        # Issuing would log the same records, after marking gigabytes that nobody looks at.
        with registry._store.writing() as log:
            for name in RECIPIENTS:
                release._log_issue(log, log.recipient(name))
        yield Handout(registry, release, Path(scratch))


def summarised(rows: list[Row], *by: str) -> Iterator[Row]:
    """One row for all the keys under which a leak was traced. `by` names the leak's columns."""
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in by)].append(row)
    for labels, trials in groups.items():
        scores = [each["weakest named score"] for each in trials if each.get("named")]
        yield dict(zip(by, labels, strict=True)) | {
            "keys": len(trials),
            "all named": sum(0 < each.get("named", 0) == each["colluders"] for each in trials),
            "by the sum": sum(each.get("readers") == ["sum"] for each in trials),
            "innocents named": sum(each.get("innocents named", 0) for each in trials),
            "weakest score": min(scores, default=None),
            "most read": max(each.get("read", 0) for each in trials),
        }
