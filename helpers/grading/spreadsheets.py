"""Writing CSV files that a spreadsheet opens as they are, and never over a teacher's own file."""

import csv
import io
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from helpers.labbook.working_copy import free_name, write_whole

_FORMULA_STARTS = "=", "+", "-", "@"
_LONGEST_VALUE = 500


def one_line(text: str) -> str:
    # The two joiners are a part of the spelling in Hindi or Persian.
    printable = "".join(c if c.isprintable() or c in "\u200c\u200d" else " " for c in text)
    return re.sub(r"\s{3,}", " ", printable).strip()[:_LONGEST_VALUE]


def _guarded(value: object) -> str:
    """An apostrophe in front makes a spreadsheet keep a formula as text."""
    text = one_line(str(value))
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def unguarded(text: str) -> str:
    return text.removeprefix("'") if text[1:].startswith(_FORMULA_STARTS) else text


def read_rows(path: Path) -> list[list[str]]:
    text = path.read_bytes().decode("utf-8-sig", "replace") if path.is_file() else ""
    return [row for row in csv.reader(io.StringIO(text, newline="")) if any(row)]


def write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file. If a row of the old one would be lost, keep a copy of that, and say so."""
    cells = [[*map(_guarded, row)] for row in rows]
    old = read_rows(path)
    lost = {*map(tuple, old)} - {*map(tuple, cells)}
    if lost or any("\ufffd" in cell for row in old for cell in row):  # It was not in UTF-8.
        write_whole(copy := free_name(path, "earlier"), path.read_bytes())
        print(
            f"{len(lost)} of the {len(old)} rows of {path} have changed. The old file, with any "
            f"edits of yours, is kept as {copy}.",
            file=sys.stderr,
        )
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    write_whole(path.resolve(), text.getvalue().encode("utf-8-sig"))  # Excel needs the mark.


def require_replaceable(path: Path, first_line: str, what: str) -> None:
    """Refuse a file that cannot be written, or whose first line does not match `first_line`."""
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
    if path.exists():
        with path.open("r+", encoding="utf-8-sig", errors="replace") as file:
            line = file.readline()
        if line and not re.fullmatch(first_line, line.strip()):
            raise ValueError(f"{path} holds something other than {what}. Choose another name.")
