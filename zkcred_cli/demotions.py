"""demote and close."""

from pathlib import Path

import click

from tracing import Registry
from zkcred_cli.options import registry_argument
from zkcred_cli.prompts import ask_to_publish, confirm, yes_option

_recipient_option = click.option(
    "--recipient", "names", multiple=True, metavar="NAME", help="Only this one; may be repeated."
)


@click.command()
@registry_argument
@click.argument("version", metavar="V")
@_recipient_option
@yes_option
def demote(folder: Path, version: str, names: tuple[str, ...], yes: bool) -> None:
    """End certificates for the release V, or for some recipients' copies of it.

    Use it when a copy went to the wrong person, was stolen, or went into a model of your own.
    Later suspects give leads only. Earlier cases stand, and say that this happened.
    """
    registry = Registry.open(folder)
    confirm(f"{_describe(registry, version, names)} will give leads only, for good.", yes)
    registry.demote(version, names or None)
    ask_to_publish(registry)


@click.command()
@registry_argument
@click.argument("version", metavar="V")
@_recipient_option
@yes_option
def close(folder: Path, version: str, names: tuple[str, ...], yes: bool) -> None:
    """Like demote, and issue no more such copies."""
    registry = Registry.open(folder)
    copies = _describe(registry, version, names)
    confirm(f"{copies} will no longer be issued, and will give leads only, for good.", yes)
    registry.close(version, names or None)
    ask_to_publish(registry)


def _describe(registry: Registry, version: str, names: tuple[str, ...]) -> str:
    """Refuses an unknown release or name, before anything is asked."""
    whose = ", ".join(registry.recipient(name).name for name in names) or "every recipient"
    return f"The copies of {registry.get_release(version).name} for {whose}"
