"""Carriers that are read from a model's answers to probes: inputs that the release keeps secret."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import msgspec
import numpy as np

from tracing.carriers.interface import Carrier, Observed, Readout
from zkcred.arrays import Array
from zkcred.errors import MalformedInput

# Runs a model that is at hand. It returns every output for a batch of probes, the features last,
# or no output if the model does not take such inputs.
Runner: TypeAlias = Callable[[Array], list[Array]]


class Probing(msgspec.Struct, frozen=True):
    """The stored settings that say what a carrier can be asked."""

    shape: tuple[int, ...]  # of one probe
    width: int  # of one answer: the number of classes, or of features
    probes: int
    label_probes: int  # 0 if top labels say nothing


@dataclass(frozen=True, repr=False)
class Answered:
    """All of a carrier's probes for one kind of answer, and what a model gave for them."""

    kind: Observed
    probes: Array
    answers: Array


class ProbedCarrier(Carrier):
    """A subclass sets `probing` and defines `_read_answers`. Its probes are the array "probes"."""

    probing: Probing

    def answer_kind(self, *, labels: bool = False) -> Observed:
        """What is asked for by default or, with the user's option `labels`, top labels."""
        usual = next(kind for kind in self.observes if kind != Observed.WEIGHTS)
        return Observed.LABELS if labels else usual

    def most_probes(self, kind: Observed) -> int:
        if kind not in self.observes:
            return 0
        return self.probing.label_probes if kind == Observed.LABELS else self.probing.probes

    def probes(self, count: int, kind: Observed) -> Array:
        """The same `count` inputs at every call."""
        self._require_count(count, kind)
        return self._first_probes(count, kind)

    def read_answers(self, answers: Array, kind: Observed) -> Readout:
        """Read the answers to `probes(len(answers), kind)`, one row each; NaN marks a gap."""
        self._require_count(len(answers), kind)
        return self._read_answers(answers, kind)

    def ask(self, run: Runner) -> Answered | None:
        """Put every probe to a model, or return None if none of its outputs is of use."""
        choice = self._choose_output(run(self.probes(2, self.answer_kind())))
        if choice is None:
            return None
        output, kind = choice
        probes = self.probes(self.most_probes(kind), kind)
        answers = run(probes)[output].reshape(len(probes), -1)
        if kind == Observed.LABELS:  # a model with more classes may still share the base's
            answers = np.where((answers >= 0) & (answers < self.probing.width), answers, np.nan)
        return Answered(kind, probes, answers)

    def read_model(self, run: Runner) -> Readout | None:
        """`ask`, and read the answers. Nothing is logged, so this is for our own copies only."""
        answered = self.ask(run)
        return None if answered is None else self.read_answers(answered.answers, answered.kind)

    def _first_probes(self, count: int, kind: Observed) -> Array:
        return np.array(self.arrays["probes"][:count])

    def _read_answers(self, answers: Array, kind: Observed) -> Readout:
        raise NotImplementedError

    def _require_count(self, count: int, kind: Observed) -> None:
        most = self.most_probes(kind)
        if not most:
            raise MalformedInput("this carrier cannot be read from top labels; ask for outputs")
        if not 1 <= count <= most:
            raise MalformedInput(f"this release can give from 1 to {most:,} probes, not {count:,}")

    def _choose_output(self, outputs: list[Array]) -> tuple[int, Observed] | None:
        """Which output to read, and as what. Only shapes and types decide, never the values."""
        forms = [(output[0].size, output.dtype.kind == "f") for output in outputs]
        full_row, one_float, one_integer = (self.probing.width, True), (1, True), (1, False)
        if Observed.FEATURES in self.observes:
            return (len(forms) - 1, Observed.FEATURES) if forms[-1:] == [full_row] else None
        if full_row in forms:
            return forms.index(full_row), Observed.SCORES
        if one_float in forms and self.probing.width == 2:  # the odds of the second class
            return forms.index(one_float), Observed.SCORES
        if one_integer in forms and self.most_probes(Observed.LABELS):
            return forms.index(one_integer), Observed.LABELS
        return None
