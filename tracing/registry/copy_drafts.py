"""A copy on its way to a file: write it, and check that the file holds exactly that copy."""

import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from tracing.formats import Layout, open_stored
from tracing.formats.checksums import Checksum, checksum
from tracing.formats.writing import Writer
from tracing.models import DescribedModel, TensorSpec, made_ahead
from tracing.progress import ticker
from zkcred.arrays import Array, Model
from zkcred.errors import UnsupportedModel, ZkcredError
from zkcred.model_digest import ModelHasher
from zkcred.outputs import naming, sync_all
from zkcred.threads import map_tensors, sharing_pool


@dataclass
class CopyDraft:
    """It touches no log, so any thread may `write` it."""

    recipient: str
    marked: Model
    specs: Mapping[str, TensorSpec]
    layout: Layout | None
    scratch: Path
    path: Path  # which it will get, and which errors name
    _digest: bytes | None = None
    _cancelled: threading.Event = field(default_factory=threading.Event)

    def write(self, writer: Writer) -> None:
        with naming(self.path):
            made = self._stream_to(writer)
            with sharing_pool(1) as pool:  # check the file while the disk takes it
                synced = pool.submit(sync_all, self.scratch)
                digest = self._digest_if_it_holds(made)
            if digest is not None:
                synced.result()
        self._digest = digest

    def cancel(self) -> None:
        """Make a `write` in another thread end soon."""
        self._cancelled.set()

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    def digest(self) -> bytes:
        """The written copy's digest. Refuses a file that is not the marked model."""
        if self._digest is None:
            raise UnsupportedModel(
                f"what was written for {self.path} is not the marked model, so the copy was "
                "withheld; check the disk, and any writer of your own"
            )
        return self._digest

    def _stream_to(self, writer: Writer) -> dict[str, Checksum]:
        """Give `writer` the marked model, and return the checksum of each tensor that was made."""
        made, expected = {}, deque(self.specs)

        def make(name: str) -> Array:
            array = self.marked[name]
            made[name] = checksum(array)
            return array

        with (
            ticker(f"Marking for {self.recipient}", len(self.specs)) as tick,
            closing(made_ahead(make, self.specs)) as ahead,
        ):

            def fetch(name: str) -> Array:
                self._stop_if_cancelled()
                tick()
                if not expected or name != expected[0]:  # a writer may take any order
                    return make(name)
                expected.popleft()
                return next(ahead)

            writer(DescribedModel(self.specs, fetch), self.layout, self.scratch)
        return made

    def _digest_if_it_holds(self, made: Mapping[str, Checksum]) -> bytes | None:
        hasher = ModelHasher()

        def is_as_made(name: str, array: Array) -> bool:
            self._stop_if_cancelled()
            hasher.add(name, array)
            return checksum(array) == made[name]

        try:
            with open_stored(self.scratch) as written:
                if not written.keys() == made.keys() == self.marked.keys():
                    return None
                same = map_tensors(is_as_made, written)
        except ZkcredError:
            return None
        return hasher.digest() if all(same) else None
