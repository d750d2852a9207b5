"""A roster: the names of recipients, and perhaps their public keys, in a CSV file."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zkcred
from tracing.registry.names import clean_name, name_key
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

_DELIMITERS = ",;\t|"
_BLANK = re.compile(r"|[-=:`]{3,}")  # nothing, or a rule such as Markdown draws
_KEY = re.compile(r"zkcred-(public|secret|locked)-\d")


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def read_roster(path: PathLike) -> list[tuple[str, "zkcred.PublicKey | None"]]:
    """Read a CSV file that has a `name` column, and perhaps a `public_key` column."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise MalformedInput(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error
    try:
        entries = list(_entries(text))
    except MalformedInput as error:
        raise MalformedInput(f"{path}, {error}") from error
    if not entries:
        raise MalformedInput(f"{path} lists nobody; it needs a 'name' column, with names below")
    return entries


def _entries(text: str) -> Iterator[tuple[str, "zkcred.PublicKey | None"]]:
    header = _find_header(text)
    if header is None:
        return
    lines: dict[str, int] = {}
    for line, cells in _rows(text, header.delimiter, header.line):
        if _BLANK.fullmatch("".join(cells)) or _columns(cells) == header.columns:
            continue
        try:
            name, public_key = _entry(cells, header.columns)
        except MalformedInput as error:
            raise MalformedInput(f"line {line}: {error}") from error
        if (first := lines.setdefault(name_key(name), line)) != line:
            raise MalformedInput(f"line {line}: {name!r} is on line {first} too; keep one of them")
        yield name, public_key


def _find_header(text: str) -> _Header | None:
    """Find the first line with a `name` cell. Whatever stands above it is a title."""
    for line, content in enumerate(io.StringIO(text), 1):
        for delimiter in _DELIMITERS if "name" in content.casefold() else ():
            with suppress(csv.Error):
                columns = _columns(next(csv.reader([content], delimiter=delimiter)))
                if columns.count("name") > 1 or columns.count("publickey") > 1:
                    raise MalformedInput(f"line {line}: a heading appears twice; keep one of them")
                if "name" in columns:
                    return _Header(line, delimiter, columns)
    return None


def _columns(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).casefold() for cell in cells]


def _rows(text: str, delimiter: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    body = io.StringIO(text).readlines()[skip:]
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise MalformedInput(f"line {line}: {error}; check its quotation marks") from error


def _entry(cells: list[str], columns: list[str]) -> tuple[str, "zkcred.PublicKey | None"]:
    width = max(index for index, column in enumerate(columns, 1) if column)
    if any(cells[width:]):
        raise MalformedInput(
            "there are more cells than headings; put quotes around a name that holds a comma, "
            "and give each column a heading"
        )
    row = dict(zip(columns, cells, strict=False))
    key_text = row.get("publickey")
    if _KEY.match(row.get("name", "")) or (not key_text and any(map(_KEY.match, cells))):
        raise MalformedInput("a key stands outside the column headed 'public_key'; move it there")
    name = clean_name(row.get("name", ""))
    return name, zkcred.PublicKey.parse(
        key_text, source=f"the key of {name!r}"
    ) if key_text else None
