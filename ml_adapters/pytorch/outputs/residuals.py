"""How a suspect's answers differ from the base's outputs: as numbers, or as choices of one class.

What an API does to its outputs, such as a softmax or a temperature, is fitted to its first answers.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

import torch
from torch import Tensor, nn

from ml_adapters.pytorch.outputs.forms import MASKED, TINY, Form, likely_forms
from zkcred.errors import MalformedInput

_DOUBT = 1 / 32  # rows of no fit that a ranking adds for each row of one number among longer ones
_CONTENDERS = 32  # classes that a greedy choice is fitted on
_WORST_CHOICE = 8  # nats; no answer counts as more surprising than this
_LUCK = 5  # nats: nearly three times the deviation of one sampled token's surprise
_CLEAR_GAIN = 4  # nats, for another temperature than the one that was asked for
_GRID_RATIO = 1.4  # between temperatures that stand for the top choice


@dataclass(frozen=True)
class Batch:
    """Some answers, one in each row of what `run` gives. They are `numbers`, or else `choices`."""

    run: Callable[[nn.Module], Tensor]
    numbers: Tensor | None = None  # NaN for a gap
    columns: Tensor | None = None  # the outputs that the numbers stand for, if not all in order
    choices: Tensor | None = None  # -1 for a gap
    sampled: bool = False  # whether the choices were drawn at temperature 1, and are not the top


@dataclass(frozen=True)
class Compared:
    outputs: Tensor  # in the form of the answers, with their graph
    residuals: Tensor  # weighted
    closeness: Tensor  # one value for each row that has an answer
    weigh: Callable[[Tensor], Tensor]  # the residuals that a change of the outputs would explain


class Comparison(Protocol):
    def compare(self, outputs: Tensor, batch: Batch) -> Compared: ...

    def fit(self, closeness: float, rows: int) -> float:
        """From 0 to 1, given the mean closeness of so many rows."""


Run: TypeAlias = tuple[Tensor, Batch]


def calibrate(runs: Iterable[Run]) -> tuple[Comparison, float, float]:
    """The comparison that suits these answers, its fit, and a cost by which to rank references."""
    kept = [_kept(*run) for run in runs]
    if kept[0][1].numbers is not None:
        comparison: Comparison = _number_comparison(kept)
    else:
        comparison, surprise = _choice_comparison(kept)
    closeness, rows = _closeness(comparison, kept), sum(len(outputs) for outputs, _ in kept)
    cost = -_ranking(closeness, kept) if kept[0][1].numbers is not None else surprise
    return comparison, comparison.fit(_mean(closeness), rows), cost


def _kept(outputs: Tensor, batch: Batch) -> Run:
    """Only the outputs that a fit needs, as a vocabulary is wide. A choice moves to column 0."""
    if batch.columns is not None:
        return outputs.gather(1, batch.columns), Batch(batch.run, batch.numbers)
    if batch.choices is None or batch.sampled or outputs.shape[1] <= _CONTENDERS:
        return outputs, batch
    chosen = batch.choices.clamp(min=0)[:, None]
    others = outputs.scatter(1, chosen, -math.inf).topk(_CONTENDERS).values
    contenders = torch.cat([outputs.gather(1, chosen), others], 1)
    return contenders, Batch(batch.run, choices=batch.choices.clamp(max=0))


def _closeness(comparison: Comparison, runs: Sequence[Run]) -> Tensor:
    return torch.cat([comparison.compare(*run).closeness for run in runs])


def _mean(closeness: Tensor) -> float:
    return float(closeness.mean()) if len(closeness) else -math.inf


def _ranking(closeness: Tensor, runs: Sequence[Run]) -> float:
    """Where most rows have one number, a wrong form may leave only a few, and fit those by luck."""
    counts = torch.cat([given_numbers(batch).isfinite().sum(1) for _, batch in runs])
    is_mixed = counts.max() > 1
    rows = len(closeness) + (_DOUBT * int((counts == 1).sum()) if is_mixed else 0)
    return _mean(closeness) * (len(closeness) / rows) if len(closeness) else -math.inf


def given_numbers(batch: Batch) -> Tensor:
    """With NaN for every kind of gap, so that none has a say in the form."""
    assert batch.numbers is not None
    numbers = batch.numbers.where(batch.numbers.abs() < MASKED, math.nan)
    return numbers.where(_telling(numbers), math.nan)


def _telling(numbers: Tensor) -> Tensor:
    """The finite ones, but for a row that repeats one number, as an API does when it refuses."""
    given = numbers.isfinite()
    varies = numbers.where(given, -math.inf).amax(1) > numbers.where(given, math.inf).amin(1)
    return given & (varies | (given.sum(1) == 1))[:, None]


def _variation(values: Tensor, given: Tensor) -> Tensor:
    """Each row's sum of squares about its level, or the square of its only number.

    Some forms hide the level. Were it counted in the others, the closest form could be a wrong one.
    """
    counts = given.sum(1, keepdim=True)
    levels = (values.sum(1, keepdim=True) / counts).where(counts > 1, 0)
    return (values - levels).where(given, 0).square().sum(1)


@dataclass(frozen=True)
class _NumberComparison:
    """A row counts by the inverse of its own mean square plus a typical row's."""

    form: Form
    scale: float = 1
    typical: float = 1
    levels: tuple[float, float] | None = None  # of outputs and numbers, if each row has only one
    sharpness: float = 1  # multiplies the outputs before the form, as `scale` does after it

    def in_form(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, the numbers, and which are given. All else is 0."""
        if batch.columns is not None:
            outputs = outputs.gather(1, batch.columns)
        numbers = given_numbers(batch).where(outputs.abs() < MASKED, math.nan)
        outputs, numbers = self.form(self.sharpness * outputs, numbers)
        given = _telling(numbers)
        if self.levels:
            outputs, numbers = outputs - self.levels[0], numbers - self.levels[1]
        return outputs.where(given, 0), numbers.where(given, 0), given

    def compare(self, outputs: Tensor, batch: Batch) -> Compared:
        outputs, numbers, given = self.in_form(outputs, batch)
        expected = self.scale * outputs.detach()
        residuals = numbers - expected
        errors = residuals.square().sum(1)
        weights = 1 / (errors / given.sum(1).clamp(min=1) + self.typical)
        powers = (_variation(numbers, given) + _variation(expected, given)) / 2
        closeness = -(_variation(residuals, given) / powers + 1e-12).log()[powers > 0]
        return Compared(outputs, residuals * weights[:, None], closeness, weights[:, None].mul)

    def fit(self, closeness: float, rows: int) -> float:
        """The share of a typical row's variation that the base explains."""
        return 1 - math.exp(-max(closeness, 0))


def _number_comparison(runs: Sequence[Run]) -> _NumberComparison:
    forms = likely_forms([given_numbers(batch) for _, batch in runs])
    fitted = [each for form in forms if (each := _fitted(form, runs))]
    if not fitted:
        raise MalformedInput(
            "the first answers hold no two numbers that differ, so nothing was traced"
        )

    def merit(comparison: _NumberComparison) -> tuple[bool, float]:
        """A form that leaves only two numbers fits them exactly, whether or not it is right."""
        left = sum(int(comparison.in_form(*run)[2].sum()) for run in runs)
        return left > 2, _ranking(_closeness(comparison, runs), runs)

    return max(fitted, key=merit)


def _fitted(form: Form, runs: Sequence[Run]) -> _NumberComparison | None:
    """A temperature bends a top class's confidence, so rows of one number are scaled first."""
    fitted = _least_squares(_NumberComparison(form), runs)
    for _ in range(6):
        if not (fitted and fitted.levels):
            break
        scaled = _NumberComparison(form, sharpness=fitted.sharpness * fitted.scale)
        fitted = _least_squares(scaled, runs) or fitted
    return fitted


def _least_squares(start: _NumberComparison, runs: Sequence[Run]) -> _NumberComparison | None:
    """The scale is by least squares, reweighted so that a few wild rows do not set it.

    Rows of one number have no level of their own, so one that they all share is fitted too.
    """
    rows, is_single = [], True
    for run in runs:
        outputs, numbers, given = (x.double() for x in start.in_form(*run))
        terms = [outputs, numbers, outputs**2, outputs * numbers, numbers**2]
        means = torch.stack(terms).sum(2) / given.sum(1)
        rows.append(means[:, means[2] > 0])
        is_single &= bool(given.sum(1).le(1).all())
    moments = torch.cat(rows, 1)
    singles, (ours, products, theirs) = moments[:2], moments[2:]
    if not len(ours) or (is_single and (singles.amin(1) == singles.amax(1)).any()):
        return None
    weights, levels = 1 / (ours + theirs), singles.new_zeros(2)
    for _ in range(4):
        if is_single:
            levels = singles @ weights / weights.sum()
            z, y = singles - levels[:, None]
            ours, products, theirs = z * z, z * y, y * y
        scale = float(weights @ products / (weights @ ours))
        errors = (theirs - 2 * scale * products + scale**2 * ours).clamp(min=0)
        typical = float(errors.median() + 1e-12 * theirs.median()) + TINY
        weights = 1 / (errors + typical)
    shared = (float(levels[0]), float(levels[1])) if is_single else None
    return replace(start, scale=max(scale, 0), typical=typical, levels=shared)


@dataclass(frozen=True)
class _ChoiceComparison:
    """The residual is the choice less the base's softmax. A low temperature stands for the top."""

    temperature: float
    sampled: bool

    def compare(self, outputs: Tensor, batch: Batch) -> Compared:
        outputs, choices = _answered(outputs, batch)
        logits = outputs.detach()
        chances = (logits / self.temperature).softmax(1)
        residuals = -chances
        residuals.scatter_add_(1, choices, torch.ones_like(choices, dtype=logits.dtype))
        if self.sampled:
            logs = logits.log_softmax(1)
            entropies = torch.special.entr(logs.exp()).sum(1)
            closeness = logs.gather(1, choices)[:, 0].clamp(min=-30) + entropies
        else:
            closeness = (logits.gather(1, choices)[:, 0] - logits.amax(1)).exp()

        def weigh(change: Tensor) -> Tensor:
            return chances * (change - (chances * change).sum(1, keepdim=True))

        return Compared(outputs, residuals, closeness, weigh)

    def fit(self, closeness: float, rows: int) -> float:
        """A choice's likelihood under the base, over that of one which the base would make."""
        if self.sampled:
            return math.exp(min(closeness + _LUCK / math.sqrt(rows), 0))
        return closeness


def class_logits(outputs: Tensor) -> Tensor:
    """A single output is the log-odds of the second of two classes."""
    return torch.cat([torch.zeros_like(outputs), outputs], 1) if outputs.shape[1] == 1 else outputs


def _answered(outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    assert batch.choices is not None
    given = batch.choices >= 0
    return class_logits(outputs)[given], batch.choices[given, None]


def _choice_comparison(runs: Sequence[Run]) -> tuple[_ChoiceComparison, float]:
    """The likeliest temperature, and the answers' surprise at it."""
    answered, sampled = [_answered(*run) for run in runs], runs[0][1].sampled

    def surprise(temperature: float) -> float:
        each = (
            nn.functional.cross_entropy(x / temperature, c[:, 0], reduction="none")
            for x, c in answered
        )
        return float(torch.cat([*each]).clamp(max=30 if sampled else _WORST_CHOICE).sum())

    if sampled:
        temperatures = [0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.5]
        costs = {each: surprise(each) + _CLEAR_GAIN for each in temperatures} | {1.0: surprise(1)}
    else:
        # Even if no answer differs from the base's, one that nearly tied could have.
        best_two = torch.cat([outputs.topk(2).values for outputs, _ in answered])
        gaps = (best_two[:, 0] - best_two[:, 1]).nan_to_num(MASKED, MASKED).sort().values
        floor = float(gaps[min(2, len(gaps) - 1)]) / 2 + 1e-6
        # The grid is fixed, since at a tie the gaps are rounding, which a judge cannot repeat.
        first = math.ceil(math.log(floor, _GRID_RATIO))
        temperatures = [_GRID_RATIO**step for step in range(first, first + 40)]
        costs = {each: surprise(each) for each in temperatures}
    temperature = min(costs, key=costs.__getitem__)
    return _ChoiceComparison(temperature, sampled), costs[temperature]
