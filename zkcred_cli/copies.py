"""release and issue."""

from pathlib import Path

import click

from tracing import Registry, open_model
from tracing.formats import Limits
from tracing.planner import plan_paper_scheme
from tracing.progress import shown
from zkcred_cli.options import (
    PATH,
    force_option,
    limit_options,
    open_parent,
    parent_option,
    registry_argument,
    strength_option,
)

_LISTED = 10


@click.command()
@registry_argument
@click.argument("model", type=PATH)
@click.option("--name", required=True, metavar="V", help="What to call the release.")
@click.option("--colluders", default=8, help="The largest coalition to plan for.")
@click.option(
    "--capacity", type=int, help="Most recipients.  [default: twice the roster, at least 1,000]"
)
@click.option(
    "--trained-on",
    multiple=True,
    metavar="V",
    help="A release whose copies went into MODEL. It gives leads only from now on.",
)
@click.option(
    "--exclude",
    multiple=True,
    metavar="GLOB",
    help="Tensors to leave unmarked.",
)
@parent_option
@strength_option
@click.option("--zk-trace", is_flag=True, help="Use the ZK-Trace paper's code, score and rule.")
@limit_options
def release(
    folder: Path,
    model: Path,
    name: str,
    colluders: int,
    capacity: int | None,
    trained_on: tuple[str, ...],
    exclude: tuple[str, ...],
    parent: Path | None,
    strength: float,
    zk_trace: bool,
    limits: Limits,
) -> None:
    """Store the unmarked MODEL, and commit to how its copies are marked."""
    registry = Registry.open(folder)
    capacity = registry.choose_capacity(capacity)
    with shown(), open_model(model, limits=limits) as base, open_parent(parent, limits) as public:
        made = registry.release(
            base,
            name=name,
            colluders=colluders,
            capacity=capacity,
            trained_on=trained_on,
            exclude=exclude,
            parent=public,
            strength=strength,
            scheme=plan_paper_scheme(capacity, colluders) if zk_trace else None,
        )
        left_out = base.layout.left_out
    click.echo(
        f"Released {made.name} for up to {made.capacity:,} recipients and {colluders} colluders."
    )
    if left_out:
        more = f" and {len(left_out) - _LISTED:,} more" if len(left_out) > _LISTED else ""
        click.echo(f"Copies will not carry {', '.join(map(repr, left_out[:_LISTED]))}{more}.")
    click.echo(f"Publish this head before any copy leaves: {registry.head()}")


@click.command()
@registry_argument
@click.argument("version", metavar="V")
@click.option("--to", metavar="NAME", help="The recipient.")
@click.option(
    "--all", "everyone", is_flag=True, help="Write OUT/NAME.<ext> for all but the revoked."
)
@click.option("-o", "--output", metavar="OUT", required=True, type=PATH)
@force_option
def issue(
    folder: Path, version: str, to: str | None, everyone: bool, output: Path, force: bool
) -> None:
    """Write fingerprinted copies of the release V."""
    if (to is not None) == everyone:
        raise click.UsageError("Give either --to NAME or --all.")
    source = Registry.open(folder).get_release(version)
    if to is not None:
        with shown():
            source.save(to, output, overwrite=force)
        click.echo(f"Issued {source.name} to {to}: {output}")
        return
    with shown():
        written, kept = source.save_all(output, overwrite=force)
    counted = "1 recipient" if len(written) == 1 else f"{len(written):,} recipients"
    click.echo(f"Issued {source.name} to {counted}: {output}")
    if kept:
        click.echo(f"Checked and kept what was there already, for {len(kept):,} more.")
