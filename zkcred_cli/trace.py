"""trace and probes."""

from pathlib import Path

import click
import msgspec
import numpy as np

import ml_adapters
from tracing import Answers, Finding, Registry
from tracing.budget import parse_budget
from tracing.formats import Limits
from tracing.formats.damage import Damage
from tracing.formats.detection import detect
from tracing.progress import shown
from tracing.records.finding import Reading
from zkcred.errors import MalformedInput
from zkcred.outputs import require_free, staged, write_bytes
from zkcred_cli.endpoints import Served, endpoint_options
from zkcred_cli.options import (
    PATH,
    force_option,
    graph_limit_options,
    json_option,
    open_parent,
    open_suspect,
    parent_option,
    registry_argument,
)


@click.command()
@registry_argument
@click.argument("suspect", required=False, type=PATH)
@click.option("--probes", "asked", type=PATH, help="The file that `zkcred probes` wrote.")
@click.option("--answers", type=PATH, help="The suspect's probabilities or labels: CSV or .npy.")
@endpoint_options
@click.option(
    "--budget",
    metavar="P",
    help="The chance of naming any innocent in this case.  [default: 1e-6, or less as it runs low]",
)
@parent_option
@json_option
@click.option("--report", type=PATH, metavar="FILE.html", help="Also write a page for lay readers.")
@force_option
@graph_limit_options
def trace(
    folder: Path,
    suspect: Path | None,
    asked: Path | None,
    answers: Path | None,
    served: Served | None,
    budget: str | None,
    parent: Path | None,
    as_json: bool,
    report: Path | None,
    force: bool,
    limits: Limits,
) -> None:
    """Find whose copies SUSPECT, or a model behind an API, derives from.

    With --endpoint, the API's key comes from the variable ZKCRED_API_KEY.
    """
    if served and (suspect or asked or answers or parent):
        raise click.UsageError("An API is traced alone, with no SUSPECT, probes or parent.")
    if (asked is None) != (answers is None) or not (suspect or asked or served):
        raise click.UsageError(
            "Give a SUSPECT, or both --probes and --answers, or --endpoint, or --transcript."
        )
    registry, level = Registry.open(folder), None if budget is None else parse_budget(budget)
    if report:
        registry.require_outside(report)
        require_free(report, overwrite=force)
    with shown(), open_parent(parent, limits) as public:
        observed = [_read_answers(asked, answers)] if asked and answers else []
        if served:
            finding = served(registry, level)
        elif suspect is None:
            finding = registry.trace(answers=observed, budget=level, parent=public)
        else:
            with open_suspect(suspect, limits) as weights:
                if suspect.is_file() and detect(suspect, limits) in ("onnx", "ort"):
                    observed += ml_adapters.blackbox.onnx_answers(
                        registry, suspect, limits=limits, unread=weights.unread
                    )
                finding = registry.trace(weights, answers=observed, budget=level, parent=public)
    if report:
        write_bytes(report, registry.report(finding).encode(), overwrite=force)
    if as_json:
        click.echo(msgspec.json.encode(finding.to_dict()))
    else:
        click.echo(f"{_describe(finding)}\nThe budget has {registry.budget_left()} left.")


def _read_answers(asked: Path, answers: Path) -> Answers:
    from tracing.formats.answers import read_answers
    from tracing.formats.npz_file import map_npy

    try:
        inputs = map_npy(asked)
    except Damage as error:
        raise MalformedInput(
            f"{asked} is not a file that `zkcred probes` wrote: {str(error)[:200]}"
        ) from error
    return Answers(inputs, read_answers(answers, len(np.atleast_1d(inputs))), answers)


def _describe(finding: Finding) -> str:
    lines = [f"{finding.verdict} (case {finding.case}, budget {finding.budget})", finding.summary()]
    width = max((len(entry.name) for entry in (*finding.accused, *finding.leads)), default=0)
    for entry in finding.accused:
        lines.append(
            f"  {entry.name:{width}}  {entry.release}, {entry.tail} tail, bound {entry.bound}"
            + (", read in parts" if entry.reader == "parts" else "")
        )
    for lead in finding.leads:
        lines.append(f"  {lead.name:{width}}  lead: {lead.reason}")
    lines += [f"Caution: {caution}" for caution in finding.cautions]
    if suspect := finding.suspect:
        lines.append(f"Suspect {suspect.name!r}, {suspect.size:,} bytes, digest {suspect.digest}.")
    return "\n".join([*lines, *map(_describe_reading, finding.readings)])


def _describe_reading(reading: Reading) -> str:
    coverage, least = reading.coverage, reading.threshold
    threshold = (
        f"threshold {least:.1f} standard deviations" if least else "too little to name anyone"
    )
    undone = f"; undone: {', '.join(coverage.notes)}" if coverage.notes else ""
    parent = f", with the parent {reading.parent[:16]}" if reading.parent else ""
    return (
        f"Read {coverage.read:,} of {coverage.total:,} {coverage.unit} for {reading.release} "
        f"({reading.carrier}{parent}): fit to the base {coverage.fit:.1%}, {reading.erased:,} of "
        f"{reading.positions:,} positions erased, {threshold}{undone}."
    )


@click.command()
@registry_argument
@click.argument("version", metavar="V")
@click.option(
    "--count", required=True, type=click.IntRange(min=1), help="How many queries to make."
)
@click.option("--labels", is_flag=True, help="The suspect gives top labels only.")
@click.option("--carrier", help="Which carrier to probe.  [default: the first that can be]")
@click.option("-o", "--output", metavar="PROBES.npy", required=True, type=PATH)
@force_option
def probes(
    folder: Path,
    version: str,
    count: int,
    labels: bool,
    carrier: str | None,
    output: Path,
    force: bool,
) -> None:
    """Write the inputs to put to a model that can only be queried."""
    registry = Registry.open(folder)
    registry.require_outside(output)
    with staged(output, overwrite=force, private=True) as draft, draft.open("wb") as file:
        np.save(file, registry.probes(version, count=count, labels=labels, kind=carrier))
    click.echo(f"Wrote {count:,} probes to {output}. Keep the answers in the same order.")
