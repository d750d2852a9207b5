"""Make many copies from the two extreme ones: those whose rows are all zeros and all ones.

A weight's marked value depends on one bit of the row. So every copy holds, weight by weight, the
value of one extreme or of the other, and choosing is many times cheaper than marking.
"""

import math
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tracing.carriers.interface import Embedder, Embedding, Row, Values
from tracing.carriers.spread import kernels
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.carriers.spread.duplicates import with_transposes
from tracing.carriers.spread.marking import mark
from tracing.carriers.spread.pattern import Pattern
from tracing.carriers.spread.sites import Site
from tracing.formats.checksums import Checksum, checksum
from tracing.formats.mapped_file import MappedFile
from tracing.formats.model_file import raw_bytes
from tracing.models import DescribedModel, TensorSpec, describe
from tracing.progress import track
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput
from zkcred.outputs import naming
from zkcred.threads import in_threads

_FEWEST_COPIES = 4
_ALIGNMENT = 64
_TRUSTED_FOR = 60.0  # seconds; a disk may decay, so they are checked as often as a stored base is


def is_worth_storing(carrier: SpreadCarrier, copies: int, folder: Path, out: Path) -> bool:
    """Whether the extremes pay for themselves, and leave half of the disk and the memory free.

    They go to `folder`, and must not take the room that the copies need in `out`. Were they too
    large for the system to cache, reading them would take longer than marking.
    """
    specs = describe(carrier.context.base)
    size = 2 * sum(specs[site.names[0]].nbytes for site in carrier.sites)
    room = shutil.disk_usage(folder).free
    if folder.stat().st_dev == out.stat().st_dev:
        room -= copies * sum(spec.nbytes for spec in specs.values())
    if hasattr(os, "sysconf"):
        room = min(room, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return copies >= _FEWEST_COPIES and size < room // 2


@contextmanager
def choosing_embedder(carrier: SpreadCarrier, folder: Path) -> Iterator[Embedder]:
    """Stands in for `carrier.embed` on the base, and gives the same bytes.

    The extremes give the base away. So their file in `folder` has no name, and ends with the
    process however that ends.
    """
    with naming(folder), tempfile.TemporaryFile(dir=folder) as file:
        yield ExtremeCopies(carrier, file, folder).embed


class ExtremeCopies:
    def __init__(self, carrier: SpreadCarrier, file: BinaryIO, folder: Path) -> None:
        context, sites = carrier.context, carrier.sites
        self._transposes = carrier.transposes
        self._pattern = Pattern(context.key, context.length)
        self._site_of = {name: site for site in sites for name in site.names}
        rows = [np.full(context.length, bit, np.uint8) for bit in (0, 1)]
        copies = [mark(context.base, sites, context.key, row) for row in rows]

        def marked(site: Site, bit: int) -> tuple[Site, Array, Checksum]:
            tensor = copies[bit].model[site.names[0]]
            return site, tensor, checksum(tensor)

        # For each site's start: the offset and the checksum of its two tensors.
        self._places: dict[int, list[tuple[int, Checksum]]] = defaultdict(list)
        steps = track(list(product(sites, (0, 1))), "Preparing")
        jobs = ((partial(marked, site, bit), 4 * site.size) for site, bit in steps)
        for site, tensor, made in in_threads(jobs):
            self._places[site.start].append((file.tell(), made))
            file.write(raw_bytes(tensor))
            file.write(bytes(-tensor.nbytes % _ALIGNMENT))
        file.flush()
        self._file = MappedFile(folder, file)
        self._trusted_until: dict[int, float] = {}  # by offset
        self._read_zeros, self._read_ones = (copy.read_back(copy.model) for copy in copies)

    def embed(self, base: Model, row: Row) -> Embedding:
        specs = describe(base)
        masks = {size: np.where(row, -1, 0).astype(f"i{size}") for size in (1, 2, 4, 8)}

        def fetch(name: str) -> Array:
            if name not in self._site_of:
                return base[name]
            spec = specs[name]
            return self._chosen(self._site_of[name], spec, masks[spec.dtype.itemsize])

        def read_back(_: Model) -> Values:
            """A position's weights all come from one extreme, so it reads as it did there."""
            return np.where(row, self._read_ones, self._read_zeros)

        return with_transposes(Embedding(DescribedModel(specs, fetch), read_back), self._transposes)

    def _chosen(self, site: Site, spec: TensorSpec, masks: Array) -> Array:
        zero, one = (self._stored(*place, spec) for place in self._places[site.start])
        chosen = np.empty(spec.shape, spec.dtype)
        zero, one, out = (each.reshape(-1).view(masks.dtype) for each in (zero, one, chosen))
        shifts = self._pattern.shifts(site.start, site.size)
        kernels.choose(zero, one, masks, shifts, site.start, out)
        return chosen

    def _stored(self, offset: int, made: Checksum, spec: TensorSpec) -> Array:
        tensor = self._file.array(offset, spec)
        if time.monotonic() < self._trusted_until.get(offset, -math.inf):
            return tensor
        if checksum(tensor) != made:
            raise MalformedInput(
                f"a temporary file in {self._file.path} has changed, so the copy was withheld; "
                "check the disk, and issue again"
            )
        self._trusted_until[offset] = time.monotonic() + _TRUSTED_FOR
        return tensor
