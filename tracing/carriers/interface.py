"""A carrier writes a row into a model, and reads it from a suspect. This is its interface.

A carrier never sees the code. It is handed one row to embed, and reads without any row: that
independence is the premise of every certificate.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracing.codes import Scheme
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput, UnsupportedModel

Row: TypeAlias = NDArray[np.uint8]
Values: TypeAlias = NDArray[np.float64]
# Consecutive weights: the number of the first, and each one's evidence and precision.
Weighed: TypeAlias = tuple[int, Array, Array]
Settings = TypeVar("Settings", bound=msgspec.Struct)


class Observed(StrEnum):
    """The kinds of thing that can be seen of a suspect. All but its weights are answers."""

    WEIGHTS = "weights"
    SCORES = "scores"  # a logit or a probability for each class
    LABELS = "labels"  # the top class alone
    FEATURES = "features"  # the inputs of the output layer


class Coverage(msgspec.Struct, frozen=True):
    """How much of a suspect was read. It is shown in reports, so it depends on no row."""

    unit: str  # what is counted: "weights", "answers", ...
    read: int
    total: int
    fit: float  # agreement of what was read with the base, from 0 to 1
    notes: tuple[str, ...] = ()  # what had to be undone, such as "channel permutation"
    steps: int = 0  # by which a reading of outputs was refined


@dataclass(frozen=True)
class Readout:
    """One value per code position: near +1 for a 1, near -1 for a 0, and NaN where erased.

    `precision` is given only by a carrier that spreads each position over many weights. It is
    1 / the variance that a value gets from its weights' noise, and about the number of those
    weights in an untouched copy.

    `parts` are the same values read from parts of the model, for the reader in
    `decoders.agreement`. Each matrix of them is a band, with one part in each row.

    `residuals` goes through the suspect again, part by part, so that seals can be read from it.
    """

    values: Values = field(repr=False)
    coverage: Coverage
    precision: Values | None = field(default=None, repr=False)
    related: bool = True  # False if the suspect has only its shapes in common with the base
    parts: tuple[Array, ...] = field(default=(), repr=False)
    residuals: Callable[[], Iterable[Iterable[Weighed]]] | None = field(default=None, repr=False)
    from_parent: bool = False  # whether a parent's weights went into the values
    breadth: float = 1  # the share of the marked weights on which the values rest
    sources: Set[str] = field(default=frozenset(), repr=False)  # the suspect's tensors, if read


@dataclass(frozen=True)
class Parent:
    """The public model that a base was fine-tuned from, which a leaker has too."""

    digest: str
    load: Callable[[], Model] = field(repr=False)  # most readings do without the model itself
    studied: Model = field(repr=False)  # what `Carrier.study_parent` made of it
    unnoticed: float = 0  # `Carrier.unnoticed_in`; 0 if it was fixed before any copy left


@dataclass(frozen=True)
class Embedding:
    """A marked model, which may be lazy, and the way to read its mark back.

    `read_back` is called with the finished copy, after each of its tensors was fetched once.
    """

    model: Model = field(repr=False)
    read_back: Callable[[Model], Values]


Embedder: TypeAlias = Callable[[Model, Row], Embedding]


@dataclass(frozen=True)
class Fitted:
    """What a carrier learnt from the base. The release stores it and commits to it."""

    settings: Mapping[str, Any]  # JSON; goes into the log, so it holds no secret
    arrays: Model = field(default_factory=dict, repr=False)  # as private as the key


@dataclass(frozen=True)
class Plan:
    """A request for one carrier of a release. `fit(base, key, length)` may refuse the base."""

    kind: str
    scheme: Scheme
    fit: Callable[[Model, bytes, int], Fitted]
    share: int = 1  # its weight in the budget, among the carriers that read a suspect


@dataclass(frozen=True)
class Context:
    """Everything that a carrier is opened with, by the registry and by the judge alike."""

    base: Model = field(repr=False)
    key: bytes = field(repr=False)
    length: int
    fitted: Fitted
    folder: Path | None = None  # private state of a leads-only release; the judge has none


class Carrier:
    """The base of every carrier. A subclass describes itself, and has a line in `catalogue`."""

    version: ClassVar[int]  # of the stored settings that it reads
    observes: ClassVar[tuple[Observed, ...]] = (Observed.WEIGHTS,)  # the most telling first
    trains = False  # whether each copy must be trained, which only an adapter can do

    def __init__(self, context: Context) -> None:
        if (stored := context.fitted.settings.get("version")) != self.version:
            raise MalformedInput(
                f"this release has version {stored!r} of the {type(self).__name__}, and only "
                f"version {self.version} is known here; upgrade zkcred"
            )
        self.context, self.arrays = context, context.fitted.arrays

    def stored_settings(self, kind: type[Settings]) -> Settings:
        try:
            return msgspec.convert(self.context.fitted.settings, kind)
        except msgspec.ValidationError as error:
            raise MalformedInput(f"a carrier's settings are damaged: {error}") from error

    def embed(self, model: Model, row: Row) -> Embedding:
        """Mark `model`, the base with any earlier carriers' marks, leaving it untouched.

        A carrier that trains keeps this refusal, and an adapter supplies an `Embedder` instead.
        """
        raise UnsupportedModel(
            "this release trains each copy, which needs the module and its inputs; "
            "issue from ml_adapters.pytorch.open_release(registry, module, name=..., inputs=...)"
        )

    def read(self, suspect: Model) -> Readout | None:
        """Read a suspect's weights, or return None if they hold nothing for this carrier."""
        return None

    def study_parent(self, parent: Model) -> Model | None:
        """What `read_with_parent` needs, or None if this carrier has no use for that model."""
        return None

    def unnoticed_in(self, parent: Model) -> float:
        """The largest share of a copy's mark that this parent could hold and pass screening."""
        return 0

    def read_with_parent(self, suspect: Model, parent: Parent) -> Readout | None:
        return self.read(suspect)
