"""A suspect's answers to probes, from a .npy file or from a table as people save it."""

import math
import re
from pathlib import Path

import numpy as np

from tracing.formats.csv_table import DELIMITERS, Row, open_lines, plain_heading, read_rows
from tracing.formats.damage import Damage
from tracing.formats.npz_file import map_npy
from zkcred.arrays import Array
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

_GAPS = {"", "na", "n/a", "#n/a", "<na>", "none", "null"}
_PROBE = {"probe", "id", "index", "idx", "query", "sample", "row", "probeid", "probeindex"}
_ROW_NUMBERS = {"", "unnamed0"}  # how pandas heads the numbers of its rows
_LABEL = {"label", "class", "prediction", "pred", "answer", "top1", "classid", "predictedlabel"}
_LOG = {"confidence", "latency", "latencyms", "time", "timems", "timestamp", "status", "statuscode"}


def read_answers(path: PathLike, count: int) -> Array:
    """One label, or one row of scores, for each of `count` probes; NaN marks a gap."""
    if Path(path).suffix.lower() == ".npy":
        answers = _read_array(path, count)
    else:
        with open_lines(path) as lines:
            answers = _read_table(lines, count)
    if np.isnan(answers).all():
        raise MalformedInput(f"{path}: every answer is missing")
    return answers[:, 0] if answers.shape[1] == 1 else answers


def _read_array(path: PathLike, count: int) -> Array:
    try:
        array = map_npy(Path(path))
    except Damage as error:
        raise MalformedInput(
            f"{path} is not an array of numbers ({str(error)[:200]}); "
            "use numpy.save on floats, with NaN for a gap"
        ) from error
    if array.shape[:1] != (count,) or not array.size:
        raise MalformedInput(
            f"{count:,} probes need as many rows of numbers, with NaN for a gap, "
            f"and {path} holds {array.dtype} of shape {array.shape}"
        )
    return np.array(array, np.float64).reshape(count, -1)


def _read_table(lines: list[str], count: int) -> Array:
    lines = [line.strip(" []\n") for line in lines]  # a printed list has brackets
    top, header, body = _find_header(lines, count)
    headings = [plain_heading(cell) for cell in header]
    rows = [(line, cells) for line, cells in body if any(cells)]
    columns = _number_columns(headings, rows)
    index = _probe_column(headings, columns)
    chosen, doubtful = _answer_columns(headings, columns, index)
    if doubtful or not chosen:
        at = min(doubtful, default=0)
        raise MalformedInput(
            f"line {top}: column {at + 1} ({header[at][:40]!r}) could be misread; keep only class "
            "numbers headed 'label' or scores headed p0, p1, ..., and probe numbers headed 'probe'"
            "; in a lone column, write decimal points and not commas"
        )
    first, last = min(chosen), max(chosen)
    for line, cells in rows:
        if len(cells) <= last and any(map(_is_number, cells[first:])):
            raise MalformedInput(f"line {line} has too few cells; leave an empty one for each gap")
    probes = _by_position(body, count) if index is None else _by_number(rows, columns[index], count)
    answers = np.full((count, len(chosen)), np.nan)
    answers[probes] = np.transpose([columns[at] for at in chosen])
    return answers


def _number(cell: str) -> float | None:
    """A cell's value, NaN for a gap, or None for text. No score is large enough to group digits."""
    text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return np.nan if cell.strip("-?\N{EN DASH}\N{EM DASH}").lower() in _GAPS else None


def _is_number(cell: str) -> bool:
    value = _number(cell)
    return value is not None and not math.isnan(value)


def _texts(cells: list[str]) -> int:
    """How many cells are neither a number nor a gap."""
    return sum(_number(cell) is None for cell in cells)


