"""Grading a whole class: several notebooks at a time, each result saved as it comes."""

import hashlib
import json
import os
import site
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.metadata import distributions
from pathlib import Path

from helpers.findings.codes import counted
from helpers.grading.results import Grade
from helpers.grading.running import Limits, Starter, Verdicts, all_errors, run_notebook
from helpers.grading.spreadsheets import one_line
from helpers.grading.submissions import Notebook, Submission
from helpers.labbook.verdicts import NOT_ATTEMPTED
from helpers.labbook.working_copy import write_whole
from helpers.usercode.machine import free_memory

_LEAST_FOR_A_JOB = 2**30  # Bytes: PyTorch, and a lab's ranks.


class Cache:
    """Results that are kept between runs, in one small file for each notebook's code.

    A result holds while the code, the limits, the checks and the packages stay the same.
    """

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder = folder
        self._setting = hashlib.sha256(repr([sys.version, _packages(), limits]).encode())
        for path in sorted(Path(__file__).parents[1].rglob("*")):
            if path.suffix in (".py", ".json"):
                self._setting.update(path.read_bytes())

    def key(self, notebook: Notebook) -> str:
        digest = self._setting.copy()
        digest.update(json.dumps([notebook.labs, notebook.code]).encode())
        return digest.hexdigest()

    def get(self, key: str) -> Verdicts | None:
        try:
            return json.loads((self._folder / f"{key}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, key: str, verdicts: Verdicts) -> None:
        try:
            write_whole(self._folder / f"{key}.json", json.dumps(verdicts).encode())
        except OSError as error:  # As in a container with no home folder. Grading goes on.
            _say(f"A result cannot be saved for later (see --cache): {error}")


def _packages() -> list[str]:
    """List the installed packages, with their versions."""
    # Not all of `sys.path`: it changes with the current folder, and with what has been imported.
    added = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [*added, *site.getsitepackages(), site.getusersitepackages()]
    return sorted({f"{package.name} {package.version}" for package in distributions(path=folders)})


def choose_jobs(asked: int | None, limits: Limits) -> int:
    """Choose one notebook for each core, as far as the memory has room for each one's limit."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    free = free_memory()
    jobs = asked or max(1, min(cores, round(free / max(limits.gib * 2**30, _LEAST_FOR_A_JOB))))
    if free < jobs * _LEAST_FOR_A_JOB:  # Notebooks would be killed, and their learners would fail.
        raise ValueError(
            f"only {free / 2**30:.1f} GiB of memory are free, and each notebook needs about 1. "
            f"{'Lower --jobs, close' if jobs > 1 else 'Close'} other programs, or give the "
            "container more."
        )
    return jobs


def grade_class(
    submissions: list[Submission], limits: Limits, jobs: int, cache_folder: Path, fresh: bool
) -> tuple[list[Grade], bool]:
    """Return the grades, and whether all are done. After Ctrl-C, the rest are errors."""
    cache = Cache(cache_folder, limits)
    grades: list[Grade] = []
    waiting: dict[str, list[Submission]] = defaultdict(list)  # Equal code runs only once.
    saved = 0
    for submission in submissions:
        notebook, key = submission.notebook, cache.key(submission.notebook)
        if notebook.problem:
            verdicts = all_errors(notebook, f"The file was not run: {notebook.problem}.")
        elif notebook.blank or not notebook.labs:
            verdicts = dict.fromkeys(notebook.exercises, (NOT_ATTEMPTED, ""))
        elif not fresh and (earlier := cache.get(key)):
            verdicts, saved = earlier, saved + 1
        else:
            waiting[key].append(submission)
            continue
        grades += _grades(submission, verdicts)

    _say(f"Running {counted(len(waiting), 'notebook')}, up to {jobs} at a time.")
    if saved:
        _say(f"Using the saved results of {counted(saved, 'notebook')}. --fresh runs those again.")
    done = _run_all({key: same[0] for key, same in waiting.items()}, limits, jobs, cache)
    for key, same in waiting.items():
        unfinished = all_errors(same[0].notebook, "Grading was interrupted before this file.")
        for submission in same:
            grades += _grades(submission, done.get(key, unfinished))
    return grades, len(done) == len(waiting)


def _run_all(
    waiting: dict[str, Submission], limits: Limits, jobs: int, cache: Cache
) -> dict[str, Verdicts]:
    """Return the verdicts of each notebook that finishes before an interrupt, by its key."""
    done: dict[str, Verdicts] = {}
    starter = Starter()

    def run(key: str) -> str:
        verdicts, repeatable = run_notebook(waiting[key].notebook, limits, starter)
        if not starter.stopping.is_set():
            done[key] = verdicts
            if repeatable:
                cache.put(key, verdicts)
        return key

    # The threads only watch. The work is in the processes that they start.
    with ThreadPoolExecutor(jobs) as pool:
        try:
            futures = [pool.submit(run, key) for key in waiting]
            for number, future in enumerate(as_completed(futures), 1):
                _say(f"[{number}/{len(waiting)}] {one_line(waiting[future.result()].file)}")
        except KeyboardInterrupt:
            pass  # The caller sees that some are missing.
        finally:
            starter.stop()
    return done


def _grades(submission: Submission, verdicts: Verdicts) -> list[Grade]:
    labs = submission.notebook.exercises
    return [
        Grade(submission.learner, labs.get(id, ""), id, *verdict, submission.file)
        for id, verdict in verdicts.items()
    ]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
