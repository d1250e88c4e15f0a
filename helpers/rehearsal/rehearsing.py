"""`rehearse`: choosing how to start the target, and running it."""

import math
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from helpers.guards import kernel, real_files
from helpers.rehearsal import events
from helpers.rehearsal.following import Follower
from helpers.rehearsal.processes import Processes
from helpers.rehearsal.report import Rehearsal, write_report
from helpers.rehearsal.run import Run
from helpers.workers import pickling, rank, torchrun
from helpers.workers.launcher import MOST_RANKS


def rehearse(
    target: str | os.PathLike[str] | Callable[..., Any],
    *args: Any,
    devices: int = 2,
    steps: int = 6,
    timeout: float | None = 600,
    module: bool = False,
) -> Rehearsal:
    """Run training code that was written for GPUs on CPU ranks, and report on its batch.

    The code is not changed. Files that it writes go to a scratch folder, which is then removed.

    Args:
        target: A script's path, or a function. A script may expect `torchrun` or `srun`, start
            its own processes, or use `DataParallel`. A function is called in each rank, with the
            process group ready, as under `launch`.
        args: The script's command-line arguments, or the function's arguments.
        devices: The number of GPUs to pretend.
        steps: The optimizer steps to run. Epochs are cut short, so that these span two of them.
        timeout: Seconds after which to stop, and report what has been seen. None for no limit.
        module: Whether `target` is a module's dotted name, to be run as by `python -m`.
    """
    _check_arguments(devices, steps, timeout)
    deadline = time.monotonic() + (timeout or math.inf)
    folders = [os.getcwd(), *(os.fspath(a) for a in args if isinstance(a, str | Path))]
    call: bytes | list[str]
    if callable(target):
        name, call = getattr(target, "__name__", "a function"), pickling.pack_call(target, args)
    else:
        script = _find_module(str(target)) if module else _check_script(target)
        name, call = str(target) if module else script.name, [str(script), *map(str, args)]
        folders += [str(script.parent), *(word.partition("=")[2] for word in call)]
    stamps = {} if kernel.has_landlock() else real_files.stamp_files(folders)

    with ExitStack() as cleanup:
        job = _Job(call, int(devices), int(steps), deadline, name if module else None, cleanup)
        run = job.run(as_torchrun=False) if isinstance(call, bytes) else _run_script(job, call[0])
        if cuts := _cuts_to_leave_out(run):
            uncut = job.run(run.as_torchrun, **cuts)
            run = run if uncut.stopped_early else uncut
        resumed = None
        if (saved := run.snapshot()) and not (run.stopped_early or run.hang or run.crash()):
            resumed = job.run(run.as_torchrun, resume_from=saved.folder, **cuts)
    return write_report(name, run, resumed, real_files.changed_files(stamps))


@dataclass(frozen=True)
class _Job:
    target: bytes | list[str]  # A pickled call, or a command line.
    devices: int
    steps: int
    deadline: float
    module: str | None
    cleanup: ExitStack  # Removes the scratch folders. A resumed run needs that of the run before.

    def run(self, as_torchrun: bool, **options: Any) -> Run:
        scratch = Path(tempfile.mkdtemp(prefix="bl")).resolve()
        self.cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        basics = scratch, self.devices, self.steps, os.getpid(), kernel.has_landlock(), self.module
        processes = Processes(events.Plan(*basics, **options))
        follower = Follower(processes, as_torchrun)
        try:
            if isinstance(self.target, bytes):
                processes.start_function(self.target)
            else:
                processes.start_script(self.target, as_torchrun)
            follower.follow(self.deadline)
        except KeyboardInterrupt:
            follower.run.stopped_early = "an interrupt"
        finally:
            processes.stop()
        if (output := scratch / "output-0").exists():
            follower.run.output = output.read_text("utf-8", "replace")
        real_files.keep_downloads(scratch)
        return follower.run


def _run_script(job: _Job, script: str) -> Run:
    """Start it as torchrun would or as one process, and the other way if that did not suit it.

    Its text only decides which way is tried first.
    """
    text = Path(script).read_bytes()
    starts_itself = re.search(rb"spawn\(|\bProcess\(|\bDataParallel\(", text)
    first = job.run(as_torchrun=not starts_itself or b"local_rank" in text.lower())
    if _suited_it(first):
        return first
    second = job.run(not first.as_torchrun)
    ranks, alone = (first, second) if first.as_torchrun else (second, first)
    return alone if ranks.wrong_start or alone.uses_several_devices() else ranks


def _suited_it(run: Run) -> bool:
    if not run.as_torchrun:
        return run.uses_several_devices() or bool(run.stopped_early)
    # Copies of a script for one process can trip each other up, as when both make a folder.
    tripped = 0 < len(run.of(events.Crashed)) < run.plan.devices and not run.joined()
    return not (run.wrong_start or tripped)


def _cuts_to_leave_out(run: Run) -> dict[str, bool]:
    """A script that counts on an epoch's length may have crashed only because we cut it."""
    if not (found := run.crash()):
        return {}
    log, crash = found
    ends = [e for e in log.entries if isinstance(e, events.Backward) or getattr(e, "cut", False)]
    if not ends or isinstance(ends[-1], events.Backward):
        return {}
    if all(batch.epoch != ends[-1].number for batch in log.trained_batches()):
        return {"cut_validation": False}
    # An uncut epoch does not end within the steps. It would hide any crash, so take only these.
    counted = crash.ran_out or crash.kind == "AssertionError"
    return {"cut_training": False, "cut_validation": False} if counted else {}


def _check_arguments(devices: Any, steps: Any, timeout: Any) -> None:
    for name, value, most in (("devices", devices, MOST_RANKS), ("steps", steps, 10_000)):
        if (
            isinstance(value, bool)
            or not isinstance(value, Integral)
            or not 1 <= int(value) <= most
        ):
            raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if rank.number is not None or torchrun.is_active():
        raise RuntimeError("rehearse starts its own ranks. Call it outside launch and torchrun.")


def _find_module(name: str) -> Path:
    """Without importing it, since its package's code would then run outside the rehearsal."""
    for folder in (os.getcwd(), *sys.path):
        stem = os.path.join(folder, *name.split("."))
        for file in (Path(stem, "__main__.py"), Path(f"{stem}.py")):
            if file.is_file():
                return file.absolute()
    raise FileNotFoundError(
        f"there is no module {name!r}. Give its dotted name, such as package.train, and start in "
        "the folder that holds the package."
    )


def _check_script(target: Any) -> Path:
    if not isinstance(target, str | os.PathLike):
        raise TypeError(
            f"rehearse needs a script's path or a function, not a {type(target).__name__}. "
            "Write rehearse(train, x), not rehearse(train(x))."
        )
    script = Path(target).expanduser().absolute()
    if not script.is_file():
        raise FileNotFoundError(
            f"there is no script {os.fspath(target)!r}. Give the path of a Python file, without "
            "`python` or `torchrun`, and then each of its arguments separately."
        )
    if script.suffix in (".sh", ".ipynb", ".slurm", ".sbatch", ".bat"):
        raise ValueError(
            f"{script.name} is not a Python script. Give the .py file that does the training, or "
            "in a notebook, call rehearse on a function."
        )
    return script
