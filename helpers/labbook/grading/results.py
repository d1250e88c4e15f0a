"""The class's grades, as a table to read and as a CSV file."""

import csv
from collections.abc import Iterable
from dataclasses import astuple, fields
from pathlib import Path

from helpers.labbook.checking import FAILED, NOT_ATTEMPTED, PASSED
from helpers.labbook.exercises import ids_in
from helpers.labbook.grading.running import ERROR, Grade

MISSING = "missing"
COLUMNS = [field.name for field in fields(Grade)]
_BEST_FIRST = PASSED, FAILED, NOT_ATTEMPTED, ERROR, MISSING
_LONGEST_REASON = 500


def complete(grades: Iterable[Grade]) -> list[Grade]:
    """Give each learner one grade, their best, for each exercise of any lab that was handed in."""
    grades = sorted(grades, key=lambda grade: _BEST_FIRST.index(grade.status), reverse=True)
    best = {(grade.learner, grade.exercise): grade for grade in grades}
    labs = sorted({grade.lab for grade in grades} - {""})
    rows = []
    for learner in sorted({grade.learner for grade in grades}, key=str.casefold):
        for lab in labs:
            for id in ids_in(lab):
                missing = Grade(learner, lab, id, MISSING, "No notebook holds this lab.", "")
                rows.append(best.get((learner, id), missing))
        rows += [grade for grade in grades if grade.learner == learner and not grade.exercise]
    return rows


def table(grades: list[Grade]) -> str:
    lines = []
    graded = [grade for grade in grades if grade.exercise]
    width = max(len(grade.learner) for grade in grades) + 2
    for lab in sorted({grade.lab for grade in graded}):
        sizes = {id: max(len(id), len(NOT_ATTEMPTED)) + 2 for id in ids_in(lab)}
        lines += [f"Lab {lab}", " " * width + "".join(id.ljust(n) for id, n in sizes.items())]
        for learner in dict.fromkeys(grade.learner for grade in graded):
            row = [grade for grade in graded if (grade.learner, grade.lab) == (learner, lab)]
            cells = "".join(grade.status.ljust(sizes[grade.exercise]) for grade in row)
            lines.append(_one_line(learner).ljust(width) + cells)
        lines.append("")
    lines += _hardest(graded)
    troubles = dict.fromkeys((g.file, g.reason) for g in grades if g.status == ERROR)
    lines += ["", "Could not be graded:"] * bool(troubles)
    lines += [f"  {_one_line(file)}: {_one_line(reason)}" for file, reason in troubles]
    return "\n".join(line.rstrip() for line in lines).strip()


def _hardest(grades: list[Grade]) -> list[str]:
    outcomes: dict[str, list[bool]] = {}
    for grade in grades:
        if grade.status in (PASSED, FAILED, NOT_ATTEMPTED):
            outcomes.setdefault(grade.exercise, []).append(grade.status == PASSED)
    hard = [(id, passes) for id, passes in outcomes.items() if not all(passes)]
    hard.sort(key=lambda item: sum(item[1]) / len(item[1]))
    rows = [f"  {id:22}{sum(passes)} of {len(passes)} passed" for id, passes in hard[:5]]
    return ["Hardest for the class:", *rows] if rows else []


def _one_line(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable.split())[:_LONGEST_REASON]


def check_destination(path: Path) -> None:
    """Refuse, before any grading, a file that could not be written or that holds other work."""
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
    if path.exists():
        with path.open("r+", encoding="utf-8-sig", errors="replace") as file:
            if file.readline().strip() not in ("", ",".join(COLUMNS)):
                raise ValueError(f"{path} holds something other than grades. Choose another name.")


def write_csv(grades: list[Grade], path: Path) -> None:
    """The byte-order mark makes Excel read accents, and an apostrophe keeps a formula as text."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for grade in grades:
            cells = map(_one_line, astuple(grade))
            writer.writerow("'" * cell.startswith(("=", "+", "-", "@")) + cell for cell in cells)
