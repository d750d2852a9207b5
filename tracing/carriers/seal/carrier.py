"""The seal of one release: the packages that it writes, and the secrets that it reads."""

from collections.abc import Sequence
from typing import BinaryIO

from blake3 import blake3

from tracing.carriers.interface import Readout, Row, Values
from tracing.carriers.seal.marking import versions
from tracing.carriers.seal.reading import SoughtSeal, read_segments
from tracing.carriers.seal.stripes import Stripes
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.carriers.spread.pattern import Pattern
from tracing.carriers.spread.sites import Site
from tracing.derivation import derive
from tracing.formats import Layout
from tracing.formats.model_file import raw_bytes
from tracing.formats.sealed_model import index_part
from tracing.models import describe
from tracing.progress import track
from zkcred.arrays import Array, Model
from zkcred.seals import PackageWriter, SealRequest


class SealCarrier:
    """It carries a recipient's secret and no row, so it is no `Carrier`, and certifies nobody."""

    def __init__(self, spread: SpreadCarrier, key: bytes) -> None:
        self._spread, self._key = spread, key
        self._stripes = Stripes(spread.sites)
        self._ordinary = Pattern(spread.context.key, spread.context.length)

    def _pattern(self, request: SealRequest) -> Pattern:
        key = derive(self._key, "pattern", request.id.hex())
        return Pattern(key, self._ordinary.length)

    def versions(self, request: SealRequest, site: Site, copy: Array) -> Array:
        """Both versions of one site, from that tensor of the recipient's ordinary copy."""
        base = self._spread.context.base[site.names[0]]
        return versions(copy, base, site, self._ordinary, self._pattern(request))

    def write_package(
        self, file: BinaryIO, request: SealRequest, copy: Model, row: str, layout: Layout | None
    ) -> bytes:
        """Seal the recipient's ordinary `copy`, a tensor at a time. Return the package's digest.

        `row` is the id of the row that the copy carries.
        """
        base, sites = self._spread.context.base, self._spread.sites
        parts = {name: number for number, site in enumerate(sites, 1) for name in site.names}
        transposes = self._spread.transposes
        parts |= {name: parts[source] for name, source in transposes.items()}
        unmarked = [name for name in base if name not in parts]
        parts |= {name: number for number, name in enumerate(unmarked, 1 + len(sites))}

        # Another row after a rollback, or parts in another order, must get another keystream.
        index = index_part(describe(base), parts, layout, list(transposes))
        entropy = derive(self._key, "package", row, blake3(index).hexdigest(), self._stripes.length)
        package = PackageWriter(file, request, entropy)
        package.add_common(index)
        for site in track(sites, "Sealing"):
            both = self.versions(request, site, copy[site.names[0]])
            stripe = self._stripes.length * both.itemsize
            package.add_sealed(raw_bytes(both[0]), raw_bytes(both[1]), stripe)
            del both  # before the next one is made
        for name in unmarked:
            package.add_common(raw_bytes(copy[name]))
        return package.finish()

    def read(
        self, readout: Readout, biases: Values, sought: Sequence[tuple[SealRequest, Row]]
    ) -> list[bytes | None]:
        """The secret of each request, where it can be read. Each comes with its recipient's row."""
        seals = [
            SoughtSeal(self._pattern(request), row, biases, readout) for request, row in sought
        ]
        read_segments(readout, self._ordinary, self._stripes, seals)
        pairs = zip(sought, seals, strict=True)
        return [request.find_secret(seal.scores()) for (request, _), seal in pairs]
