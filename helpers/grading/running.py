"""Grading one notebook in a process of its own, with limits on its time and its memory.

If the process dies or passes a limit, it is started again without the cell or the check that it
was in. So an accident costs only the exercises that depend on it.
"""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from helpers.grading.submissions import Notebook, only_shows
from helpers.labbook.verdicts import ERROR
from helpers.processes.starting import start_python
from helpers.processes.trees import family, is_alive, kill_tree

JOB, PROGRESS = "job.pickle", "progress.jsonl"  # In the process's own folder.
START_SECONDS = 300
CELL_LIMITS_PER_NOTEBOOK = 10
ENDED_THE_KERNEL = "it ended the kernel"
_POLL_SECONDS = 0.1
_IMPORT = "import sys; from helpers.grading import kernel; "
_SETTINGS = {
    "MPLBACKEND": "agg",
    "OMP_NUM_THREADS": "1",  # The cores are shared out between notebooks.
    # If a cell starts pip or conda from Python, where it cannot be skipped, nothing is installed.
    "PIP_DRY_RUN": "1",
    "PIP_NO_INDEX": "1",
    "CONDA_DRY_RUN": "1",
}

Verdicts = dict[str, tuple[str, str]]  # Each exercise's status and reason.


@dataclass(frozen=True)
class Limits:
    seconds: float = 120  # For each cell, and for each check.
    gib: float = 4  # For a notebook with all of its ranks.


@dataclass(frozen=True)
class Job:
    """What a process is asked to do."""

    cells: dict[int, str]  # By their number in the notebook.
    exercises: list[str]
    grader_pid: int
    # The cells and checks in which an earlier process was lost, each with the reason.
    fatal_cells: dict[int, str] = field(default_factory=dict)
    fatal_checks: dict[str, str] = field(default_factory=dict)


@dataclass
class Progress:
    """What a process is doing. It adds this to its file `PROGRESS` whenever that changes."""

    cell: int | None = None
    check: str | None = None
    verdicts: Verdicts | None = None  # Once it has finished.
    repeatable: bool = False  # False if the machine or Batch Lab may have caused a verdict.


class Starter:
    """Starts a process for each notebook: a fork on Linux, and a new Python elsewhere."""

    def __init__(self) -> None:
        # As for `launch`, this variable forces the method of macOS and Windows.
        self._forks = sys.platform == "linux" and not os.environ.get("BATCHLAB_START_METHOD")
        self._server: subprocess.Popen[str] | None = None
        self._children: list[subprocess.Popen[str]] = []
        self._lock = threading.Lock()
        self.stopping = threading.Event()

    def start(self, folder: str) -> psutil.Process:
        """Run the job in `folder`. Raises OSError or psutil.Error if the process cannot start."""
        with self._lock:
            if self.stopping.is_set():
                raise OSError("grading was interrupted")
            if not self._forks:
                return psutil.Process(self._python("kernel.run_job(sys.argv[1])", folder).pid)
            if self._server is None or self._server.poll() is not None:
                self._server = self._python("kernel.serve_forks()", pipes=subprocess.PIPE)
            assert self._server.stdin and self._server.stdout
            print(json.dumps(folder), file=self._server.stdin, flush=True)
            if not (reply := self._server.stdout.readline()):
                self._server.wait()
                raise OSError("Python ended as it started. `batchlab doctor` may say why")
            return psutil.Process(int(reply))

    def _python(
        self, program: str, *arguments: str, pipes: int = subprocess.DEVNULL
    ) -> subprocess.Popen[str]:
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        process = start_python(
            ["-c", _IMPORT + program, *arguments],
            env=os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            cwd=tempfile.gettempdir(),
            text=True,
            stdin=pipes,
            stdout=pipes,
            stderr=subprocess.DEVNULL,
        )
        self._children = [child for child in self._children if child.poll() is None] + [process]
        return process

    def stop(self) -> None:
        """Tell every running notebook to end, and start no more."""
        self.stopping.set()
        if self._server:
            self._server.kill()  # A thread may be waiting for it to finish its imports.

    def close(self) -> None:
        """End the processes that are left. Call it once no thread uses them."""
        for child in self._children:
            child.kill()
            child.communicate()


