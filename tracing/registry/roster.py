"""A roster: the names of recipients, and perhaps their public keys, in a CSV file."""

import re

import zkcred
from tracing.formats.csv_table import SAMPLE, open_lines, plain_heading, read_rows
from tracing.registry.names import clean_name, name_key
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

_KEY = re.compile(r"zkcred-(public|secret|locked)-\d")


def read_roster(path: PathLike) -> list[tuple[str, "zkcred.PublicKey | None"]]:
    """Read a CSV file that has a `name` column, and perhaps a `public_key` column."""
    entries = []
    first_lines: dict[str, int] = {}
    with open_lines(path) as lines:
        rows = read_rows(lines, _is_name_heading)
        top, header = next((row for row in rows if any(map(_is_name_heading, row[1]))), (0, []))
        headings = [plain_heading(cell) for cell in header]
        while headings and not headings[-1]:
            headings.pop()
        if headings.count("name") > 1 or headings.count("publickey") > 1:
            raise MalformedInput(f"line {top}: a heading appears twice; keep one of them")
        for line, cells in rows:
            # Markdown draws rules, and files that were joined repeat their headings.
            if not "".join(cells).strip("-=:`") or cells == header:
                continue
            try:
                if line < top + SAMPLE and _could_be_headings(lines[line - 1]):
                    raise MalformedInput(f"line {top} has the heading 'name' too; delete one line")
                name, public_key = _entry(cells, headings)
                if (first := first_lines.setdefault(name_key(name), line)) != line:
                    raise MalformedInput(f"{name!r} is on line {first} too; keep one of them")
            except MalformedInput as error:
                raise MalformedInput(f"line {line}: {error}") from error
            entries.append((name, public_key))
        if not entries:
            raise MalformedInput("it lists nobody; it needs a 'name' column, with names below")
    return entries


def _is_name_heading(cell: str) -> bool:
    return plain_heading(cell) == "name"


def _could_be_headings(line: str) -> bool:
    """A title such as "Name, team" passes for headings, so look for the true ones below it."""
    return any(map(_is_name_heading, re.split("[\t;|,]", line)))


def _entry(cells: list[str], headings: list[str]) -> tuple[str, "zkcred.PublicKey | None"]:
    row = dict(zip(headings, cells, strict=False))
    text, key = row.get("name", ""), row.get("publickey")
    if _KEY.search(text) or (not key and _KEY.search(" ".join(cells))):
        raise MalformedInput("a key stands outside the column headed 'public_key'; move it there")
    name = clean_name(text)
    if any(cells[len(headings) :]):
        raise MalformedInput(
            f"the row of {name!r} has more cells than headings; put quotes around a name that "
            "holds a comma, and give each column a heading"
        )
    if name.startswith("# ") or name.casefold() == "name":
        raise MalformedInput(f"{name!r} looks like a comment or a heading; delete the line")
    return name, zkcred.PublicKey.parse(key, source=f"the key of {name!r}") if key else None
