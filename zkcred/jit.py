"""The decorators for Numba kernels. Importing this module imports Numba.

A first compile is announced once, at level INFO, on the logger "zkcred.jit".
"""

import logging
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import config, njit
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

_kernels: set[object] = set()


def kernel(function: Function) -> Function:
    """Compile on first use, cache on disk where any folder allows it, and run without the GIL."""
    return _declare(function)


def summing_kernel(function: Function) -> Function:
    """`kernel`, for floating-point sums that may be reordered, or they would not vectorise."""
    return _declare(function, fastmath={"reassoc", "nsz"})


def _declare(function: Function, **options: Any) -> Function:
    function.__qualname__ += f"_{_stamp(function.__module__):08x}"  # it names the cache's files
    declare = partial(njit, function, nogil=True, error_model="numpy", **options)
    compiled = _cached(declare) or _cached_privately(declare) or declare()
    _kernels.add(compiled)
    return cast(Function, compiled)


def processor() -> tuple[str, str, str]:
    """The target triple, model and features that kernels are compiled for."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


@cache
def _stamp(module: str) -> int:
    """A checksum of what a module's kernels are built from, apart from their own file.

    Numba would keep a stale callee from another file, or code without bounds checks; and two kinds
    of processor that share a folder could write over each other's code.
    """
    files = {Path(str(sys.modules[name].__file__)) for name in _callee_modules(module, set())}
    if (package := module.rpartition(".")[0]).endswith("._kernels"):
        # A package of kernels compiles in its own plain functions and tables as well.
        files.update(Path(sys.modules[package].__path__[0]).glob("*.py"))
    stamp = zlib.crc32(repr((processor(), bool(config.BOUNDSCHECK))).encode())
    for file in sorted(files):
        stamp = zlib.crc32(file.read_bytes(), stamp)
    return stamp


def _callee_modules(module: str, found: set[str]) -> set[str]:
    """The modules of the same package whose kernels or intrinsics `module` can reach."""
    package = module.partition(".")[0]
    for value in list(getattr(sys.modules.get(module), "__dict__", {}).values()):
        if type(value).__module__.startswith("numba."):
            name = getattr(value, "__module__", "")
            if name.startswith(f"{package}.") and name != module and name not in found:
                found.add(name)
                _callee_modules(name, found)
    return found


def _cached(declare: Callable[..., Any]) -> Any:
    try:
        compiled = declare(cache=True)
    except RuntimeError:  # neither the package's folder nor the home folder can be written
        return None
    if not config.DISABLE_JIT:
        compiled._cache.__class__ = _ForgivingCache  # Numba has no setting for a cache's class
    return compiled


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """A cache only saves time, so neither a power cut nor a full disk may stop a kernel."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports all that its compiler needs, and SciPy with it. That is
        # a third of a short command, and compiled code needs only the runtime.
        with suppress(Exception):  # these are private, and may change
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            try:
                self.flush()
            except OSError:
                self.disable()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def _cached_privately(declare: Callable[..., Any]) -> Any:
    """Cache in the temporary folder. A cache is code, so nobody else may be able to write it."""
    if not hasattr(os, "getuid"):
        return None
    try:
        folder = Path(tempfile.gettempdir(), f"zkcred-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        return None
    chosen, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        return _cached(declare)
    finally:
        config.CACHE_DIR = chosen


class _Announcer(event.Listener):  # type: ignore[misc]
    """Numba sends this event only when its cache has missed."""

    announced = False

    def on_start(self, started: Any) -> None:
        if not self.announced and started.data["dispatcher"] in _kernels:
            self.announced = True
            logging.getLogger(__name__).info(
                "Compiling kernels for this processor. It takes some seconds, on first use only."
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
