"""Optional dependencies, and the error that says how to install one."""

from importlib import import_module
from types import ModuleType

from zkcred.errors import ZkcredError


class MissingExtra(ZkcredError, ImportError):
    """A feature needs a package that one of the distribution's extras installs."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or name the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise MissingExtra(
            f'{purpose} needs {error.name}; in a clone of zkcred, run: pip install ".[{extra}]"'
        ) from None
