"""Open what a release committed to: its key gives each carrier and code."""

from collections.abc import Callable
from pathlib import Path

from tracing.carriers.catalogue import open_carrier
from tracing.carriers.interface import Carrier, Context, Fitted
from tracing.codes import Code
from tracing.derivation import derive
from tracing.records import CarrierTerms, Released
from zkcred.arrays import Model
from zkcred.errors import MalformedInput


def carrier_key(release_key: bytes, kind: str) -> bytes:
    return derive(release_key, "carrier", kind)


class KeyedRelease:
    """A release's terms together with its key. `load(digest)` gives a stored model."""

    def __init__(
        self, terms: Released, key: bytes, load: Callable[[str], Model], folder: Path | None = None
    ) -> None:
        self.terms, self.folder = terms, folder
        self._key, self._load = key, load
        self._carriers: dict[str, Carrier] = {}
        self._codes: dict[str, Code] = {}

    @property
    def name(self) -> str:
        return self.terms.name

    @property
    def capacity(self) -> int:
        return self.terms.capacity

    @property
    def kinds(self) -> list[str]:
        """The carriers, in the order in which they are embedded."""
        return [carrier.kind for carrier in self.terms.carriers]

    @property
    def base(self) -> Model:
        """The unmarked model. Whoever gets it can leak it untraced."""
        return self._load(self.terms.base)

    def rekeyed(self, key: bytes) -> "KeyedRelease":
        """The same base and terms under another key, whose copies no registry can trace."""
        return KeyedRelease(self.terms, key, self._load)

    def carrier_terms(self, kind: str) -> CarrierTerms:
        for carrier in self.terms.carriers:
            if carrier.kind == kind:
                return carrier
        raise MalformedInput(f"{self.name} has no {kind} carrier, only: {', '.join(self.kinds)}")

    def carrier(self, kind: str) -> Carrier:
        if kind not in self._carriers:
            terms = self.carrier_terms(kind)
            fitted = Fitted(terms.settings, self._load(terms.arrays) if terms.arrays else {})
            key, length = carrier_key(self._key, kind), terms.scheme.length
            context = Context(self.base, key, length, fitted, self.folder)
            self._carriers[kind] = open_carrier(kind, context)
        return self._carriers[kind]

    def code(self, kind: str) -> Code:
        if kind not in self._codes:
            self._codes[kind] = Code(
                self.carrier_terms(kind).scheme, derive(self._key, "code", kind)
            )
        return self._codes[kind]
