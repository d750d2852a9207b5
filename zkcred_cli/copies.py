"""release and issue."""

from pathlib import Path

import click

from tracing import Registry, Release, open_model
from tracing.formats import Limits
from tracing.planner import plan_paper_scheme
from tracing.progress import shown, track
from tracing.registry.names import file_stem
from zkcred.errors import MalformedInput
from zkcred.outputs import require_free
from zkcred_cli.options import PATH, force_option, limit_options, registry_argument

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
    help="Tensors to leave unmarked, such as a frozen public backbone.",
)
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
    zk_trace: bool,
    limits: Limits,
) -> None:
    """Store the unmarked MODEL, and commit to how its copies are marked."""
    registry = Registry.open(folder)
    capacity = registry.choose_capacity(capacity)
    with shown(), open_model(model, limits=limits) as base:
        made = registry.release(
            base,
            name=name,
            colluders=colluders,
            capacity=capacity,
            trained_on=trained_on,
            exclude=exclude,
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
    registry = Registry.open(folder)
    source = registry.get_release(version)
    targets = _everyone(registry, source, output, force) if to is None else {to: output}
    with shown():
        for name, path in track(targets.items(), "Issuing"):
            source.save(name, path, overwrite=force)
    counted = "1 recipient" if len(targets) == 1 else f"{len(targets):,} recipients"
    click.echo(f"Issued {source.name} to {to or counted}: {output}")


def _everyone(registry: Registry, source: Release, folder: Path, force: bool) -> dict[str, Path]:
    """Name each recipient's file, and refuse before the first is written if any would fail."""
    suffix = source.layout.suffix if source.layout else ".safetensors"
    names = [recipient.name for recipient in registry.recipients() if not recipient.revoked]
    if not names:
        raise MalformedInput("there is nobody to issue to; see `zkcred enroll`")
    source.admit(names[-1])  # the last to be enrolled is the first not to fit
    registry.require_outside(folder)
    folder.mkdir(parents=True, exist_ok=True)
    targets = {name: folder / (file_stem(name) + suffix) for name in names}
    for path in targets.values():
        require_free(path, overwrite=force)
    return targets
