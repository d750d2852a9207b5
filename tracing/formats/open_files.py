"""Many model files, of which only those used last are kept open."""

from collections.abc import Callable
from pathlib import Path
from threading import RLock

from tracing.formats.model_file import ModelFile
from zkcred.arrays import Array


class OpenFiles:
    """An open file takes two descriptors, and macOS allows a process 256."""

    def __init__(self, open_file: Callable[[Path], ModelFile], most: int) -> None:
        self._open_file, self._most = open_file, most
        self._open: dict[Path, ModelFile] = {}
        self._lock = RLock()

    def file(self, path: Path) -> ModelFile:
        """Opening other files may close this one, so read its tensors with `fetch`."""
        with self._lock:
            file = self._open.pop(path) if path in self._open else self._open_file(path)
            if len(self._open) >= self._most:
                self.forget(next(iter(self._open)))
            self._open[path] = file
            return file

    def fetch(self, path: Path, name: str) -> Array:
        with self._lock:
            return self.file(path)[name]

    def forget(self, path: Path) -> None:
        """Close a file, so that its next use opens whatever is at `path` by then."""
        with self._lock:
            if path in self._open:
                self._open.pop(path).close()

    def close(self) -> None:
        for path in list(self._open):
            self.forget(path)
