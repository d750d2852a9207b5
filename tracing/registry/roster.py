"""Recipients' names: how they are cleaned, compared and made into file names, and read from CSV."""

import csv
import hashlib
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zkcred
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

_LONGEST_NAME = 1000
_SPACES = re.compile("[ \xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
# Zero-width spaces, direction marks and soft hyphens come along when a name is pasted.
_PASTED = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
# Controls, line breaks, direction overrides and surrogates could make a report show another name.
_FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_FILE_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*~]|^[-. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|com\d|lpt\d) *(\.|$)")
_LONGEST_STEM = 200  # in bytes, which leaves room for a suffix within the usual 255
_DELIMITERS = ",;\t|"
_BLANK = re.compile(r"|[-=:`]{3,}")  # nothing, or a rule such as Markdown draws
_KEY = re.compile(r"zkcred-(public|secret|locked)-\d")


def clean_name(text: str) -> str:
    """Return a name as it is stored and shown: composed (NFC), trimmed, with single spaces."""
    name = unicodedata.normalize("NFC", _SPACES.sub(" ", _PASTED.sub("", text)).strip())
    if len(name) > _LONGEST_NAME:
        raise MalformedInput(f"the name {name[:30]!r}... has over {_LONGEST_NAME} characters")
    if _FORBIDDEN.search(name):
        raise MalformedInput(f"the name {name!r} holds a control character; remove it")
    if not name_key(name):
        raise MalformedInput("a name cannot be empty")
    return name


def name_key(name: str) -> str:
    """Fold case, Unicode forms, spacing and invisible characters. Equal keys are one recipient.

    This folds all that a file system does. Upper case comes first because Windows compares in it,
    where the dotless i meets the dotted one.
    """
    if not name.isascii():
        visible = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
        name = unicodedata.normalize("NFKD", visible).casefold().upper()
    return " ".join(unicodedata.normalize("NFKC", name.casefold()).split())


def file_stem(name: str) -> str:
    """Return the name if it is a safe file name on every system, or else a likeness and a hash.

    Only hashed stems hold a "~", so names with different keys never share a stem.
    """
    key = name_key(name)
    size = len(unicodedata.normalize("NFD", name).encode())
    unsafe = _UNSAFE_IN_FILE_NAME.search(name) or _WINDOWS_DEVICE.match(key)
    if key and size <= _LONGEST_STEM and not unsafe:
        return name
    likeness = re.sub(r"\W+", "_", name)[:16].strip("_") or "name"
    return f"{likeness}~{hashlib.sha256(key.encode()).hexdigest()[:20]}"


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