def _find_header(lines: list[str], count: int) -> tuple[int, list[str], list[Row]]:
    """The table's first line, a heading (perhaps empty) for each column, and the rows below."""
    rows = list(read_rows(lines, _is_number, DELIMITERS + " "))
    data = [(line, cells) for line, cells in rows if not " ".join(cells[:2]).startswith("# ")]
    numeric = {line: cells for line, cells in data if any(map(_is_number, cells))}
    if not numeric:
        raise MalformedInput("it holds no numbers; give each class as its number, counted from 0")
    typical = list(numeric.values())[len(numeric) // 2]  # not the first: titles hold numbers too
    width, texts = len(typical), _texts(typical)
    start = next(line for line in numeric if _texts(numeric[line]) <= texts)
    above = [row for row in rows if row[0] < start and row[0] not in numeric and _texts(row[1])]
    # The headings are the last of the likeliest lines of text. What stands above them is a title.
    top, header = max(above[::-1], key=lambda row: _likeness(row[1], width), default=(0, []))
    first = next(line for line in numeric if line > top)
    line_to_spare = sum(line > top for line, cells in data if cells) > count
    if _texts(header) < max(width - 1, 1) and _heads_classes(numeric[first], line_to_spare):
        top, header = first, numeric[first]
    elif header[:1] == ["#"] and len(header) > width:  # as numpy.savetxt writes headings
        header = header[1:]
    elif len(header) == width - 1 and numeric[first][0] == "1":  # R leaves its row numbers bare
        header = ["", *header]
    prose = lines[top - 1].startswith(("# ", "sep=")) or not set(lines[top - 1]) & set(DELIMITERS)
    if prose and len(header) != width:  # a title after all
        header = []
    return top or first, header or [""] * width, [row for row in data if row[0] > top]


def _likeness(cells: list[str], width: int) -> tuple[bool, int]:
    """How much a line looks like the headings of `width` columns."""
    numbered = sum(_class_number(cell) is not None for cell in cells)
    telling = numbered > 1 or any(plain_heading(cell) in _LABEL for cell in cells)
    return telling, min(_texts(cells), width)


def _heads_classes(cells: list[str], line_to_spare: bool) -> bool:
    """Whether cells are headings 0, 1, ..., as in pandas. One or two could be an answer instead."""
    numbers = [cell for cell in cells if _is_number(cell)]
    counted = set(numbers) == {str(number) for number in range(len(numbers))}
    return counted and (len(numbers) > 2 or not _is_number(cells[0]) or line_to_spare)


def _number_columns(headings: list[str], rows: list[Row]) -> dict[int, Array]:
    """The columns by their place, without those of text and those that only pad the lines."""
    for line, cells in rows:
        if any(cells[len(headings) :]):
            raise MalformedInput(
                f"line {line} has more cells than headings; head every column, put '# ' before a "
                "title, and put semicolons between numbers that have decimal commas"
            )
    columns, has_headings = {}, any(headings)
    for at, heading in enumerate(headings):
        written = [cells[at] if at < len(cells) else "" for _, cells in rows]
        values = [_number(cell) for cell in written]
        numbers = np.array(values, np.float64)  # None becomes NaN
        if None in values and not (has_headings and np.isnan(numbers).all()):
            bad = values.index(None)
            raise MalformedInput(
                f"line {rows[bad][0]}: {written[bad][:40]!r} is not a number; give each class as "
                "its number, counted from 0, and leave a gap empty"
            )
        # Without headings, an empty column between others is a class that was never given.
        between = not has_headings and 0 < at < len(headings) - 1
        if None not in values and (heading or any(written) or between):
            columns[at] = numbers
    return columns


def _is_whole(values: Array) -> bool:
    given = values[~np.isnan(values)]
    return given.size > 0 and bool((given == given.round()).all())


def _class_number(heading: str) -> float | None:
    """The last number in a heading. Unlike int, float takes any number of digits."""
    numbers = re.findall("[0-9]+", heading)
    return float(numbers[-1]) if numbers else None


def _probe_column(headings: list[str], columns: dict[int, Array]) -> int | None:
    """The column that numbers the probes, known by its heading or else by counting up."""
    whole = [at for at in columns if _is_whole(columns[at]) and len(headings) > 1]
    found = [at for at in columns if headings[at] == "probe"]
    found += [at for at in whole if headings[at] in _PROBE]
    if 0 in whole and headings[0] in _ROW_NUMBERS and any(headings):
        found.append(0)
    for at in whole:
        known = headings[at] in _LABEL | _LOG or _class_number(headings[at]) is not None
        if not known and len(columns[at]) > 3 and (columns[at][1:] > columns[at][:-1]).all():
            found.append(at)
    return found[0] if found else None


def _answer_columns(
    headings: list[str], columns: dict[int, Array], index: int | None
) -> tuple[list[int], list[int]]:
    """The labels, or the scores in their classes' order, and the columns that leave it in doubt."""
    rest = [at for at in columns if at != index]
    if index and headings[0] in _ROW_NUMBERS and any(headings):
        rest = [at for at in rest if at > 0]  # pandas numbered the rows, beside the probes' numbers
    labels = [at for at, heading in enumerate(headings) if heading in _LABEL]
    scores = [at for at in rest if headings[at] not in _LABEL | _LOG]
    given = [at for at in scores if not np.isnan(columns[at]).all()]
    whole = [at for at in rest if _is_whole(columns[at])]
    numbers = {at: end for at in scores if (end := _class_number(headings[at])) is not None}
    order = sorted(numbers, key=numbers.__getitem__)
    counted = list(range(len(order) + 1))
    if headings == ["0", "1"] and whole == rest:  # these headings could be probe 0 and its label
        return [], rest
    if len(order) > 1 and sorted(numbers.values()) in (counted[:-1], counted[1:]):  # from 0 or 1
        return order, [at for at in given if at not in numbers]
    if len(labels) == 1 and len(given) < 2:
        # Whole numbers beside the labels could number the probes, in any order.
        sure = labels[0] in whole or rest == labels
        return labels, [at for at in given if at in whole] if sure else labels
    # The columns are named after classes, and a class may be called "time", "label" or "n".
    doubtful = sorted(set(rest) - set(given)) if any(headings) else []
    doubtful += [at for at in whole if len(rest) == 2 or headings[at] in _PROBE]
    if index is not None and headings[index] not in _PROBE | _ROW_NUMBERS:
        doubtful.append(index)
    return scores, doubtful if order == sorted(order) else order  # numbers could be names or order


def _by_position(rows: list[Row], count: int) -> list[int]:
    """Each answer's probe. Empty lines are gaps if the count needs them, and padding if not."""
    places = [at for at, (_, cells) in enumerate(rows) if any(cells)]
    if len(places) == count:
        return list(range(count))
    if 0 < len(places) < count and count in (len(rows), places[-1] + 1):
        return places
    raise MalformedInput(
        f"it has {len(places):,} answers for {count:,} probes; give each probe a line, with NaN "
        "for a gap, or add a column headed 'probe' that numbers them from 0"
    )


def _by_number(rows: list[Row], numbers: Array, count: int) -> list[int]:
    first = 0 if 0 in numbers else 1
    if first and numbers.max(initial=0) < count:
        raise MalformedInput("its probes could start at 0 or at 1; add a line for the first probe")
    lines: dict[int, int] = {}
    for (line, _), number in zip(rows, numbers.tolist(), strict=True):
        if number % 1 or not first <= number < first + count:
            raise MalformedInput(f"line {line}: there is no probe {number:.10g} among {count:,}")
        if (earlier := lines.setdefault(int(number) - first, line)) != line:
            raise MalformedInput(f"line {line}: probe {number:.10g} is on line {earlier} too")
    return list(lines)
