"""Turning a Python process into one of a rehearsal's, and reporting how its code ends."""

import contextlib
import multiprocessing.process
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NoReturn

import psutil
import torch

from helpers.emulation.cpu_as_cuda import cpu_as_cuda
from helpers.emulation.cuda_answers import pretend_answers
from helpers.emulation.devices import virtual_devices
from helpers.findings.codes import name_place
from helpers.guards.guarding import explain_error, guard_process
from helpers.rehearsal import events
from helpers.rehearsal.watchers import (
    checkpoints,
    first_step,
    gradients,
    group,
    lightning,
    loaders,
    models,
    optimizers,
    placement,
    randomness,
)
from helpers.rehearsal.watchers.state import Training
from helpers.usercode import launchers, ownership, scripts
from helpers.usercode.patching import Stock
from helpers.workers import failures

# These belong to the whole process. `watch` sets them.
_training: Training = None  # type: ignore[assignment]
_first_step: first_step.FirstStep
_group: group.Group


def watch(plan: events.Plan) -> None:
    """Turn on pretend CUDA and the watchers. The fork server does this once, for all its runs."""
    global _training, _group, _first_step
    _training = Training(plan)
    # Count the GPUs while none is visible. CUDA remembers the answer, even if the script then sets
    # CUDA_VISIBLE_DEVICES itself.
    torch.cuda.is_available()
    _group = group.Group(_training)  # First, so that pretend CUDA's `init_process_group` calls it.
    _training.patches.enter_context(cpu_as_cuda(plan.devices))
    # Making a watcher puts its patches in place.
    _first_step = first_step.FirstStep(_training)
    placement.watch_placement(_training.patches)
    placement.HostTensors(_training)
    gradients.Gradients(_training, _first_step)
    loaders.Loaders(_training, _first_step)
    models.Models(_training, _first_step)
    lightning.adapt_lightning(_training)
    optimizers.Optimizers(_training)
    randomness.StepDraws(_training)


def is_watching() -> bool:
    return _training is not None


def set_up(plan: events.Plan) -> None:
    """Make this process part of one run: watched, guarded, and ended with the caller."""
    if not is_watching():
        watch(plan)
    patches = _training.patches
    if plan.devices != _training.plan.devices:  # The later answers hide the fork server's.
        patches.enter_context(virtual_devices(plan.devices))
        pretend_answers(plan.devices, patches)
    if plan.is_for_one_device:
        patches.wrap(torch.nn.DataParallel, "__init__", _without_device_ids)
    _training.plan = plan
    _first_step.start()
    saves = checkpoints.Checkpoints(_training)
    guard_process(plan.scratch, plan.landlock, _training.observe, saves.note_use)
    launchers.pass_local_rank(partial(_training.observe, "local_rank"), patches)
    launchers.answer_as_srun(plan.devices, partial(_training.observe, "srun"), patches)
    launchers.pretend_terminal(patches)
    scripts.prefer_users_helpers(patches)

    spawning = import_module("torch.multiprocessing.spawn")  # A function shadows its name.
    patches.wrap(spawning, "start_processes", _start_processes, torch.multiprocessing)
    patches.wrap(multiprocessing.process.BaseProcess, "run", _run_child)
    sys.excepthook = lambda _kind, error, _stack: _training.end(_describe_crash(error))
    threading.Thread(target=_end_with_the_caller, args=[plan], daemon=True).start()


def _without_device_ids(
    stock: Stock,
    wrapper: object,
    module: object,
    device_ids: object = None,
    output_device: object = None,
    dim: int = 0,
) -> None:
    """Make a DataParallel on the one device that there is, whichever GPUs the script names."""
    stock(wrapper, module, dim=dim)


def _end_with_the_caller(plan: events.Plan) -> None:
    """End this process and its children, if the caller is killed before it can do so."""
    while plan.is_running():
        time.sleep(0.2)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(1)


def run_script(command: list[str]) -> NoReturn:
    """Run a script with its arguments. `set_up` has run already."""
    _run_to_the_end(partial(scripts.run_as_main, command, _training.plan.module))


def run_function(plan: events.Plan, environment: dict[str, str], call: bytes) -> NoReturn:
    """Run a pickled call in a rank of `launch`."""
    os.environ.update(environment)
    del os.environ["ACCELERATE_USE_CPU"]  # `launch` sets it, but here there are pretend GPUs.
    output = open(plan.scratch / f"output-{os.environ['RANK']}", "w", 1, "utf-8")  # noqa: SIM115
    sys.stdout = sys.stderr = output
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    set_up(plan)
    torch.cuda.set_device(int(os.environ["RANK"]))  # As `launch` does under nccl.

    def unpickle_and_call() -> None:
        # Only now, so that a cell's `from torch.distributed import barrier` finds the patched one.
        function, args = pickle.loads(call)
        function(*args)

    _run_to_the_end(unpickle_and_call)


def _run_to_the_end(call: Callable[[], object]) -> NoReturn:
    _run_child(call)
    _training.end(events.Finished())


def _run_child(call: Callable[..., object], *args: object) -> None:
    """Run a process's main function. Only a process that is no rank goes on to exit."""
    try:
        call(*args)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            _training.end(_describe_crash(error))
    if _group.is_rank():
        _group.announce_return()
        _training.end(events.Finished())


def _start_processes(
    stock: Stock, fn: Stock, args: object = (), nprocs: int = 1, *a: object, **k: object
) -> object:
    if not _group.is_rank():
        _training.send(events.Spawning(nprocs))
    return stock(partial(_run_child, fn), args, nprocs, *a, **k)


def _describe_crash(error: BaseException) -> events.Crashed:
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if ownership.is_users(frame.filename)]
    if isinstance(error, SyntaxError) and error.filename:
        users.append(traceback.FrameSummary(error.filename, error.lineno, ""))
    return events.Crashed(
        kind=type(error).__name__,
        text=str(error),
        line=name_place((users[-1].filename, users[-1].lineno or 0)) if users else None,
        code=users[-1].line or "" if users else "",
        traceback=_format_traceback(error),
        lost_a_peer=failures.describe(error).lost_a_peer,
        ran_out=any(isinstance(e, StopIteration) for e in (error, error.__context__)),
        pending=_training.pending,
        caused_by_guard=explain_error(error),
    )


def _format_traceback(error: BaseException) -> str:
    """Leave out our own wrappers, which can stand between any two frames of the script."""
    ours = ownership.HELPERS, "<frozen runpy>"
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith(ours)
        # Each of our modes adds these two frames of PyTorch's.
        and "handle_torch_function" not in f"{frame.name} {frame.line}"
    ]
    return "".join(report.format()).rstrip()
