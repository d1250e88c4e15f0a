"""`batchlab grade`."""

import argparse
import math
import re
import sys
from pathlib import Path

HELP = "grade the labs that learners have submitted"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "This runs the learners' code, with your rights."
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path, help="the submissions: a folder or a zip file")
    add("--dry-run", action="store_true", help="only print who was found, and run nothing")
    add(
        "--owners",
        metavar="FILE",
        type=Path,
        help="a CSV file that says whose each file is; --dry-run writes one for you to edit",
    )
    add("--labs", metavar="1,2,5", help="grade only these labs")
    add("--csv", metavar="FILE", type=Path, help="write a row for each learner and exercise")
    add("--gradebook", metavar="FILE", type=Path, help="write a CSV row for each learner")
    add("--answers", metavar="FILE", type=Path, help="write the written answers as an HTML page")
    add("--timeout", metavar="SECONDS", type=float, default=120, help="for each cell (default 120)")
    add("--memory", metavar="GIB", type=float, default=4, help="for each notebook (default 4)")
    add("--jobs", metavar="N", type=int, help="notebooks at a time (default: one for each core)")
    add("--cache", metavar="DIR", type=Path, help="where results are saved between runs")
    add("--fresh", action="store_true", help="run every notebook again, even if it is unchanged")


def run(options: argparse.Namespace) -> int:
    from platformdirs import user_cache_path

    from helpers.grading import answers, batch, results, running, spreadsheets, submissions

    _check_options(options)
    labs, owners = _chosen_labs(options.labs), options.owners
    given = spreadsheets.read_owners(owners) if owners and owners.exists() else None
    found = submissions.find_class(options.folder, given, labs)
    print(results.roster(found), flush=True)
    if owners and given is None:
        rows = [[s.file, s.learner] for s in found.submissions]
        spreadsheets.write_rows(owners, [spreadsheets.OWNER_COLUMNS, *rows])
        print(f"\nWrote {owners}. Correct its learner column, and pass it with --owners.")
    if options.answers:  # This needs no code to run, so --dry-run writes it too.
        answers.write_answers(found.submissions, options.answers)
    if options.dry_run:
        return 0

    limits = running.Limits(options.timeout, options.memory)
    jobs = batch.choose_jobs(options.jobs, limits)
    cache = options.cache or user_cache_path("batchlab") / "grades"
    grades, finished = batch.grade_class(found.submissions, limits, jobs, cache, options.fresh)
    grades = results.complete(grades, (s.learner for s in found.submissions), labs)
    if _may_write(options.csv, finished):
        results.write_csv(grades, options.csv)
    if _may_write(options.gradebook, finished):
        ids = {s.learner: s.owner.id for s in found.submissions if s.owner.id}
        results.write_gradebook(grades, ids, options.gradebook)
    if not finished:
        print("Interrupted. The results so far are saved: run it again to go on.", file=sys.stderr)
        return 130
    print(f"\n{results.table(grades)}")
    if found.owner_notes or found.notes:
        print("\nBefore you use these grades, read the notes above the tables.")
    return 0


def _check_options(options: argparse.Namespace) -> None:
    """Refuse bad numbers and unwritable files now, and not after an hour of grading."""
    from helpers.grading import results, spreadsheets, submissions

    for name in ("timeout", "memory", "jobs"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name} must be a positive number, not {value}")
    files = options.csv, options.gradebook, options.answers, options.owners
    paths = [path.resolve() for path in files if path]
    if len(set(paths)) < len(paths):
        raise ValueError("--csv, --gradebook, --answers and --owners each need a file of their own")
    if options.csv:
        spreadsheets.require_replaceable(options.csv, results.CSV_HEADER, "grades")
    if options.gradebook:
        spreadsheets.require_replaceable(options.gradebook, results.GRADEBOOK_HEADER, "a gradebook")
    if options.answers:
        first_line = re.escape(submissions.ANSWERS_PAGE_START)
        spreadsheets.require_replaceable(options.answers, first_line, "a page of answers")
    if options.owners and not options.owners.exists() and not options.dry_run:
        raise ValueError(f"{options.owners} does not exist. Add --dry-run to have it written.")


def _chosen_labs(text: str | None) -> list[str]:
    from helpers.labbook.exercises import LABS

    by_number = {lab[:2]: lab for lab in LABS}
    numbers = [word.zfill(2) for word in (text or "").replace(",", " ").split()]
    if not set(numbers) <= set(by_number):
        raise ValueError(f"--labs takes numbers from {','.join(by_number)}, not {text!r}")
    return [by_number[number] for number in numbers]


def _may_write(path: Path | None, finished: bool) -> bool:
    if path and path.exists() and not finished:  # It may have every grade of an earlier run.
        print(f"{path} is left as it was.", file=sys.stderr)
        return False
    return path is not None
