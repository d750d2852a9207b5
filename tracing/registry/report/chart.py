"""The geometry of the report's plot: named scores, the threshold, and an innocent's density."""

from dataclasses import dataclass

from tracing.records.finding import Finding, Lead

_WIDTH, _LEFT, _RIGHT = 720, 150, 690
_PEAK, _FLOOR, _ROW = 34, 130, 24
_LOWEST = -5.0
_MOST_ROWS = 40
_LONGEST_LABEL = 16


@dataclass(frozen=True)
class PlottedScore:
    label: str
    score: float
    x: float
    threshold_x: float
    y: int
    certified: bool


@dataclass(frozen=True)
class Chart:
    width: int
    left: int
    right: int
    floor: int  # of the density
    axis: int
    density: str  # a polygon's points; empty if nothing was read
    threshold: float | None
    threshold_x: float
    marks: list[PlottedScore]
    ticks: list[tuple[float, int]]


def chart(finding: Finding) -> Chart:
    named = [*finding.accused, *finding.leads][:_MOST_ROWS]
    readings = [reading for reading in finding.readings if reading.release == finding.release]
    if named:
        readings = [reading for reading in finding.readings if reading.source == named[0].source]
    reading = max(readings, key=lambda reading: reading.coverage.fit)
    threshold = named[0].threshold if named else reading.threshold
    highest = 1.08 * max(10, threshold or 0, *(entry.score for entry in named))

    def x(score: float) -> float:
        return round(_LEFT + (score - _LOWEST) / (highest - _LOWEST) * (_RIGHT - _LEFT), 1)

    points = [(z, density) for z, density in reading.innocent.points if _LOWEST <= z <= highest]
    top = max((density for _, density in points), default=0)
    outline = [(points[0][0], 0), *points, (points[-1][0], 0)] if top else []
    marks = [
        PlottedScore(
            entry.name
            if len(entry.name) <= _LONGEST_LABEL
            else entry.name[: _LONGEST_LABEL - 1] + "…",
            entry.score,
            x(entry.score),
            x(entry.threshold),
            _FLOOR + _ROW * (row + 1),
            not isinstance(entry, Lead),
        )
        for row, entry in enumerate(named)
    ]
    step = next(step for step in (2, 5, 10, 20, 50, 100, 1000) if highest / step <= 9)
    return Chart(
        width=_WIDTH,
        left=_LEFT,
        right=_RIGHT,
        floor=_FLOOR,
        axis=_FLOOR + _ROW * (len(marks) + bool(marks)),
        density=" ".join(f"{x(z)},{_FLOOR - (_FLOOR - _PEAK) * d / top:.1f}" for z, d in outline),
        threshold=threshold,
        threshold_x=x(threshold or 0),
        marks=marks,
        ticks=[(x(value), value) for value in range(0, int(highest) + 1, step)],
    )
