"""Options that several commands share."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracing.formats.limits import DEFAULT_LIMITS, Limits

if TYPE_CHECKING:
    from tracing.formats import ModelFile

_LIMITS = {
    "max_header_bytes": "Largest header of a model file.",
    "max_tensors": "Most tensors in a model.",
    "max_unpacked_bytes": "Most that a compressed model file may unpack to.",
    "max_header_values": "Most values in a header, such as a pickle's instructions.",
}

_GRAPH_LIMITS = {
    "max_graph_seconds": "Time for running an ONNX graph, beyond what its base's size earns.",
    "max_graph_bytes": "Memory for running an ONNX graph, likewise.",
}

PATH = click.Path(path_type=Path)

registry_argument = click.argument("folder", metavar="REG", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
force_option = click.option("--force", is_flag=True, help="Overwrite an output file that exists.")
parent_option = click.option(
    "--parent",
    metavar="MODEL",
    type=PATH,
    help="The public model that the base was fine-tuned from, or that an adapter applies to.",
)
strength_option = click.option(
    "--strength", default=1.0, metavar="X", help="Scale the mark; `audit` shows what that does."
)


def open_suspect(path: Path, limits: Limits) -> "ModelFile":
    """Say what was left out of it, since that could be why nobody is named."""
    from tracing import open_model

    suspect = open_model(path, limits=limits, suspect=True)
    if suspect.unread:
        click.echo(f"Not all of the suspect was read: {suspect.unread[0]}", err=True)
    elif skipped := suspect.skipped:
        click.echo(f"Skipped {len(skipped):,}, such as {skipped[0]}", err=True)
    return suspect


def open_parent(path: Path | None, limits: Limits) -> "AbstractContextManager[ModelFile | None]":
    from tracing import open_model

    return nullcontext() if path is None else open_model(path, limits=limits)


def limit_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option for each limit on model files, and pass them on together as `limits`."""
    return _with_options(command, _LIMITS)


def graph_limit_options(command: Callable[..., None]) -> Callable[..., None]:
    """`limit_options`, for a command that also runs a suspect."""
    return _with_options(command, _LIMITS | _GRAPH_LIMITS)


def _with_options(command: Callable[..., None], fields: dict[str, str]) -> Callable[..., None]:
    @functools.wraps(command)
    def with_limits(*args: Any, **options: Any) -> None:
        limits = Limits(**{field: options.pop(field) for field in fields})
        command(*args, limits=limits, **options)

    for field, summary in reversed(fields.items()):
        click.option(
            "--" + field.replace("_", "-"),
            type=click.IntRange(min=1),
            default=getattr(DEFAULT_LIMITS, field),
            metavar="N",
            help=summary,
        )(with_limits)
    return with_limits
