"""init, enroll, revoke, rekey, head and status."""

from pathlib import Path

import click
import msgspec

import zkcred
from tracing import Registry
from tracing.budget import DEFAULT_TOTAL
from tracing.registry.roster import read_roster
from zkcred_cli.options import PATH, json_option, registry_argument
from zkcred_cli.prompts import ask_to_publish


@click.command()
@click.argument("folder", metavar="REG", type=PATH)
@click.option(
    "--total-budget",
    default=DEFAULT_TOTAL,
    metavar="P",
    help="The chance that this registry ever names an innocent.",
)
def init(folder: Path, total_budget: str) -> None:
    """Make a registry in the new folder REG."""
    Registry.create(folder, total_budget=total_budget)
    click.echo(f"Made the registry {folder}. Keep it private, and see `zkcred backup`.")


@click.command()
@registry_argument
@click.argument("keys", metavar="[PUB]...", nargs=-1, type=PATH)
@click.option("--name", "names", multiple=True, help="A recipient without a key; may be repeated.")
@click.option(
    "--roster",
    type=PATH,
    metavar="CSV",
    help="A table with a name column and, optionally, a public_key column.",
)
def enroll(
    folder: Path, keys: tuple[Path, ...], names: tuple[str, ...], roster: Path | None
) -> None:
    """Enrol recipients: all of them, or none. A .pub file enrols under its stem."""
    registry = Registry.open(folder)
    for path in keys:
        if names and not path.exists() and not path.suffix:
            raise click.UsageError(f"There is no file {path}; put --name before each name.")
    entries: list[str | tuple[str, zkcred.PublicKey | None]] = [
        *((path.stem, zkcred.PublicKey.load(path)) for path in keys),
        *names,
        *(read_roster(roster) if roster else ()),
    ]
    registry.enroll_many(entries)
    click.echo(f"Enrolled {len(entries):,} {'recipient' if len(entries) == 1 else 'recipients'}.")


@click.command()
@registry_argument
@click.argument("name")
def revoke(folder: Path, name: str) -> None:
    """Stop new copies and logins for NAME, whose copies stay traceable."""
    registry = Registry.open(folder)
    registry.revoke(name)
    click.echo(f"Revoked {name}.")
    ask_to_publish(registry)


@click.command()
@registry_argument
@click.argument("name")
@click.argument("key", metavar="PUB", type=PATH)
def rekey(folder: Path, name: str, key: Path) -> None:
    """Give NAME a new public key, or its first. Its earlier receipts stay valid.

    It must be the same person's: NAME goes on answering for the copies that it has had.
    """
    registry, public_key = Registry.open(folder), zkcred.PublicKey.load(key)
    registry.rekey(name, public_key)
    click.echo(f"{name} now has the key with fingerprint {public_key.fingerprint}.")
    ask_to_publish(registry)


@click.command()
@registry_argument
def head(folder: Path) -> None:
    """Print the log's head. Publish it after each change: a judge needs the latest."""
    click.echo(Registry.open(folder).head())


@click.command()
@registry_argument
@click.option("--verify", is_flag=True, help="First replay the log and hash every stored file.")
@json_option
def status(folder: Path, verify: bool, as_json: bool) -> None:
    """Show the recipients, releases, cases and budget."""
    registry = Registry.open(folder)
    if verify:
        registry.verify()
    state = registry.status()
    if as_json:
        click.echo(msgspec.json.encode(state))
        return
    click.echo(f"Registry    {state.registry}")
    click.echo(f"Head        {state.head}{' (verified)' if verify else ''}")
    if state.rolled_back:
        click.echo("            Rolled back: nobody is certified until `zkcred reconcile`.")
    if state.may_lack_revocation:
        click.echo("            It may have forgotten a revocation or a new key: repeat those.")
    click.echo(
        f"Budget      {state.spent} spent of {state.total_budget}; {state.left} left, "
        f"of which the next case takes {state.default_budget}"
    )
    revoked = f"; revoked: {', '.join(state.revoked)}" if state.revoked else ""
    click.echo(f"Recipients  {state.recipients:,}{revoked}")
    for release in state.releases:
        closed = ", closed" if release.closed else ""
        click.echo(
            f"Release     {release.name}: {' + '.join(release.carriers)}, "
            f"issued to {release.issued:,} of at most {release.capacity:,}{closed}"
        )
        if release.leads_only_because:
            click.echo(f"            Leads only: {release.leads_only_because}.")
        elif release.leads_only_for:
            click.echo(f"            Leads only for: {', '.join(release.leads_only_for)}.")
    for case in state.cases:
        click.echo(
            f"Case        {case.case} {case.time} {case.verdict} {', '.join(case.accused)}".rstrip()
        )
