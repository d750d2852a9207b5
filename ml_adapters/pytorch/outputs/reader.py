"""Turn batches of a suspect's answers into a readout of the default mark."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from ml_adapters.pytorch.outputs.network import Network
from ml_adapters.pytorch.outputs.residuals import Batch, Comparison, calibrate
from tracing.carriers.interface import Coverage, Readout
from tracing.carriers.spread.gradients import read_gradient
from tracing.carriers.spread.references import COARSE, FINE, REFERENCES
from tracing.progress import track
from zkcred.errors import MalformedInput

RELATED = 0.9  # the fit below which finding no mark says nothing
# For each kind of answer, the fits below which the fine references are tried, and the coarse ones.
_SEARCH_BELOW = {"numbers": (0.999999, 0.99), "top": (0.99, 0.98), "sampled": (0, RELATED)}
_CHANCE = 0.02  # of a cost: a smaller difference between two may be luck


@dataclass(frozen=True)
class _Candidate:
    reference: str
    comparison: Comparison
    fit: float
    cost: float

    def beats(self, other: "_Candidate") -> bool:
        return self.cost < other.cost - _CHANCE * abs(other.cost)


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
        best = self._try(notes[0] if notes else "")
        if notes is None:
            best = self._search(best)
        network.become(best.reference)
        self.comparison = best.comparison

    @torch.no_grad()
    def _try(self, reference: str) -> _Candidate:
        self._network.become(reference)
        runs = ((batch.run(self._network.module), batch) for batch in self._first)
        return _Candidate(reference, *calibrate(runs))

    def _search(self, base: _Candidate) -> _Candidate:
        """Once anything fits, a family is followed only until it fits worse than the base.

        Before that, its first members are all so far off that their order is chance.
        """
        first, best = self._first[0], base
        kind = "numbers" if first.choices is None else "sampled" if first.sampled else "top"
        for families, below in zip((FINE, COARSE), _SEARCH_BELOW[kind], strict=True):
            for family in track(families if best.fit < below else [], "Trying references"):
                for candidate in self._candidates(family):
                    if candidate.beats(best):
                        best = candidate
                    if best.fit >= RELATED and base.beats(candidate):
                        break
        return best

    def _candidates(self, references: Iterable[str]) -> Iterator[_Candidate]:
        """But for any that leaves nothing to compare, as when pruning silences a layer."""
        for reference in references:
            with suppress(MalformedInput):
                yield self._try(reference)

    def add(self, batch: Batch) -> None:
        compared = self.comparison.compare(batch.run(self._network.module), batch)
        self._network.pull_back(compared.outputs, compared.residuals)
        self._rows += len(compared.closeness)
        self._closeness += float(compared.closeness.sum())

    @property
    def fit(self) -> float:
        return self.comparison.fit(self._closeness / self._rows, self._rows) if self._rows else 0

    def readout(self, unit: str, total: int, *, doubted: bool = False, steps: int = 0) -> Readout:
        """Of all that was added so far, out of `total` answers, after any `steps` of refinement.

        If it is `doubted` that the suspect saw the same inputs, no fit makes it related.
        """
        carrier, reference = self._network.carrier, self._network.reference
        notes = (reference,) if reference else ()
        coverage = Coverage(unit, self._rows, total, self.fit, notes, steps)
        return read_gradient(
            carrier.context,
            carrier.sites,
            self._network.gradient_of,
            coverage,
            related=self.fit >= RELATED and not doubted,
            levelled=self._first[0].choices is None and not steps,
        )
