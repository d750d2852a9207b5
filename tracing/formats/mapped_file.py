"""Arrays that view a file's pages, and give them back when the last view dies."""

import math
import mmap
import os
import threading
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tracing.formats.damage import truncated
from tracing.models import TensorSpec
from zkcred.arrays import Array
from zkcred.outputs import naming

# A fault maps its neighbours too, up to a huge page's worth, so those are given back as well.
_FAULT_SPAN = 2 << 20
# Below this, one read costs less than the page faults, and than undoing those of the neighbours.
_SMALLEST_MAPPED = _FAULT_SPAN


class MappedFile:
    """One mapping for the whole file: a mapping per tensor would hold a descriptor each."""

    def __init__(self, path: Path, file: BinaryIO | None = None) -> None:
        """`file` is one without a name, which errors then call `path`."""
        self.path = path
        self._file = file or path.open("rb", buffering=0)
        self.size = os.fstat(self._file.fileno()).st_size
        self._lock = threading.Lock()
        self._pages: mmap.mmap | None = None

    def read(self, offset: int, count: int) -> bytes:
        with self._lock, naming(self.path):
            self._file.seek(offset)
            data = self._file.read(count)
            # A network share, or a read of over 2 GiB, gives less than was asked for.
            while len(data) < count and (more := self._file.read(count - len(data))):
                data += more
        if len(data) != count:
            raise truncated(self.path)
        return data

    def map(self) -> mmap.mmap:
        """A new mapping of the whole file. Closing it gives its pages back."""
        pages = self._try_to_map()
        if pages is None:
            pages = mmap.mmap(-1, self.size)
            for start in range(0, self.size, _FAULT_SPAN):
                pages.write(self.read(start, min(_FAULT_SPAN, self.size - start)))
            pages.seek(0)
        return pages

    def _try_to_map(self) -> mmap.mmap | None:
        """None on a file system that cannot map files, as some network shares cannot."""
        try:
            return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:
            return None

    def array(self, offset: int, spec: TensorSpec) -> Array:
        """View the C-order tensor at `offset`, read-only and aligned."""
        nbytes = spec.nbytes
        if nbytes >= _SMALLEST_MAPPED and self._pages is None:
            self._pages = self._try_to_map()
        if nbytes < _SMALLEST_MAPPED or self._pages is None:
            return np.ndarray(spec.shape, spec.dtype, self.read(offset, nbytes))
        raw = np.frombuffer(self._pages, np.uint8, nbytes, offset)
        if hasattr(mmap, "MADV_DONTNEED"):
            start = offset - offset % _FAULT_SPAN
            length = math.ceil((offset + nbytes - start) / _FAULT_SPAN) * _FAULT_SPAN
            weakref.finalize(raw, self._pages.madvise, mmap.MADV_DONTNEED, start, length)
        if offset % spec.dtype.alignment:
            raw = raw.copy()
            raw.flags.writeable = False
        return raw.view(spec.dtype).reshape(spec.shape)

    def close(self) -> None:
        self._file.close()
        self._pages = None  # unmapped once no array views it
