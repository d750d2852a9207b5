"""The forms in which an API gives a model's outputs, such as probabilities or unit vectors.

A form takes the base's outputs and the suspect's numbers, with NaN for a gap, and makes them alike.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

MASKED = 1e6  # a number this far from zero stands for one that was left out
TINY = 1e-30
_ROUNDING_STEPS = 30  # a rounded probability of fewer steps has too coarse a logarithm
_LENGTH_ERROR = 0.02  # that rounding may leave in a vector of unit length
_NARROW = 32  # numbers in a row

Form: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def likely_forms(batches: Sequence[Tensor]) -> list[Form]:
    """Those that could have given these numbers. A wrong one may fit a few of them by chance."""
    rows = [each.nan_to_num() for each in batches]
    numbers = torch.cat([each.ravel() for each in rows])
    forms: list[Form] = [_centred]
    of_chances: list[Form] = [_after_softmax, _after_sigmoid]
    counts = torch.cat([each.isfinite().sum(1) for each in batches])
    mostly_single = (counts == 1).sum() > (counts > 1).sum()
    if mostly_single or all(each.count_nonzero(1).max() <= 1 for each in rows):
        forms.append(_as_given)
        if rows[0].shape[1] > 1:
            of_chances.append(_as_confidence)
        if numbers.max() <= 0:
            forms += [partial(_in_logs, form) for form in of_chances]
    if numbers.min() >= 0:
        if numbers.max() <= 1:
            forms += of_chances
        elif numbers.max() <= 100:
            forms += [partial(_in_percent, form) for form in of_chances]
        else:
            forms.append(_after_softmax)
    # Unit length hides one number of each row, which a narrow row cannot spare for nothing.
    lengths = torch.cat([each.norm(dim=1) for each in rows])
    is_unit = (lengths - 1).abs().median() < _LENGTH_ERROR
    if is_unit or min(each.shape[1] for each in rows) > _NARROW:
        forms.append(_of_unit_length)
    return forms


def _as_given(outputs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    return outputs, numbers


def _centred(outputs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """A softmax hides each row's level. A row with one number has nothing left."""
    given = numbers.isfinite()
    counts = given.sum(1, keepdim=True)
    levels = [
        x.where(given, 0).sum(1, keepdim=True) / counts.clamp(min=1) for x in (outputs, numbers)
    ]
    return outputs - levels[0], (numbers - levels[1]).where(counts > 1, math.nan)


def _after_softmax(outputs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    return _centred(outputs, _precise(numbers).log())


def _after_sigmoid(outputs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    return outputs, _precise(numbers).log() - _precise(1 - numbers).log()


def _as_confidence(outputs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The top class's probability alone, whose log-odds are against all the other classes."""
    is_top = torch.zeros_like(numbers, dtype=torch.bool)
    is_top.scatter_(1, numbers.nan_to_num().argmax(1, keepdim=True), True)
    others = outputs.masked_fill(is_top, -MASKED).logsumexp(1, keepdim=True)
    return _after_sigmoid(outputs - others, numbers.where(is_top, math.nan))


def _in_logs(form: Form, outputs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    return form(outputs, numbers.exp())


def _in_percent(form: Form, outputs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    return form(outputs, numbers / 100)


def _of_unit_length(outputs: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """A row with one number has only its sign left, which any model would fit."""
    given = numbers.isfinite()
    numbers = numbers.where(given.sum(1, keepdim=True) > 1, math.nan)
    outputs = outputs.where(given, 0)  # a masked one would make the length's gradient NaN
    lengths = [each.where(given, 0).norm(dim=1, keepdim=True) for each in (outputs, numbers)]
    return outputs / lengths[0].clamp(min=TINY), numbers / lengths[1]


def _precise(chances: Tensor) -> Tensor:
    """Leave out the probabilities that rounding to a few decimals has spoilt."""
    step = 1e-30
    for decimals in range(6, 1, -1):
        whole = chances.nan_to_num().double() * 10**decimals
        if ((whole - whole.round()).abs() <= 10 ** (decimals - 7)).all():
            step = 10.0**-decimals
    return chances.where(chances >= min(_ROUNDING_STEPS * step, 0.02), math.nan)
