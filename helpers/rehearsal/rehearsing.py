"""`rehearse`: choosing how to start the target, and running it."""

import math
import os
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from helpers.guards import kernel, real_files
from helpers.rehearsal import events
from helpers.rehearsal.comparisons.runs import compare
from helpers.rehearsal.job import Job
from helpers.rehearsal.report import Rehearsal, write_report
from helpers.rehearsal.run import Run
from helpers.usercode.machine import free_memory
from helpers.usercode.scripts import find_module, find_script
from helpers.workers import rank, torchrun
from helpers.workers.launcher import MOST_RANKS
from helpers.workers.startup import start_method

# Before it has any model. A fork shares the libraries' pages with the other ranks.
_BYTES_OF_A_RANK = {"fork": 120 * 2**20, "spawn": 400 * 2**20}


def rehearse(
    target: str | os.PathLike[str] | Callable[..., object],
    *args: object,
    devices: int = 2,
    steps: int = 6,
    timeout: float | None = 600,
    module: bool = False,
    resume_with: str | None = None,
    resume_devices: int | None = None,
) -> Rehearsal:
    """Run training code that was written for GPUs on CPU ranks, and hold it against one device.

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
        resume_with: The arguments that make it resume, such as "--resume {}". `{}` stands for the
            file or folder that it has saved.
        resume_devices: The number of GPUs to resume on, if that is not `devices`.
    """
    _check_arguments(devices, steps, timeout, resume_devices)
    flags = _split_flags(resume_with)
    deadline = time.monotonic() + (timeout or math.inf)
    folders = [os.getcwd(), *(os.fspath(a) for a in args if isinstance(a, str | Path))]
    if callable(target):
        name, call = getattr(target, "__name__", "a function"), (target, *args)
    elif not isinstance(target, str | os.PathLike):
        raise TypeError(
            f"rehearse needs a script's path or a function, not a {type(target).__name__}. "
            "Write rehearse(train, x), not rehearse(train(x))."
        )
    else:
        script = find_module(str(target)) if module else find_script(target)
        name, call = str(target) if module else script.name, (str(script), *map(str, args))
        folders += [str(script.parent), *(word.partition("=")[2] for word in call)]
    stamps = {} if kernel.has_landlock() else real_files.stamp_files(folders)

    basics = int(devices), int(steps), os.getpid(), kernel.has_landlock(), name if module else None
    plan = events.Plan(Path(), *basics, probe=events.Probe(), resumes_by_flag=bool(flags))
    with Job(call, deadline) as job:
        run = job.run(plan, as_torchrun=False) if callable(target) else _run_script(job, plan)
        if cuts := _cuts_to_leave_out(run):
            uncut = job.run(replace(plan, **cuts), run.as_torchrun)
            run = run if uncut.stopped_early else uncut
        compared = compare(job, run, flags, int(resume_devices or devices))
    return write_report(name, run, compared, real_files.changed_files(stamps))


def _run_script(job: Job, plan: events.Plan) -> Run:
    """Start it as torchrun would, or as one process. If it fails so, try the other way.

    Its text only decides which way is tried first.
    """
    text = Path(job.call[0]).read_bytes()
    starts_itself = re.search(rb"spawn\(|\bProcess\(|\bDataParallel\(", text)
    first = job.run(plan, as_torchrun=not starts_itself or b"local_rank" in text.lower())
    if _was_started_rightly(first):
        return first
    second = job.run(plan, not first.as_torchrun)
    ranks, alone = (first, second) if first.as_torchrun else (second, first)
    return alone if ranks.wrong_start or alone.uses_several_devices() else ranks


def _was_started_rightly(run: Run) -> bool:
    if not run.as_torchrun:
        return run.uses_several_devices() or bool(run.stopped_early)
    # Copies of a script for one process can trip each other up, as when both make a folder.
    tripped = 0 < len(run.of(events.Crashed)) < run.plan.devices and not run.joined()
    return not (run.wrong_start or tripped)


def _cuts_to_leave_out(run: Run) -> dict[str, Any]:
    """Return the changes to the plan, if the script may have crashed only because of a cut."""
    if not (found := run.crash()):
        return {}
    log, crash = found
    ends = [e for e in log.entries if isinstance(e, events.Backward) or getattr(e, "cut", False)]
    if not ends or not isinstance(ends[-1], events.EpochEnded):
        return {}
    if all(batch.epoch != ends[-1].number for batch in log.trained_batches()):
        return {"cut_validation": False}
    # An uncut epoch does not end within the steps. It would hide any crash, so take only these.
    counted = crash.ran_out or crash.kind == "AssertionError" or "zip() argument" in crash.text
    return {"cut_training": False, "cut_validation": False} if counted else {}


def _check_arguments(
    devices: int, steps: int, timeout: float | None, resume_devices: int | None
) -> None:
    counts = [("devices", devices, MOST_RANKS), ("steps", steps, 10_000)]
    counts += [] if resume_devices is None else [("resume_devices", resume_devices, MOST_RANKS)]
    for name, value, most in counts:
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        if not (is_whole and 1 <= value <= most):
            raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if rank.number is not None or torchrun.is_active():
        raise RuntimeError("rehearse starts its own ranks. Call it outside launch and torchrun.")
    each, ranks = _BYTES_OF_A_RANK[start_method("gloo")], max(devices, resume_devices or 0)
    if ranks * each > (free := free_memory()):
        raise ValueError(
            f"{ranks} ranks need at least {ranks * each / 2**30:.1f} GiB, and {free / 2**30:.1f} "
            f"GiB is free. Rehearse with at most {free // each} devices: most faults show on 2."
        )


def _split_flags(resume_with: object) -> list[str]:
    if resume_with is None:
        return []
    if not isinstance(resume_with, str) or not resume_with.strip():
        raise ValueError(f'resume_with must be text such as "--resume {{}}", not {resume_with!r}')
    return shlex.split(resume_with.replace("\\", "\\\\"))  # A backslash is part of a Windows path.
