"""What the carriers that know a model's structure share: probes, answers and marked tensors."""

from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec
import numpy as np

from tracing.models import DescribedModel, describe
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput, UnsupportedModel

_MASKED = 1e6  # a score this far from zero stands for a class that was left out
_ROUNDING = 1e-3  # how far past 1 a probability may come out


class Probing(msgspec.Struct, frozen=True):
    """The settings that tell an investigator what a carrier can be asked."""

    shape: tuple[int, ...]  # of one probe
    width: int  # of one answer: the number of classes, or of features
    probes: int
    label_probes: int  # 0 if top labels say nothing

    def most(self, labels: bool) -> int:
        return self.label_probes if labels else self.probes

    def require(self, count: int, labels: bool) -> None:
        """Refuse a number of probes that the release does not hold."""
        if not (most := self.most(labels)):
            raise MalformedInput("this carrier cannot be read from top labels; ask for outputs")
        if not 1 <= count <= most:
            raise MalformedInput(f"this release can give from 1 to {most:,} probes, not {count:,}")


def probing_of(settings: Mapping[str, Any]) -> Probing | None:
    """A carrier's probing, or None if it is read from weights alone."""
    return msgspec.convert(settings["probing"], Probing) if "probing" in settings else None


def as_rows(answers: Array, width: int, unit: str) -> Array:
    """One row of `width` numbers for each probe, as float64."""
    if answers.ndim != 2 or answers.shape[1] != width:
        found = answers[0].size
        hint = "; for top labels, ask for probes with --labels" * (found == 1)
        raise MalformedInput(
            f"each answer should hold {width} {unit}, and these hold {found}{hint}"
        )
    return answers.astype(np.float64)


def as_logits(answers: Array, classes: int) -> Array:
    """Logits from logits, probabilities or percentages. A zero gives -inf, and a gap stays NaN."""
    rows = as_rows(_paired(answers, classes), classes, "classes")
    rows[np.abs(rows) >= _MASKED] = np.nan
    if (rows < 0).any():
        return rows
    totals = np.nansum(rows, axis=1)
    percentages = totals.max() <= 100 + classes / 2 and np.median(totals[totals > 0]) >= 90
    if (rows > 1 + _ROUNDING).any() and not percentages:
        return rows
    with np.errstate(divide="ignore"):
        return np.log(rows)


def as_labels(answers: Array, classes: int) -> Array:
    """Top labels from labels or from rows of scores, with -1 for a gap."""
    if answers[0].size > 1 or (classes == 2 and (np.nan_to_num(answers) % 1).any()):
        rows = as_rows(_paired(answers, classes), classes, "classes")
        top = np.nan_to_num(rows, nan=-np.inf, neginf=-np.inf).argmax(axis=1)
        return np.where(np.isnan(rows).all(axis=1), -1, top)
    labels = answers.astype(np.float64).ravel()
    wrong = ~np.isnan(labels) & ~np.isin(labels, np.arange(classes))
    if wrong.any():
        first = int(wrong.argmax())
        raise MalformedInput(
            f"answer {first + 1} is {labels[first]:g}, but a label is a whole number from 0 to "
            f"{classes - 1}; count classes from 0, and leave a gap empty or NaN"
        )
    return np.nan_to_num(labels, nan=-1).astype(np.intp)


def _paired(answers: Array, classes: int) -> Array:
    """Scores for both classes from a binary model's single logit or probability."""
    if classes != 2 or answers[0].size != 1:
        return answers
    second = answers.astype(np.float64).ravel()
    chances = not ((second < 0) | (second > 1)).any()
    return np.stack([1 - second, second] if chances else [-second / 2, second / 2], axis=1)


def agreement(found: Array, expected: Array) -> float:
    """The cosine between two arrays, or 0 if it is negative or undefined."""
    with np.errstate(over="ignore", invalid="ignore"):
        cosine = np.vdot(found, expected) / (np.linalg.norm(found) * np.linalg.norm(expected))
    return min(float(cosine), 1.0) if cosine > 0 else 0.0


def replaced(model: Model, tensors: Model) -> Model:
    """A lazy view of `model` in which `tensors` stand in for their namesakes."""
    return DescribedModel(
        describe(model), lambda name: (tensors if name in tensors else model)[name]
    )


def needs_training(kind: str) -> NoReturn:
    raise UnsupportedModel(
        f"the {kind} carrier trains each copy, which needs the module and its inputs; "
        "issue from ml_adapters.pytorch.open_release(registry, module, name=..., inputs=...)"
    )
