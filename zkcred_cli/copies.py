"""release, issue and deliver."""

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
from zkcred_cli.prompts import ask_to_publish

_MOST_CARRIED, _MOST_LEFT_OUT = 100, 10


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
        layout = base.layout
    click.echo(
        f"Released {made.name} for up to {made.capacity:,} recipients and {colluders} colluders."
    )
    if files := sorted(layout.files):
        click.echo(f"Copies will carry {_listed(files, _MOST_CARRIED)}.")
    for reason in dict.fromkeys(map(layout.reason_for, layout.left_out)):
        parts = [part for part in layout.left_out if layout.reason_for(part) == reason]
        click.echo(f"Copies will not carry {reason}: {_listed(parts, _MOST_LEFT_OUT)}.")
    click.echo(f"Publish this head before any copy leaves: {registry.head()}")


@click.command()
@registry_argument
@click.argument("version", metavar="V")
@click.option("--to", metavar="NAME", help="The recipient.")
@click.option(
    "--all",
    "everyone",
    is_flag=True,
    help="Write OUT/NAME.<ext> for all but the revoked and the sealed.",
)
@click.option("--request", type=PATH, help="Write the sealed package that answers this request.")
@click.option(
    "--again", is_flag=True, help="Seal for a recipient who has another copy of V already."
)
@click.option("-o", "--output", metavar="OUT", required=True, type=PATH)
@force_option
def issue(
    folder: Path,
    version: str,
    to: str | None,
    everyone: bool,
    request: Path | None,
    again: bool,
    output: Path,
    force: bool,
) -> None:
    """Write fingerprinted copies of the release V."""
    if [to is not None, everyone, request is not None].count(True) != 1:
        raise click.UsageError("Give either --to NAME, --all or --request REQUEST.")
    if again and request is None:
        raise click.UsageError("--again goes with --request.")
    registry = Registry.open(folder)
    source = registry.get_release(version)
    if request is not None:
        from zkcred.seals import SealRequest

        asked = SealRequest.load(request)
        recipient = registry.recipient_for(asked.public_key)
        with shown():
            digest = source.seal(asked, output, again=again, overwrite=force)
        name = recipient.name if recipient else asked.public_key.fingerprint
        click.echo(f"Sealed {source.name} for {name}: {output}, with digest {digest.hex()}")
        return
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


@click.command()
@registry_argument
@click.argument("version", metavar="V")
@click.argument("file", type=PATH)
@click.option("--to", required=True, metavar="NAME", help="The recipient whose copy it came from.")
@limit_options
def deliver(folder: Path, version: str, file: Path, to: str, limits: Limits) -> None:
    """Check and log FILE, which you converted from a copy of V.

    It must still trace to that recipient alone, who can then sign a receipt for it. The check
    spends no budget.
    """
    registry = Registry.open(folder)
    with shown():
        digest = registry.get_release(version).deliver(to, file, limits=limits)
    click.echo(f"{file} traces to {to}, and is logged with the digest {digest.hex()}.")
    ask_to_publish(registry)


def _listed(names: list[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
