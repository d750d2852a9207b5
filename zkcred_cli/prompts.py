"""What commands say before a step that cannot be undone, and after one that a judge must see."""

import sys

import click

from tracing import Registry

yes_option = click.option("--yes", is_flag=True, help="Do not ask before going ahead.")


def on_terminal() -> bool:
    return sys.stdin.isatty()


def confirm(warning: str, yes: bool) -> None:
    """Always give the warning. On a terminal, also ask, unless `yes`."""
    click.echo(warning, err=True)
    if not yes and on_terminal() and not click.confirm("Go ahead?", err=True):
        raise click.UsageError("Nothing was changed.")


def ask_to_publish(registry: Registry) -> None:
    click.echo(f"Publish this head: {registry.head()}")
