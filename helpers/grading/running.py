"""Grading one notebook in a process of its own, with limits on its time and its memory.

If the process dies or passes a limit, it is started again without the cell or the check that it
was in. So an accident costs only the exercises that depend on it.
"""

import contextlib
import json
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryDirectory, gettempdir
from typing import IO

import psutil

from helpers.grading.submissions import Notebook, only_shows
from helpers.labbook.verdicts import ERROR
from helpers.processes.forking import ForkServer, ServerDied
from helpers.processes.starting import start_python
from helpers.processes.trees import family, is_alive, kill_tree
from helpers.processes.watchdog import end_with_this_process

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
        paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
        self._environment = os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(paths)}
        self._server: ForkServer | None = None
        self._lock = threading.Lock()
        self.stopping = threading.Event()

    @contextlib.contextmanager
    def process(self, folder: str) -> Iterator[psutil.Process]:
        """Run the job in `folder` until the block ends. May raise OSError or psutil.Error."""
        with contextlib.ExitStack() as stack:
            if self._forks:
                fork = self._live_server().fork(folder)
                pid = stack.enter_context(contextlib.closing(fork)).pid
            else:
                arguments = ["-c", _IMPORT + "kernel.run_job(sys.argv[1])", folder]
                streams = dict.fromkeys(("stdin", "stdout", "stderr"), DEVNULL)
                python = start_python(arguments, self._environment, cwd=gettempdir(), **streams)
                pid = stack.enter_context(python).pid
                end_with_this_process(pid)  # A fork server does this for its forks.
            stack.callback(kill_tree, pid)
            yield psutil.Process(pid)

    def _live_server(self) -> ForkServer:
        with self._lock:
            if self.stopping.is_set():
                raise OSError("grading was interrupted")
            if self._server and self._server.is_alive():
                return self._server
            if self._server:
                self._server.close()
            arguments = ["-c", _IMPORT + "kernel.serve_forks()"]
            self._server = ForkServer.start(arguments, self._environment, DEVNULL, gettempdir())
            return self._server

    def stop(self) -> None:
        """Tell every running notebook to end, and start no more."""
        with self._lock:
            self.stopping.set()
            if self._server:
                self._server.close()  # A thread may be waiting for it to finish its imports.


def all_errors(notebook: Notebook, reason: str) -> Verdicts:
    return dict.fromkeys(notebook.exercises or [""], (ERROR, reason))


def run_notebook(notebook: Notebook, limits: Limits, starter: Starter) -> tuple[Verdicts, bool]:
    """Return the notebook's verdicts, and whether another run would give the same ones."""
    cells = {n: cell for n, cell in enumerate(notebook.code, 1) if not only_shows(cell)}
    job = Job(cells, list(notebook.exercises))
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
    with TemporaryDirectory(prefix="batchlab-", ignore_cleanup_errors=True) as folder:
        Path(folder, JOB).write_bytes(pickle.dumps(job))
        try:
            with Path(folder, PROGRESS).open("w+b", 0) as reports, starter.process(folder) as child:
                return _watch(child, reports, limits, starter.stopping)
        except ServerDied:
            return Progress(), "Python ended as it started. `batchlab doctor` may say why"
        except (OSError, psutil.Error) as error:
            return Progress(), str(error)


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
