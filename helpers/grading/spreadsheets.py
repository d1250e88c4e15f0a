"""The teacher's CSV files. A spreadsheet opens them as they are, and no edit in them is lost."""

import csv
import io
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from helpers.grading.files import Parts, tidy
from helpers.labbook.working_copy import free_name, write_whole

OWNER_COLUMNS = ["path", "learner"]
_FORMULA_STARTS = "=", "+", "-", "@"
_LONGEST_VALUE = 500


def one_line(text: str) -> str:
    """Make a text fit one line of a table or one cell of a spreadsheet."""
    # The two joiners are a part of the spelling in Hindi or Persian.
    printable = "".join(c if c.isprintable() or c in "\u200c\u200d" else " " for c in text)
    return re.sub(r"\s{3,}", " ", printable).strip()[:_LONGEST_VALUE]


def _guarded(value: object) -> str:
    """Put an apostrophe in front of a formula, so that a spreadsheet keeps it as text."""
    text = one_line(str(value))
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _unguarded(text: str) -> str:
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


def read_owners(path: Path) -> dict[Parts, str]:
    """Read `--owners`, which maps files and folders to learners. No name means "leave it out"."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not in UTF-8. Save it as "CSV UTF-8".') from None
    # A title, or Excel's "sep=;", may stand above the header.
    found = re.search(r"(?im)^(?=.*\bpath\b)(?=.*\blearner\b).*[,;\t].*", text)
    header, text = (found[0], text[found.start() :]) if found else ("", "")
    delimiter = next((mark for mark in ";\t" if mark in header), ",")  # As Excel's language has it.
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [[_unguarded(tidy(cell)) for cell in row] for row in lines if "".join(row).strip()]
    columns = [cell.casefold() for cell in rows[0]] if rows else []
    if not set(OWNER_COLUMNS) <= set(columns):
        raise ValueError(f"the first line of {path} must be: {','.join(OWNER_COLUMNS)}")
    places = [columns.index(column) for column in OWNER_COLUMNS]
    owners: dict[Parts, str] = {}
    for row in rows[1:]:
        if len(row) <= max(places) or any(row[len(columns) :]) or not row[places[0]]:
            raise ValueError(
                f"{path} has a line that is not a path and a learner: {delimiter.join(row)}\n"
                "Put quotes around a value that has a comma."
            )
        file, learner = (row[place] for place in places)
        parts = tuple(part for part in file.replace("\\", "/").split("/") if part not in ("", "."))
        if owners.setdefault(parts, learner) != learner:
            raise ValueError(f'{path} gives {file} to both "{owners[parts]}" and "{learner}"')
    return owners
