"""False-accusation budgets: exact fractions inside, short decimal text outside."""

from decimal import ROUND_FLOOR, Decimal, InvalidOperation, localcontext
from fractions import Fraction
from typing import TypeAlias

from zkcred.errors import MalformedInput

BudgetLike: TypeAlias = str | float | Decimal | Fraction

DEFAULT_BUDGET = "1e-6"
DEFAULT_TOTAL = "1e-3"
_SMALLEST = Decimal("1e-30")
_RESERVE = 250  # the default of 1e-6 then holds until half of a total of 1e-3 is spent
_DIGITS = 80  # holds any sum of budgets exactly


def parse_budget(value: BudgetLike) -> Fraction:
    """Read a probability as it was written, so that 1e-6 is exactly one in a million."""
    number = _decimal(value)
    if number is None or not _SMALLEST <= number < 1 or len(number.as_tuple().digits) > 30:
        raise MalformedInput(
            f"a budget is a probability from 1e-30 to below 1, such as 1e-6, not {str(value)!r}"
        )
    return Fraction(number)


def parse_spent(value: BudgetLike) -> Fraction:
    """Read a sum of budgets, which may be 0, and may have more digits than one of them."""
    number = _decimal(value)
    if number is None or not (number == 0 or _SMALLEST <= number < 1):
        raise MalformedInput(f"a spent budget is 0 or a probability like 2e-5, not {str(value)!r}")
    return Fraction(number)


def _decimal(value: BudgetLike) -> Decimal | None:
    try:
        number = Decimal(format_budget(value) if isinstance(value, Fraction) else str(value))
    except InvalidOperation:
        return None
    return number if number.is_finite() and len(number.as_tuple().digits) <= _DIGITS else None


def default_budget(left: Fraction, total: Fraction) -> Fraction:
    """DEFAULT_BUDGET, or less as the `total` runs low, so that default cases never use it up.

    A case takes at most left^2 / (250 total). After n cases, about 250 / n of the total is left.
    """
    most = left * left / (_RESERVE * total)
    with localcontext(prec=1, rounding=ROUND_FLOOR):
        rounded = Decimal(most.numerator) / most.denominator
    return Fraction(max(_SMALLEST, min(rounded, Decimal(DEFAULT_BUDGET))))


def format_budget(value: Fraction) -> str:
    """Write a budget as "1e-6" or "9.99e-4"."""
    with localcontext(prec=_DIGITS):
        return f"{(Decimal(value.numerator) / value.denominator).normalize():e}" if value else "0"
