"""A suspect's answers to probes, from a .npy file or from a table as people save it."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

Table: TypeAlias = NDArray[np.float64]

_DELIMITERS = "\t;|, "  # a comma may also be a decimal mark, and a space may be padding
_GAP = re.compile(r"[-?\u2013\u2014]*|#?n/?a|nan|none|null", re.IGNORECASE)
_INDEX = re.compile(r"((probe|query|input|sample|row)?(id|index|idx|no|number)?|unnamed0|i|n)")
_LABEL = re.compile(
    r"(top1?|pred|predicted)?(label|class)(id|index)?|top1|pred|prediction|answer|argmax"
)
_EXTRA = re.compile(r"confidence|latency.*|time.*|status.*|unnamed\d+")  # which API logs often keep


@dataclass(frozen=True)
class _Line:
    number: int
    cells: list[str]


def read_answers(path: PathLike, count: int) -> Table:
    """One label, or one row of scores, for each of `count` probes; NaN marks a gap."""
    path = Path(path)
    try:
        answers = (
            _read_array(path, count) if path.suffix.lower() == ".npy" else _read_table(path, count)
        )
    except MalformedInput as error:
        raise MalformedInput(f"{path}: {error}") from error
    if np.isnan(answers).all():
        raise MalformedInput(f"{path}: every answer is missing")
    return answers[:, 0] if answers.shape[1] == 1 else answers


def _read_array(path: Path, count: int) -> Table:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise MalformedInput(
            "it is not an array of numbers; use numpy.save on floats, with NaN for a gap"
        ) from error
    if array.dtype.kind not in "biuf" or array.shape[:1] != (count,) or not array.size:
        raise MalformedInput(
            f"{count:,} probes need as many rows of numbers, with NaN for a gap, "
            f"and it holds {array.dtype} of shape {array.shape}"
        )
    return np.array(array, np.float64).reshape(count, -1)


def _read_table(path: Path, count: int) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise MalformedInput('it is not UTF-8 text; save it as "CSV UTF-8" or .npy') from error
    header, lines = _split(text, count)
    filled = [line for line in lines if any(line.cells)]
    width = max(len(line.cells) for line in filled)
    header = (header + [""] * width)[:width]
    table = np.full((len(filled), width), np.nan)
    for column in range(width):
        table[:, column] = _column(filled, column, named=bool(header[column]))
    index = _index_column(header, table)
    columns = _answer_columns(header, table, index)
    if short := next((line for line in filled if 1 < len(line.cells) <= max(columns)), None):
        raise MalformedInput(
            f"line {short.number} has too few cells; leave an empty cell for each gap"
        )
    places = (
        _by_position(lines, count) if index is None else _by_index(filled, table[:, index], count)
    )
    answers = np.full((count, len(columns)), np.nan)
    answers[places] = table[:, columns]
    return answers


def _split(text: str, count: int) -> tuple[list[str], list[_Line]]:
    """The headings, simplified, and the lines under them. What stands above them is a title."""
    rows = [
        (number, re.sub(r"[\[\]]", "", row.replace("\N{NO-BREAK SPACE}", " ")))
        for number, row in enumerate(text.removesuffix("\n").split("\n"), 1)
    ]
    bare = [re.sub(r'"[^"]*"', "x", row).strip(" ") for _, row in rows if row.strip()]
    delimiter = next((d for d in _DELIMITERS if 2 * sum(d in row for row in bare) > len(bare)), ",")
    lines = [_Line(number, _cells(number, row, delimiter)) for number, row in rows]
    start = _first_answer(lines)
    above = next((at for at in reversed(range(start)) if _is_heading(lines[at].cells)), -1)
    # pandas heads its columns 0, 1, ..., and a lone 0 shows only in the count.
    if (numbered := _numbered(lines[start].cells)) and (
        numbered > 2 or not lines[start].cells[0] or (above < 0 and len(bare) > count)
    ):
        above = start
    header = lines[above].cells if above >= 0 else []
    body = [
        line
        for at, line in enumerate(lines)
        if at > above
        and not " ".join(line.cells).startswith("# ")
        and line.cells != (header or None)
    ]
    if not any(any(line.cells) for line in body):
        raise MalformedInput("it holds headings and no answers")
    # numpy.savetxt puts "#" before the headings.
    return [re.sub(r"[\W_]", "", cell).casefold() for cell in header if cell != "#"], body


def _cells(number: int, row: str, delimiter: str) -> list[str]:
    try:
        reader = csv.reader(
            [row.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True
        )
        return [cell.strip() for cell in next(reader)]
    except csv.Error as error:
        raise MalformedInput(f"line {number}: {error}; check its quotation marks") from error


def _number(cell: str) -> float | None:
    """A cell's value, NaN for a gap, or None for text. No score is large enough to group digits."""
    if _GAP.fullmatch(cell):
        return np.nan
    text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def _first_answer(lines: list[_Line]) -> int:
    """The first line with numbers that is built like most others: a title may hold numbers too."""
    forms = {}
    for at, line in enumerate(lines):
        values = [_number(cell) for cell in line.cells]
        if any(value is not None and not np.isnan(value) for value in values):
            forms[at] = tuple(value is None for value in values)
    if not forms:
        raise MalformedInput("it holds no numbers; give each class as its number, counted from 0")
    [(usual, _)] = Counter(forms.values()).most_common(1)
    return next(at for at, form in forms.items() if form == usual)


