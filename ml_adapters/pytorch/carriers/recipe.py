"""A recipe makes one carrier for a live module. This is its interface, and what it is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ml_adapters.pytorch.carriers.mark_training import MarkLoss
from ml_adapters.pytorch.classifier import Classifier, Outputs
from ml_adapters.pytorch.inputs import Examples
from ml_adapters.pytorch.training import Workbench
from tracing.carriers.interface import Plan, Row
from tracing.derivation import KEY_BYTES
from zkcred.arrays import Model

SHORT_CODE_COLLUDERS = 3  # all that a few hundred positions can resist
TRIAL_KEY = bytes(KEY_BYTES)  # of the copies that measure a mark's cost, and never leave memory


@dataclass(frozen=True)
class Request:
    """What the operator asked of `release`."""

    carriers: Sequence[str]
    max_cost: float
    students: int
    capacity: int
    colluders: int
    exclude: Sequence[str]
    parent: Model | None = None


@dataclass(frozen=True, repr=False)
class Setup:
    """The module that is being released, which the bench holds, and the operator's inputs."""

    request: Request
    bench: Workbench
    model: Classifier
    base: Model
    training: Examples
    held_out: Examples
    base_outputs: Outputs  # on the held-out inputs


@dataclass(frozen=True, repr=False)
class Tuning:
    """How strong the marks in the weights may be, and trial copies that carry them."""

    strength: float = 1
    trials: Sequence[Outputs] = ()


@dataclass(repr=False)
class Recipe:
    """A subclass has a line in `catalogue`. It trains nothing until its plan's `fit` runs."""

    setup: Setup
    kind: ClassVar[str]  # of the carrier that it makes
    trains: ClassVar[bool] = False  # each copy
    hinge: ClassVar[bool] = False  # whether it trains as ZK-Trace does, on the task's labels
    needs_no_data: ClassVar[bool] = False  # such marks are turned down together, to fit the cost

    def objections(self) -> Iterator[str]:
        """Every reason why the module cannot carry the mark, each to follow "the carrier"."""
        raise NotImplementedError

    def plan(self, tuning: Tuning) -> Plan:
        raise NotImplementedError

    @staticmethod
    def mark_loss(bench: Workbench, carrier: Any, row: Row) -> MarkLoss:
        """For a carrier that trains: the loss that draws the bench's module towards `row`."""
        raise NotImplementedError
