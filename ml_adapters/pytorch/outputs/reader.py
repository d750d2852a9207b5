"""Turn batches of a suspect's answers into a readout of the default mark."""

from collections.abc import Sequence

import torch

from ml_adapters.pytorch.outputs.network import Network
from ml_adapters.pytorch.outputs.residuals import Batch, Comparison, calibrate
from tracing.carriers.interface import Coverage, Readout
from tracing.carriers.spread.gradients import read_gradient
from tracing.carriers.spread.references import FAMILIES, REFERENCES
from tracing.progress import track
from zkcred.errors import MalformedInput

RELATED = 0.9  # the fit below which finding no mark says nothing
_CLEAN = {"numbers": 0.999, "top": 0.98, "sampled": 0.8}  # fits that no reference would better
_SETTLED = 0.995  # a fit that ends the search


class OutputReader:
    """It settles on a reference and a comparison from the `first` batches, which it does not add.

    `notes` are those of an earlier reading of the same answers, and spare it the search.
    """

    def __init__(
        self, network: Network, first: Sequence[Batch], notes: tuple[str, ...] | None = None
    ) -> None:
        self._network, self._first = network, first
        self._rows, self._closeness = 0, 0.0
        if notes is not None and not set(notes) <= REFERENCES.keys():
            raise MalformedInput(f"there is no reference {notes[0]!r}; upgrade zkcred")
        self._comparison, fit, cost = self._try(notes[0] if notes else "")
        kind = "numbers" if first[0].choices is None else "sampled" if first[0].sampled else "top"
        if notes is None and fit < _CLEAN[kind]:
            self._comparison = self._try(self._best_reference(cost))[0]

    @torch.no_grad()
    def _try(self, reference: str) -> tuple[Comparison, float, float]:
        self._network.become(reference)
        return calibrate((batch.run(self._network.module), batch) for batch in self._first)

    def _best_reference(self, base_cost: float) -> str:
        """Each family is followed for as long as it fits better, until one fits well."""
        best, least = "", base_cost - _slack(base_cost)
        for family in track(FAMILIES, "Trying references"):
            previous, settled = base_cost, False
            for name in family:
                _, fit, cost = self._try(name)
                if cost < least:
                    best, least, settled = name, cost, fit >= _SETTLED
                if cost > previous + _slack(previous):
                    break
                previous = cost
            if settled:
                break
        return best

    def add(self, batch: Batch) -> None:
        compared = self._comparison.compare(batch.run(self._network.module), batch)
        self._network.pull_back(compared.outputs, compared.residuals)
        self._rows += len(compared.closeness)
        self._closeness += float(compared.closeness.sum())

    @property
    def fit(self) -> float:
        return self._comparison.fit(self._closeness / self._rows) if self._rows else 0

    def readout(self, unit: str, total: int, *, doubted: bool = False) -> Readout:
        """Of all that was added so far, out of `total` answers.

        If it is `doubted` that the suspect saw the same inputs, no fit makes it related.
        """
        carrier, reference = self._network.carrier, self._network.reference
        coverage = Coverage(unit, self._rows, total, self.fit, (reference,) if reference else ())
        gradient_of, related = self._network.gradient_of, self.fit >= RELATED and not doubted
        return read_gradient(carrier.context, carrier.sites, gradient_of, coverage, related)


def _slack(cost: float) -> float:
    """A smaller difference between two costs may be chance."""
    return 0.02 * abs(cost)
