"""Open what a release committed to: its key gives each carrier and code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tracing.carriers.catalogue import open_carrier
from tracing.carriers.interface import Carrier, Context, Embedder, Embedding, Fitted, Plan
from tracing.carriers.probing import ProbedCarrier
from tracing.codes import Code, Scheme
from tracing.derivation import derive
from tracing.records import CarrierTerms, Released
from tracing.records.evidence import OpenedCarrier, OpenedRow
from zkcred.arrays import Model
from zkcred.errors import MalformedInput

_NO_ARRAYS: Model = {}


def carrier_key(release_key: bytes, kind: str) -> bytes:
    return derive(release_key, "carrier", kind)


def release_code(scheme: Scheme, release_key: bytes, kind: str) -> Code:
    return Code(scheme, derive(release_key, "code", kind))


def opened_carrier(scheme: Scheme, release_key: bytes, kind: str) -> OpenedCarrier:
    biases = release_code(scheme, release_key, kind).numerators.astype("<u2").tobytes()
    return OpenedCarrier(carrier_key(release_key, kind), biases)


def fit_carrier(plan: Plan, base: Model, release_key: bytes) -> Fitted:
    return plan.fit(base, carrier_key(release_key, plan.kind), plan.scheme.length)


class KeyedRelease:
    """A release's terms together with its key. `load(digest)` gives a stored model."""

    def __init__(
        self, terms: Released, key: bytes, load: Callable[[str], Model], folder: Path | None = None
    ) -> None:
        self.terms, self.folder = terms, folder
        self._key, self._load = key, load
        self._carriers: dict[str, Carrier] = {}
        self._codes: dict[str, Code] = {}

    @staticmethod
    def in_memory(base: Model, plans: Sequence[Plan], key: bytes, capacity: int) -> "KeyedRelease":
        """A release that no registry knows, for trying marks out. Its copies must never leave."""
        models, carriers = {"base": base}, []
        for plan in plans:
            fitted = fit_carrier(plan, base, key)
            models[plan.kind] = fitted.arrays
            settings = dict(fitted.settings)
            carriers.append(CarrierTerms(plan.kind, plan.scheme, plan.share, settings, plan.kind))
        terms = Released("trial", "base", "", capacity, carriers, None, [], leads_only=False)
        return KeyedRelease(terms, key, models.__getitem__)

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

    @property
    def parent(self) -> Model | None:
        """The public model that the base was fine-tuned from, if the release was made with it."""
        return self._load(self.terms.parent) if self.terms.parent else None

    def strengthened(self, factor: float) -> "KeyedRelease":
        """The same release with its spread mark `factor` times as strong, for trying that out."""
        name = self.carrier_terms("spread").arrays or ""
        arrays = {"scales": self._load(name)["scales"] * np.float32(factor**0.5)}  # on both axes
        return KeyedRelease(
            self.terms, self._key, lambda other: arrays if other == name else self._load(other)
        )

    def rekeyed(self, key: bytes) -> "KeyedRelease":
        """The same base and terms under another key, whose copies no registry can trace."""
        return KeyedRelease(self.terms, key, self._load)

    def carrier_terms(self, kind: str) -> CarrierTerms:
        for carrier in self.terms.carriers:
            if carrier.kind == kind:
                return carrier
        raise MalformedInput(f"{self.name} has no {kind} carrier, only: {', '.join(self.kinds)}")

    def carrier_key(self, kind: str) -> bytes:
        return carrier_key(self._key, kind)

    def carrier(self, kind: str) -> Carrier:
        """Opened again whenever `load` gives other models, as it does once a file is repaired."""
        terms, known = self.carrier_terms(kind), self._carriers.get(kind)
        base, arrays = self.base, self._load(terms.arrays) if terms.arrays else _NO_ARRAYS
        if known is None or known.context.base is not base or known.arrays is not arrays:
            key, fitted = self.carrier_key(kind), Fitted(terms.settings, arrays)
            context = Context(base, key, terms.scheme.length, fitted, self.folder)
            self._carriers[kind] = open_carrier(kind, context)
        return self._carriers[kind]

    def probed_carriers(self) -> Iterator[tuple[str, ProbedCarrier]]:
        for kind in self.kinds:
            if isinstance(carrier := self.carrier(kind), ProbedCarrier):
                yield kind, carrier

    def trained_kinds(self) -> list[str]:
        return [kind for kind in self.kinds if self.carrier(kind).trains]

    def mark(
        self, slot: int, embedders: Mapping[str, Embedder] | None = None
    ) -> tuple[Model, dict[str, Embedding]]:
        """Stack every carrier's mark for `slot` on the base. Nothing is read back or recorded.

        `embedders` stand in for the carriers of those kinds.
        """
        embedders = embedders or {}
        for kind in embedders:
            self.carrier_terms(kind)  # refuses a kind that the release lacks
        model, embeddings = self.base, {}
        for kind in self.kinds:
            embed = embedders.get(kind) or self.carrier(kind).embed
            embeddings[kind] = embed(model, self.code(kind).row(slot))
            model = embeddings[kind].model
        return model, embeddings

    def code(self, kind: str) -> Code:
        if kind not in self._codes:
            self._codes[kind] = release_code(self.carrier_terms(kind).scheme, self._key, kind)
        return self._codes[kind]

    def disclose_carrier(self, kind: str) -> OpenedCarrier:
        return opened_carrier(self.carrier_terms(kind).scheme, self._key, kind)

    def disclose_row(self, slot: int) -> OpenedRow:
        bits = [np.packbits(self.code(kind).row(slot)).tobytes() for kind in self.kinds]
        return OpenedRow(derive(self._key, "row", slot), bits)

    def row_id(self, slot: int) -> str:
        """How the public part of the log refers to a recipient's row."""
        return self.disclose_row(slot).commitment()
