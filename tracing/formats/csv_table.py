"""The rows of a table as people save or type it: a roster, answers or a manifest."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

Row: TypeAlias = tuple[int, list[str]]  # the number of its line, and its cells

DELIMITERS = "\t;|,"  # the comma comes last, since it may also be a decimal mark
SAMPLE = 100  # lines, which is enough to outnumber a title


@contextmanager
def open_lines(path: PathLike) -> Iterator[list[str]]:
    """Give a text file's lines, and name the file in every refusal of them."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            yield file.readlines()
    except UnicodeDecodeError as error:
        raise MalformedInput(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error
    except MalformedInput as error:
        raise MalformedInput(f"{path}: {error}") from error


def read_rows(
    lines: list[str], is_expected: Callable[[str], bool], delimiters: str = DELIMITERS
) -> Iterator[Row]:
    """Split lines at the delimiter that brings out the cells which the caller expects."""

    def best_delimiter(line: str) -> str | None:
        splitting = [mark for mark in delimiters if len(_split_line(line, mark)) > 1] or [","]
        found = {mark: sum(map(is_expected, _split_line(line, mark))) for mark in splitting}
        return max(found, key=found.__getitem__) if any(found.values()) else None

    start = next((at for at, line in enumerate(lines) if best_delimiter(line)), 0)
    votes = [best_delimiter(line) for line in lines[start : start + SAMPLE]]
    delimiter = max(delimiters, key=votes.count)
    # A stray quotation mark in a title must not swallow the lines below it.
    for number, line in enumerate(lines[:start], 1):
        yield number, _split_line(line, delimiter)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise MalformedInput(f"line {number}: {error}; check its quotation marks") from error


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split a line that may be prose, so that nothing in it is an error."""
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a cell is over the size limit
        cells = [line]
    return [cell.strip() for cell in cells]


def plain_heading(cell: str) -> str:
    """A heading without its case, spaces and punctuation."""
    return "".join(filter(str.isalnum, cell)).casefold()