def _numbered(cells: list[str]) -> int | None:
    """How many cells hold numbers, if those are 0, 1, ... and so could be headings."""
    numbers = [cell for cell in cells if _number(cell) is not None and not _GAP.fullmatch(cell)]
    return len(numbers) if numbers == [str(n) for n in range(len(numbers))] else None


def _is_heading(cells: list[str]) -> bool:
    """Whether a line has text and is no answer. "#VALUE!" is a spreadsheet's failed answer."""
    texts = [cell for cell in cells if _number(cell) is None and not cell.endswith("!")]
    return bool(texts) and _numbered(cells) not in (None, 1)


def _column(lines: list[_Line], column: int, *, named: bool) -> list[float]:
    """A column's numbers. One that has a heading and only text, such as notes, counts as empty."""
    cells = [line.cells[column] if column < len(line.cells) else "" for line in lines]
    values = [_number(cell) for cell in cells]
    numbers = [np.nan if value is None else value for value in values]
    if None in values and not (named and np.isnan(numbers).all()):
        at = values.index(None)
        raise MalformedInput(
            f"line {lines[at].number}: {cells[at][:40]!r} is not a number; give each class as its "
            "number, counted from 0, and leave a gap empty"
        )
    return numbers


def _index_column(header: list[str], table: Table) -> int | None:
    """The column that numbers the probes, known by its heading or by counting up."""
    for column, heading in enumerate(header if len(header) > 1 else ()):
        numbers = table[:, column]
        if (numbers % 1 == 0).all() and not _LABEL.fullmatch(heading):
            counts_up = len(numbers) > 3 and (np.diff(numbers) > 0).all()
            if counts_up or (_INDEX.fullmatch(heading) and (heading or any(header))):
                return column
    return None


def _answer_columns(header: list[str], table: Table, index: int | None) -> list[int]:
    """The scores, in the order of their classes, or else the one column of labels."""
    filled = np.flatnonzero(~np.isnan(table).all(axis=0))
    numbers = {
        at: found[0] for at, heading in enumerate(header) if (found := re.search(r"\d+$", heading))
    }
    labels = [int(at) for at in filled if _LABEL.fullmatch(header[at])]
    # An empty column is a class that was never given, if it is headed so or has no heading at all.
    columns = [
        at
        for at in range(len(header))
        if at in filled or at in numbers or (not any(header) and filled[0] < at < filled[-1])
    ]
    columns = [
        at
        for at in columns
        if at != index and at not in labels and not _EXTRA.fullmatch(header[at])
    ]
    if len(labels) == 1 and len(columns) < 2:
        return labels
    if not columns or (len(labels) > 1 and len(columns) < 2):
        raise MalformedInput("it needs one column of class numbers, or a column for each class")
    if sum(at in numbers for at in columns) > 1:
        return sorted((at for at in columns if at in numbers), key=lambda at: int(numbers[at]))
    return columns


def _by_position(lines: list[_Line], count: int) -> list[int]:
    """Each answer's probe. Empty lines are gaps if the count needs them, and padding if not."""
    places = [at for at, line in enumerate(lines) if any(line.cells)]
    if len(places) == count:
        return list(range(count))
    if len(places) < count and count in (len(lines), places[-1] + 1):
        return places
    raise MalformedInput(
        f"it has {len(places):,} answers for {count:,} probes; give each probe a line, with NaN "
        "for a gap, or add a column headed 'probe' that numbers them from 0"
    )


def _by_index(lines: list[_Line], numbers: Table, count: int) -> list[int]:
    low, high = numbers.min(), numbers.max()
    if low > 0 and high < count:
        raise MalformedInput(
            "its numbering could start at 0 or at 1; add a line for the first probe, with a gap"
        )
    first = int(low > 0)
    places: dict[int, int] = {}
    for line, number in zip(lines, map(int, numbers), strict=True):
        if not 0 <= number - first < count:
            raise MalformedInput(f"line {line.number}: there is no probe {number} among {count:,}")
        if (earlier := places.setdefault(number - first, line.number)) != line.number:
            raise MalformedInput(f"line {line.number}: probe {number} is on line {earlier} too")
    return list(places)
