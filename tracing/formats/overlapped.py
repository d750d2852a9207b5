"""Write one tensor to a file, and on to the disk, while the caller makes the next."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from zkcred.threads import sharing_pool, usable_cores

_SMALLEST_OVERLAPPED = 1 << 20  # below this, handing over costs more than it saves
# Linux caches a longer write in huge pages, which a virtual machine can be slow to supply.
_PIECE = 1 << 19


@contextmanager
def overlapped_writes(path: Path) -> Iterator[Callable[[int, memoryview], None]]:
    """Yield `write(offset, data)`. It holds `data` until the next call, or the end of the block."""
    with path.open("wb", buffering=1 << 18) as file, sharing_pool(1) as worker:
        pending: list[Future[None]] = []
        position, spare_core = 0, usable_cores() > 1

        def write_large(offset: int, data: memoryview) -> None:
            for start in range(0, len(data), _PIECE):
                file.write(data[start : start + _PIECE])
            if hasattr(os, "posix_fadvise"):  # starts write-back, so that the final sync is short
                os.posix_fadvise(file.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)

        def write(offset: int, data: memoryview) -> None:
            nonlocal position
            if pending:
                pending.pop().result()
            if offset != position:
                file.seek(offset)
            position = offset + len(data)
            if len(data) < _SMALLEST_OVERLAPPED:
                file.write(data)
            elif not spare_core:
                write_large(offset, data)
            else:
                pending.append(worker.submit(write_large, offset, data))

        yield write
        if pending:
            pending.pop().result()
