"""Run experiments: named cells that return rows, kept as they finish, then tables and plots.

A benchmark is a module in one of the folders of `benchmarks` that sets `EXPERIMENT` and ends with
`if __name__ == "__main__": main(EXPERIMENT)`.
"""

import ast
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import click

from benchmarks.harness.measures import (
    Interval,
    Timing,
    interval,
    mean_by,
    paired_interval,
    time_calls,
)
from benchmarks.harness.results import Plot, Row, Table, machine, write_json, write_results
from tracing.registry.bookmark import FOLDER_VARIABLE
from zkcred.errors import MalformedInput, ZkcredError

__all__ = [
    "Cell",
    "Experiment",
    "Interval",
    "Plot",
    "Row",
    "Settings",
    "Table",
    "Timing",
    "interval",
    "main",
    "mean_by",
    "paired_interval",
    "time_calls",
]

Value = TypeVar("Value")
Cell = Callable[[], Iterable[Row]]
Finished = dict[str, Any]  # a cell's rows, its cost and the machine that ran it


@dataclass(frozen=True)
class Settings:
    """What the command line chose."""

    preset: str = "quick"
    folder: Path | None = None
    device: str = "cpu"

    def pick(self, quick: Value, full: Value) -> Value:
        return full if self.preset == "full" else quick

    @property
    def data(self) -> Path:
        if self.folder is None:
            raise MalformedInput("this experiment needs real data; name its folder with --data")
        return self.folder


@dataclass(frozen=True)
class Experiment:
    """`cells(settings)` names the work without doing any; `tables` present all the cells' rows."""

    title: str
    cells: Callable[[Settings], Mapping[str, Cell]]
    tables: Sequence[Table] = (Table(),)


def discover() -> dict[str, str]:
    """Each benchmark's name and first line, found without importing it or what it needs."""
    found = {}
    for path in sorted(Path(__file__).parents[1].glob("**/*.py")):
        module = ast.parse(path.read_bytes())
        assigned = (node.targets[0] for node in module.body if isinstance(node, ast.Assign))
        if any(ast.unparse(target) == "EXPERIMENT" for target in assigned):
            found[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return found


def run(
    name: str,
    experiment: Experiment,
    settings: Settings,
    out: Path,
    *,
    jobs: int = 1,
    fresh: bool = False,
    only: str = "*",
) -> str:
    """Run the cells that match `only` and are not kept yet. Return the report, in Markdown."""
    cells = experiment.cells(settings)
    chosen = [cell for cell in cells if fnmatchcase(cell, only)]
    if not chosen:
        raise MalformedInput(f"no cell of {name} matches {only!r}; it has: {', '.join(cells)}")
    out.mkdir(parents=True, exist_ok=True)
    stem = f"{name}-{settings.preset}"
    journal = out / f"{stem}.cells.json"
    finished: dict[str, Finished] = json.loads(journal.read_bytes()) if journal.exists() else {}
    if fresh:
        finished = {cell: result for cell, result in finished.items() if cell not in chosen}
        write_json(journal, finished)
    pending = [cell for cell in chosen if cell not in finished]
    if kept := len(chosen) - len(pending):
        click.echo(f"{name}: {kept} cells kept from an earlier run; --fresh redoes them", err=True)
    results = (
        _in_parallel(name, settings, pending, jobs)
        if jobs > 1
        else ((cell, _measure(cells[cell], settings)) for cell in pending)
    )
    for count, (cell, result) in enumerate(results, kept + 1):
        finished[cell] = result
        write_json(journal, finished)
        click.echo(f"{name} [{count}/{len(chosen)}] {cell}: {result['wall_s']:.1f} s", err=True)
    stored = json.loads(journal.read_bytes())  # so a resumed run sees the same plain values
    done = {cell: stored[cell] for cell in cells if cell in stored}
    scope = f"Preset `{settings.preset}`, {len(done)} of {len(cells)} cells."
    return write_results(out / stem, experiment.title, scope, experiment.tables, done)


def _measure(cell: Cell, settings: Settings) -> Finished:
    wall, cpu = time.perf_counter(), time.process_time()
    rows = [dict(row) for row in cell()]
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"rows": rows, "wall_s": wall, "cpu_s": cpu, "machine": machine(settings.device)}


def _load(name: str) -> Experiment:
    experiment: Experiment = import_module(f"benchmarks.{name}").EXPERIMENT
    return experiment


def _measure_by_name(name: str, settings: Settings, cell: str) -> Finished:
    return _measure(_load(name).cells(settings)[cell], settings)


def _in_parallel(
    name: str, settings: Settings, cells: list[str], jobs: int
) -> Iterator[tuple[str, Finished]]:
    """Yield cells as they finish. One that fails is raised last, so that the others are kept."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // jobs)))
    # CUDA does not survive a fork.
    pool = ProcessPoolExecutor(jobs, mp_context=multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(_measure_by_name, name, settings, cell): cell for cell in cells}
        for future in as_completed(futures):
            if future.exception() is None:
                yield futures[future], future.result()
        for future in futures:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("names", nargs=-1)
@click.option("--list", "listing", is_flag=True, help="List the benchmarks.")
@click.option("--preset", type=click.Choice(["quick", "full"]), default="quick")
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--device", default="cpu", help="Where to train, such as cuda.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Cells to run at once.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="results")
@click.option("--only", default="*", metavar="PATTERN", help="Run only the matching cells.")
@click.option("--fresh", is_flag=True, help="Redo the cells that an earlier run finished.")
@click.pass_obj
def command(
    loaded: Mapping[str, Experiment] | None,
    /,
    names: Sequence[str],
    listing: bool,
    preset: str,
    data: Path | None,
    device: str,
    **options: Any,
) -> None:
    """Run benchmarks, print their tables, and write Markdown, plots and JSON."""
    known, loaded = discover(), loaded or {}
    if listing or not (names or loaded):
        for name, summary in known.items():
            click.echo(f"{name:<{max(map(len, known))}}  {summary}")
        return
    if unknown := [name for name in names if name not in known]:
        raise click.UsageError(f"there is no benchmark {unknown[0]!r}; see --list")
    # The benchmarks' registries are thrown away, and so should their bookmarks be.
    bookmarks = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    os.environ.setdefault(FOLDER_VARIABLE, bookmarks)
    try:
        for name in [*loaded, *names]:
            experiment = loaded.get(name) or _load(name)
            click.echo(run(name, experiment, Settings(preset, data, device), **options))
    except ZkcredError as error:
        raise click.ClickException(str(error)) from error


def main(experiment: Experiment) -> None:
    """The entry point of `python -m benchmarks.NAME`."""
    command(obj={Path(sys.argv[0]).stem: experiment})
