"""Turn an experiment's rows into Markdown tables, plots, and JSON that names the machine."""

import json
import os
import platform
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

from zkcred.outputs import write_bytes

Row: TypeAlias = dict[str, Any]

_PACKAGES = {"zkcred", "numpy", "numba", "scipy", "safetensors", "torch", "onnxruntime", "flwr"}


@dataclass(frozen=True)
class Plot:
    """Column `y` against `x`, a series for each value of `by`: lines, or bars if `x` is text."""

    x: str
    y: str
    by: str | None = None
    log: str = ""  # the logarithmic axes: "x", "y" or "xy"


@dataclass(frozen=True)
class Table:
    """One view of an experiment. `rows` selects or summarises the rows of the finished cells."""

    title: str = ""
    rows: Callable[[list[Row]], Iterable[Row]] = list
    plot: Plot | None = None
    note: str = ""


@cache
def machine(device: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    if device.startswith("cuda") and "torch" in sys.modules:
        device = sys.modules["torch"].cuda.get_device_name(device)
    installed = (next(iter(metadata.distributions(name=name)), None) for name in sorted(_PACKAGES))
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "threads": os.environ.get("OMP_NUM_THREADS"),
        "device": device,
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {package.name: package.version for package in installed if package},
    }


def write_json(path: Path, value: Any) -> None:
    """Write atomically. NumPy's values become plain ones, and anything else its text."""
    text = json.dumps(value, indent=1, default=lambda v: getattr(v, "tolist", v.__str__)())
    write_bytes(path, text.encode(), overwrite=True)


def write_results(
    stem: Path, title: str, scope: str, tables: Sequence[Table], cells: Mapping[str, Any]
) -> str:
    """Write STEM.md, STEM.json and a STEM-N.png for each plot. Return the Markdown."""
    rows = [row for cell in cells.values() for row in cell["rows"]]
    machines = {
        "{processor}, {cores} cores, device {device}".format(**cell["machine"])
        for cell in cells.values()
    }
    parts = [f"# {title}", f"{scope} {'; '.join(sorted(machines))}."]
    shown = []
    for number, table in enumerate(tables, 1):
        if not (view := list(table.rows(rows))):
            continue
        shown.append({"title": table.title, "rows": view})
        parts += [table.title and f"## {table.title}", markdown(view), table.note]
        if table.plot:
            image = stem.with_name(f"{stem.name}-{number}.png")
            _draw(view, table.plot, table.title or title, image)
            parts.append(f"![{table.plot.y} against {table.plot.x}]({image.name})")
    report = "\n\n".join(filter(None, parts)) + "\n"
    write_json(
        stem.with_suffix(".json"), {"version": 1, "title": title, "tables": shown, "cells": cells}
    )
    write_bytes(stem.with_suffix(".md"), report.encode(), overwrite=True)
    return report


def markdown(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_text(row.get(column)) for column in columns] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value).replace("|", r"\|")


def _draw(rows: Sequence[Row], plot: Plot, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    series: dict[str, dict[Any, float]] = {}
    for row in rows:
        if row.get(plot.x) is not None and isinstance(row.get(plot.y), int | float):
            series.setdefault(str(row.get(plot.by or "", "")), {})[row[plot.x]] = row[plot.y]
    places = list(dict.fromkeys(x for points in series.values() for x in points))
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    bars = any(isinstance(x, str) for x in places)
    for index, (label, points) in enumerate(series.items()):
        if bars:
            width = 0.8 / len(series)
            centres = [places.index(x) - 0.4 + (index + 0.5) * width for x in points]
            axes.bar(centres, list(points.values()), width, label=label)
        else:
            axes.plot(*zip(*sorted(points.items()), strict=True), marker="o", label=label)
    if bars:
        axes.set_xticks(range(len(places)), list(map(str, places)), rotation=30, ha="right")
    axes.set(title=title, xlabel=plot.x, ylabel=plot.y)
    axes.set(**{f"{axis}scale": "log" for axis in plot.log})
    if plot.by and series:
        axes.legend(title=plot.by)
    figure.savefig(path, dpi=120)
