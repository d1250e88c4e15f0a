"""What the teacher reads: who was found, the table of grades, and the two CSV files."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, fields, replace
from itertools import groupby
from pathlib import Path

from helpers.findings.codes import counted
from helpers.grading.spreadsheets import one_line, read_rows, write_rows
from helpers.grading.submissions import Class
from helpers.labbook.exercises import catalogue, ids_in
from helpers.labbook.verdicts import ERROR, FAILED, NOT_ATTEMPTED, PASSED

MISSING = "missing"
# An error ranks above "not attempted", or the blank lab in a clone would hide a damaged one.
_BEST_FIRST = PASSED, FAILED, ERROR, NOT_ATTEMPTED, MISSING


@dataclass(frozen=True)
class Grade:
    learner: str
    lab: str
    exercise: str
    status: str
    reason: str
    file: str


COLUMNS = [field.name for field in fields(Grade)]
CSV_HEADER = ",".join(COLUMNS)
GRADEBOOK_HEADER = r"learner,id,(\d\d_\w+,)*passed,out of,errors"


def roster(found: Class) -> str:
    """Say who was found and what is in doubt. This is printed before anything runs."""
    worked: dict[str, set[str]] = defaultdict(set)
    blank: dict[str, set[str]] = defaultdict(set)
    for submission in found.submissions:
        labs = blank if submission.notebook.blank else worked
        labs[submission.learner] |= set(submission.notebook.labs)
    learners = sorted({*worked, *blank}, key=lambda name: (name.casefold(), name))
    width = max(map(len, learners)) + 2

    lines = [f"Found {counted(len(learners), 'learner')}:"]
    for learner in learners:
        line = f"  {one_line(learner).ljust(width)}{counted(len(worked[learner]), 'lab')}"
        if worked[learner]:
            line += ": " + ", ".join(lab[:2] for lab in sorted(worked[learner]))
        if untouched := blank[learner] - worked[learner]:
            line += f" (and {len(untouched)} untouched)"
        lines.append(line)
    if found.owner_notes:
        lines += ["", "Check whose work this is:", *(f"  {one_line(n)}" for n in found.owner_notes)]
        lines.append(
            "To join files, run with --dry-run --owners owners.csv, and give them the same learner "
            "in that file.\nOne line can name a whole folder. Then grade with --owners owners.csv."
        )
    if found.notes:
        lines += ["", "Notes:", *(f"  {one_line(note)}" for note in found.notes)]
    return "\n".join(lines)


def complete(
    grades: Iterable[Grade], learners: Iterable[str] = (), labs: Iterable[str] = ()
) -> list[Grade]:
    """Give each learner one grade, their best, for each exercise that the class was given."""
    grades = list(grades)
    exercises = _exercises_given(grades, labs)
    grades.sort(key=lambda g: (_BEST_FIRST.index(g.status), g.file), reverse=True)
    best = {(grade.learner, grade.exercise): grade for grade in grades}
    rows = [grade for grade in grades if not grade.exercise]  # Files that show no lab.
    for learner in {*learners, *(grade.learner for grade in grades)}:
        for id, lab in exercises:
            missing = Grade(learner, lab, id, MISSING, "No notebook has this exercise.", "")
            rows.append(replace(best.get((learner, id), missing), lab=lab))
    return sorted(rows, key=lambda row: (row.learner.lower(), row.learner, not row.exercise))


def _exercises_given(grades: list[Grade], labs: Iterable[str]) -> list[tuple[str, str]]:
    """List the id and the lab of each exercise that the class was given.

    A class with an earlier edition of a lab is graded on that edition. An exercise that has moved
    counts once: under its new lab, if anybody has that.
    """
    submitted = {grade.lab for grade in grades}
    given = [(grade.exercise, grade.lab) for grade in grades if grade.exercise]
    given += [(id, lab) for lab in labs if lab not in submitted for id in ids_in(lab)]
    homes = dict(given) | {id: lab for id, lab in given if lab == catalogue()[id].lab}
    return sorted(homes.items(), key=lambda exercise: exercise[1])


def table(grades: list[Grade]) -> str:
    """Show what `complete` returned, in one table for each lab."""
    lines = []
    graded = [grade for grade in grades if grade.exercise]
    width = max(len(grade.learner) for grade in grades) + 2
    for lab in sorted({grade.lab for grade in graded}):
        in_lab = [grade for grade in graded if grade.lab == lab]
        if {grade.status for grade in in_lab} <= {NOT_ATTEMPTED, MISSING}:
            lines += [f"Lab {lab}: not attempted by anybody", ""]
            continue
        sizes = {g.exercise: max(len(g.exercise), len(NOT_ATTEMPTED)) + 2 for g in in_lab}
        lines += [f"Lab {lab}", " " * width + "".join(id.ljust(n) for id, n in sizes.items())]
        for learner, row in groupby(in_lab, lambda grade: grade.learner):
            cells = "".join(grade.status.ljust(sizes[grade.exercise]) for grade in row)
            lines.append(one_line(learner).ljust(width) + cells)
        lines.append("")
    lines += _hardest(graded)
    if troubles := dict.fromkeys((g.file, g.reason) for g in grades if g.status == ERROR):
        lines += ["", "Could not be graded:"]
        lines += [f"  {one_line(file)}: {one_line(reason)}" for file, reason in troubles]
    return "\n".join(line.rstrip() for line in lines).strip()


def _hardest(grades: list[Grade]) -> list[str]:
    """List the five exercises that the smallest share of the class has passed."""
    # A clone has every lab, so an exercise that nobody tried was probably never set.
    tried = {grade.exercise for grade in grades if grade.status in (PASSED, FAILED)}
    outcomes: dict[str, list[bool]] = {}
    for grade in grades:
        if grade.exercise in tried and grade.status in (PASSED, FAILED, NOT_ATTEMPTED):
            outcomes.setdefault(grade.exercise, []).append(grade.status == PASSED)
    hard = [(id, passes) for id, passes in outcomes.items() if not all(passes)]
    hard.sort(key=lambda item: sum(item[1]) / len(item[1]))
    rows = [f"  {id:22}{sum(passes)} of {len(passes)} passed" for id, passes in hard[:5]]
    return ["Hardest for the class:", *rows] if rows else []


def write_csv(grades: list[Grade], path: Path) -> None:
    """Write the grades, and keep the rows that the file has for other labs."""
    graded = {grade.lab for grade in grades} | {""}
    others = [row for row in read_rows(path)[1:] if row[1:] and row[1] not in graded]
    write_rows(path, [COLUMNS, *others, *map(astuple, grades)])


def write_gradebook(grades: list[Grade], ids: Mapping[str, str], path: Path) -> None:
    """Write one row for each learner, with the exercises passed in each lab that they submitted."""
    labs = sorted({grade.lab for grade in grades} - {""})
    counts = Counter((grade.learner, grade.lab, grade.status) for grade in grades)
    exercises = len({grade.exercise for grade in grades} - {""})
    held = {(grade.learner, grade.lab) for grade in grades if grade.status != MISSING}
    rows: list[list[object]] = [["learner", "id", *labs, "passed", "out of", "errors"]]
    for learner in dict.fromkeys(grade.learner for grade in grades):
        marks = [counts[learner, lab, PASSED] if (learner, lab) in held else "" for lab in labs]
        passed = sum(counts[learner, lab, PASSED] for lab in labs)
        errors = sum(counts[learner, lab, ERROR] for lab in (*labs, ""))
        rows.append([learner, ids.get(learner, ""), *marks, passed, exercises, errors])
    write_rows(path, rows)
