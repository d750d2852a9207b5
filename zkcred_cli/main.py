"""The command group: lazy subcommands, and the mapping from errors to exit statuses."""

import io
import logging
import sys
from functools import partial
from pkgutil import resolve_name
from typing import Any, NoReturn

import click

from zkcred.errors import InvalidEvidence, InvalidProof, ZkcredError

_SETTINGS = {"help_option_names": ["-h", "--help"], "show_default": True}  # of every command
# In the order in which a newcomer needs them. A module is imported only when its command runs.
_MODULES = {
    "demo": "demo",
    "init": "registry",
    "enroll": "registry",
    "plan": "plan",
    "audit": "audit",
    "release": "copies",
    "issue": "copies",
    "deliver": "copies",
    "request": "seals",
    "unseal": "seals",
    "trace": "trace",
    "probes": "trace",
    "evidence": "evidence",
    "judge": "evidence",
    "keygen": "credentials",
    "prove": "credentials",
    "verify": "credentials",
    "receipt": "receipt",
    "revoke": "registry",
    "rekey": "registry",
    "demote": "demotions",
    "close": "demotions",
    "backup": "backups",
    "restore": "backups",
    "reconcile": "backups",
    "head": "registry",
    "status": "registry",
}


def _refuse(message: str, status: int) -> NoReturn:
    click.echo(f"Error: {' '.join(message.splitlines())}", err=True)
    raise click.exceptions.Exit(status)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = resolve_name(f"zkcred_cli.{_MODULES[cmd_name]}:{cmd_name}")
        command.short_help = (command.help or "").partition("\n")[0]  # wrapped, and not cut off
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InvalidProof, InvalidEvidence) as error:
            _refuse(str(error), 1)
        except ZkcredError as error:
            _refuse(str(error), 2)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            command = (error.ctx or ctx).command_path
            _refuse(f"{error.format_message()} See '{command} --help'.", 2)
        except click.Abort:  # its own status would be 1, which says that something does not verify
            _refuse("a question got no answer, so nothing was changed", 2)
        except BrokenPipeError:
            raise
        except MemoryError as error:
            _refuse(f"out of memory{f' ({error})' if str(error) else ''}; use a larger machine", 2)
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            _refuse(f"{place}{error.strerror or error}", 2)


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


@click.group(cls=_Commands, context_settings=_SETTINGS)
@click.version_option(package_name="zkcred")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Who leaked this model? Fingerprint copies, trace a leak, and certify the finding."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot encode every name
        sys.stdout.reconfigure(errors="backslashreplace")
    # Show the library's notices, such as that of a first compile, while the command runs.
    logger, handler = logging.getLogger("zkcred"), _Echo()
    ctx.call_on_close(partial(logger.setLevel, logger.level))
    ctx.call_on_close(partial(logger.removeHandler, handler))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
