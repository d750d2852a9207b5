"""backup, restore and reconcile."""

from pathlib import Path

import click

from tracing import Registry
from zkcred_cli.options import PATH, force_option, registry_argument
from zkcred_cli.prompts import ask_to_publish, confirm, yes_option


@click.command()
@registry_argument
@click.option("-o", "--output", metavar="FILE", required=True, type=PATH)
@force_option
def backup(folder: Path, output: Path, force: bool) -> None:
    """Check the registry, and write all of it to one file."""
    head = Registry.open(folder).backup(output, overwrite=force)
    click.echo(f"Wrote {output}, at the head {head}.")
    click.echo("It holds every key and unmarked model, unencrypted: keep it as private as REG.")


@click.command()
@click.argument("file", type=PATH)
@registry_argument
@click.option("--head", required=True, metavar="HEX", help="The latest head that was published.")
def restore(file: Path, folder: Path, head: str) -> None:
    """Make the registry REG, in a new folder, from the backup FILE."""
    if Registry.restore(file, folder, head=head).status().rolled_back:
        click.echo(f"Restored {folder}. It has lost history, so it needs `zkcred reconcile`.")
    else:
        click.echo(f"Restored {folder}. No later head is known, so it certifies as before.")


@click.command()
@registry_argument
@click.option("--keep", multiple=True, metavar="V", help="A release that stays certified.")
@click.option(
    "--spent", metavar="P", help="The budget spent before the rollback, if it is not known here."
)
@yes_option
def reconcile(folder: Path, keep: tuple[str, ...], spent: str | None, yes: bool) -> None:
    """Let a registry that was rolled back certify again.

    First repeat what it has forgotten: enrol, revoke, rekey and release again, and `demote` each
    release or recipient that lost evidence, a refusal or --trained-on had put in doubt. What was
    done on this machine is remembered outside the folder, and `status` shows it as demoted.

    Then give --keep for each release of which nothing else was lost. The others give leads only,
    for good, in earlier cases too. Then issue again to those whose copies were forgotten.
    """
    registry = Registry.open(folder)
    kept, state = {registry.get_release(name).name for name in keep}, registry.status()
    certifying = [each.name for each in registry.releases() if not each.terms.leads_only]
    losing, warnings = [name for name in certifying if name not in kept], []
    if losing and state.rolled_back:
        warnings.append(
            "Without --keep, these will give leads only, for good, and in earlier cases too: "
            f"{', '.join(losing)}."
        )
    if state.may_lack_revocation:
        warnings.append("A revocation or a new key may have been lost. Repeat those first.")
    if warnings:
        confirm(" ".join(warnings), yes)
    registry.reconcile(keep=keep, spent=spent)
    click.echo(f"Reconciled. The budget has {registry.budget_left()} left. Make a new backup.")
    ask_to_publish(registry)
