"""Bring a classifier's answers, in whatever form an API gives them, into the one that is read."""

import numpy as np

from zkcred.arrays import Array
from zkcred.errors import MalformedInput

_MASKED = 1e6  # a score this far from zero stands for a class that was left out
_ROUNDING = 1e-3  # how far past 1 a probability may come out


def as_rows(answers: Array, width: int, unit: str) -> Array:
    """One row of `width` numbers for each probe, as float64."""
    if answers.ndim != 2 or answers.shape[1] != width:
        found = answers[0].size
        hint = "; for top labels, ask for probes with --labels" if found == 1 else ""
        raise MalformedInput(
            f"each answer should hold {width} {unit}, and these hold {found}{hint}"
        )
    return answers.astype(np.float64)


def as_logits(answers: Array, classes: int) -> Array:
    """Logits from logits, probabilities or percentages. A zero gives -inf, and a gap stays NaN."""
    rows = as_rows(_both_classes(answers, classes), classes, "classes")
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
        rows = as_rows(_both_classes(answers, classes), classes, "classes")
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


def _both_classes(answers: Array, classes: int) -> Array:
    """Scores for both classes from a binary model's single logit or probability."""
    if classes != 2 or answers[0].size != 1:
        return answers
    second = answers.astype(np.float64).ravel()
    chances = not ((second < 0) | (second > 1)).any()
    return np.stack([1 - second, second] if chances else [-second / 2, second / 2], axis=1)