def all_errors(notebook: Notebook, reason: str) -> Verdicts:
    return dict.fromkeys(notebook.exercises or [""], (ERROR, reason))


def run_notebook(notebook: Notebook, limits: Limits, starter: Starter) -> tuple[Verdicts, bool]:
    """Return the notebook's verdicts, and whether another run would give the same ones."""
    cells = {n: cell for n, cell in enumerate(notebook.code, 1) if not only_shows(cell)}
    job = Job(cells, list(notebook.exercises), os.getpid())
    retries = 1  # For a process that was lost outside any cell or check.
    deadline = time.monotonic() + START_SECONDS + CELL_LIMITS_PER_NOTEBOOK * limits.seconds
    while time.monotonic() < deadline and not starter.stopping.is_set():
        progress, why_lost = _run_once(job, limits, starter)
        if progress.verdicts is not None:
            return progress.verdicts, progress.repeatable
        if progress.check:
            job.fatal_checks[progress.check] = why_lost
        elif progress.cell:
            job.fatal_cells[progress.cell] = why_lost
        elif retries:
            retries -= 1
        else:
            return all_errors(notebook, f"The grader could not run this file: {why_lost}."), False
    return all_errors(notebook, "The notebook as a whole ran out of time."), False


def _run_once(job: Job, limits: Limits, starter: Starter) -> tuple[Progress, str]:
    """Run the job in a new process. Return how far it got, and why it got no further."""
    with tempfile.TemporaryDirectory(prefix="batchlab-", ignore_cleanup_errors=True) as folder:
        Path(folder, JOB).write_bytes(pickle.dumps(job))
        with Path(folder, PROGRESS).open("w+b", buffering=0) as reports:
            try:
                process = starter.start(folder)
            except (OSError, psutil.Error) as error:
                return Progress(), str(error)
            try:
                return _watch(process, reports, limits, starter.stopping)
            finally:
                kill_tree(process.pid)


def _watch(
    process: psutil.Process, reports: IO[bytes], limits: Limits, stopping: threading.Event
) -> tuple[Progress, str]:
    """Read a process's reports until it has finished, has died, or has passed a limit."""
    progress, half_a_line = Progress(), b""
    started, last_report = False, time.monotonic()
    while progress.verdicts is None:
        interrupted = stopping.wait(_POLL_SECONDS)
        # Measured before the reports are read, so that the blame goes to the cell that runs now.
        alive = is_alive(process)
        too_large = _uses_more_than(process, limits.gib * 2**30)
        *lines, half_a_line = (half_a_line + reports.read()).split(b"\n")
        if lines:
            progress = Progress(**json.loads(lines[-1]))
            started, last_report = True, time.monotonic()
        allowed = limits.seconds if started else START_SECONDS
        if interrupted:
            return progress, "grading was interrupted"
        if not alive:
            return progress, ENDED_THE_KERNEL if started else "the kernel died as it started"
        if too_large:
            return progress, f"it used more than {limits.gib:g} GiB of memory (--memory)"
        if time.monotonic() - last_report > allowed:
            return progress, f"it was still running after {allowed:g} s (--timeout)"
    return progress, ""


def _uses_more_than(process: psutil.Process, limit: float) -> bool:
    """Say whether a process and its ranks together hold more than `limit` bytes."""
    members = family(process.pid)
    # RSS is quick to read, but counts PyTorch's shared pages once for each rank. So it only says
    # when to look closer.
    return all(sum(_bytes(p, exact) for p in members) > limit for exact in (False, True))


def _bytes(process: psutil.Process, exact: bool) -> int:
    with contextlib.suppress(psutil.Error):
        if exact:
            with contextlib.suppress(psutil.AccessDenied):  # macOS may refuse.
                memory = process.memory_full_info()
                return getattr(memory, "pss", memory.uss)
        return process.memory_info().rss
    return 0
