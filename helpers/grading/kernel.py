"""The process that runs one learner's notebook, cell by cell, in IPython.

It reports before each cell and each check. So if it is killed, `running` knows what it was doing.
"""

import builtins
import gc
import json
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from traitlets.config import Config

from helpers.grading.running import ENDED_THE_KERNEL, JOB, PROGRESS, Job, Progress
from helpers.grading.shell import GradingShell
from helpers.labbook.blame import describe
from helpers.labbook.checking import this_kernel
from helpers.labbook.definitions import live_code, names_used
from helpers.labbook.exercises import LABS, Answer, Exercise
from helpers.labbook.judging import judge
from helpers.labbook.starters import is_starter
from helpers.labbook.verdicts import ERROR, FAILED, NOT_ATTEMPTED, Result
from helpers.processes.forking import serve
from helpers.workers.caller.forked import fork_server_from_here

Report = Callable[..., None]  # Takes the fields of `Progress` that have changed.
# Python's message, and NumPy's.
_MISSING_FILE = re.compile(r"FileNotFoundError: (?:.*?: '(.+?)'|(\S+) not found)")


def serve_forks() -> None:
    """Be the fork server (Linux): fork a process for each folder that the grader names.

    Importing PyTorch takes longer than most labs do, so it is done once, here. No learner's code
    runs in this process, so each fork is as clean as a new Python.
    """
    for module in (*(f"labbook.exercises.lab_{lab}" for lab in LABS), "workers.rank.fork_server"):
        import_module(f"helpers.{module}")
    torch.optim.SGD([torch.zeros(1)]).step()  # The first optimizer imports torch.compile's modules.
    gc.freeze()  # A collection in a fork would otherwise copy every page that has an object.
    serve(partial(run_job, forked=True))


def run_job(folder: str, forked: bool = False) -> None:
    """Run the cells of the job in `folder`, and report each exercise's verdict."""
    job: Job = pickle.loads(Path(folder, JOB).read_bytes())
    progress, reports = Progress(), Path(folder, PROGRESS).open("a", buffering=1)  # noqa: SIM115

    def report(**changes: object) -> None:
        vars(progress).update(changes)
        print(json.dumps(asdict(progress)), file=reports)

    os.mkdir(work := Path(folder, "work"))
    os.chdir(work)
    sys.path.insert(0, "")  # As in a kernel, a module that a cell writes can be imported.
    if forked:
        fork_server_from_here()  # For `launch`, which would otherwise import PyTorch once more.
    config = Config({"HistoryManager": {"enabled": False}})
    shell = GradingShell.instance(config=config, ipython_dir=folder)
    shell.user_ns["sys"] = sys  # The cell that installs the course on Colab would import it.
    this_kernel.judge = partial(_judge_and_report, job.fatal_checks, report)

    broken_cells = _run_cells(shell, job, report) | job.fatal_cells
    report(cell=None)
    verdicts = {id: _verdict(id, shell) for id in job.exercises}
    repeatable = all(status != ERROR for status, _ in verdicts.values())
    repeatable &= ENDED_THE_KERNEL not in (*job.fatal_cells.values(), *job.fatal_checks.values())
    for id in verdicts.keys() - this_kernel.attempts.keys():
        for number, why in broken_cells.items():
            if re.search(rf"(?m)\b(def |import .*)\b{id}\b|^{id}\s*=", job.cells[number]):
                verdicts[id] = ERROR, f"Its cell did not define it: {why}"
    report(verdicts=verdicts, repeatable=repeatable)
    threading.Event().wait()  # The grader ends it, together with whatever it has started.


def _run_cells(shell: GradingShell, job: Job, report: Report) -> dict[int, str]:
    """Run each cell that is not fatal, and say what went wrong in those that raised."""
    errors: dict[int, BaseException] = {}

    def run(number: int) -> None:
        report(cell=number)
        result = shell.run_cell(job.cells[number], store_history=True)
        errors.pop(number, None)
        if error := result.error_before_exec or result.error_in_exec:
            errors[number] = error

    for number in sorted(job.cells.keys() - job.fatal_cells.keys()):
        run(number)
    # A cell may have been moved above the one that it needs.
    for number in [number for number, error in errors.items() if isinstance(error, NameError)]:
        run(number)
    return {number: f"it raised {describe(error)}" for number, error in errors.items()}


def _verdict(id: str, shell: GradingShell) -> tuple[str, str]:
    """Return an exercise's status and reason.

    It is "error", not "failed", if the answer needs a name, a package or a file that the learner
    may have had and the grader does not.
    """
    result = this_kernel.verdict(id, shell.user_ns)
    if result.status == FAILED:
        answer = this_kernel.attempts[id].answer
        for name in names_used(answer):
            error = shell.never_set.get(name) or shell.never_set.get("*")
            if error and name not in shell.user_ns and not hasattr(builtins, name):
                return ERROR, f"It needs {name}, and the line that sets it raised {describe(error)}"
        for module in names_used(answer, ("IMPORT_NAME",)):
            if (package := module.partition(".")[0]) not in sys.modules and not find_spec(package):
                return ERROR, f"It imports {package}, which the grader does not have."
        missing = _MISSING_FILE.search(result.feedback)
        name = re.split(r"[\\/]", missing[1] or missing[2])[-1] if missing else ""
        if name and name in "".join(shell.user_ns["In"]):  # The learner's own code names it.
            return ERROR, f"It opens {name}, which the grader does not have."
    return result.status, result.feedback


def _judge_and_report(
    fatal_checks: dict[str, str], report: Report, entry: Exercise, answer: Answer
) -> Result:
    """Judge an answer, unless it is starter code or has ended an earlier process."""
    code = live_code(getattr(answer, "__name__", ""), answer)
    if getattr(answer, "__name__", "") == entry.id and is_starter(entry.id, code):
        return Result(entry.id, NOT_ATTEMPTED)
    key = json.dumps([entry.id, code])
    if key in fatal_checks:
        return Result(entry.id, FAILED, f"When it was called, {fatal_checks[key]}.")
    report(check=key)
    try:
        return judge(entry, answer, draw=False)
    finally:
        report(check=None)
