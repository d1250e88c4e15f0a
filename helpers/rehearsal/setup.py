"""Turning a Python process into one of a rehearsal's, and reporting how its code ends."""

import builtins
import contextlib
import multiprocessing.process
import os
import pickle
import pkgutil
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, NoReturn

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
from helpers.usercode import launchers, ownership
from helpers.usercode.patching import Patches, caller_of_patch
from helpers.workers.rank import failures

_OUR_PACKAGE = sys.modules["helpers"]
_patches = Patches()  # Never closed: the process ends with the rehearsal.
_training: Training = None  # type: ignore[assignment]
_first_step: first_step.FirstStep
_group: group.Group


def watch(plan: events.Plan) -> None:
    """Turn on pretend CUDA and the watchers. The fork server does this once, for all its runs."""
    global _training, _group, _first_step
    _training = Training(plan)
    _group, _first_step = group.Group(_training), first_step.FirstStep(_training)
    # Count the GPUs while none is visible. CUDA remembers the answer, even if the script then sets
    # CUDA_VISIBLE_DEVICES itself.
    torch.cuda.is_available()
    _group.install(_patches)  # First, so that pretend CUDA's `init_process_group` calls ours.
    _patches.enter_context(cpu_as_cuda(plan.devices))
    _first_step.install(_patches)
    placement.watch_placement(_patches)
    placement.HostTensors(_training).install(_patches)
    gradients.Gradients(_training).install(_patches)
    loaders.Loaders(_training, _first_step).install(_patches)
    models.Models(_training, _first_step).install(_patches)
    lightning.adapt_lightning(_training, _patches)
    optimizers.Optimizers(_training).install(_patches)
    randomness.StepDraws(_training).install(_patches)


def set_up(plan: events.Plan) -> None:
    """Make this process part of one run: watched, guarded, and ended with the caller."""
    if _training is None:
        watch(plan)
    if plan.devices != _training.plan.devices:  # The later answers hide the fork server's.
        _patches.enter_context(virtual_devices(plan.devices))
        pretend_answers(plan.devices, _patches)
    if plan.devices == 1 and plan.stop_after:
        _patches.wrap(torch.nn.DataParallel, "__init__", _on_every_device)
    _training.plan = plan
    _first_step.start()
    saves = checkpoints.Checkpoints(_training)
    guard_process(plan.scratch, plan.landlock, _training.notice, saves.note_use)
    launchers.pass_local_rank(partial(_training.notice, "local_rank"), _patches)
    launchers.answer_as_srun(plan.devices, partial(_training.notice, "srun"), _patches)
    launchers.pretend_terminal(_patches)
    _patches.wrap(builtins, "__import__", _import_users_helpers)

    spawning = import_module("torch.multiprocessing.spawn")  # A function shadows its name.
    _patches.wrap(spawning, "start_processes", _start_processes, torch.multiprocessing)
    _patches.wrap(multiprocessing.process.BaseProcess, "run", _run_child)
    sys.excepthook = lambda _kind, error, _stack: _training.end(_describe(error))
    threading.Thread(target=_end_with_the_caller, args=[plan], daemon=True).start()


def _on_every_device(
    stock: Any,
    wrapper: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
) -> None:
    """For the comparison there is one device, whichever GPUs the script gives DataParallel."""
    stock(wrapper, module, dim=dim)


def _import_users_helpers(stock: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Our package is imported already. A script that has a `helpers` of its own must get that."""
    is_ours = name.partition(".")[0] == "helpers" and sys.modules.get("helpers") is _OUR_PACKAGE
    if is_ours and ownership.is_users(caller_of_patch().f_code.co_filename):
        ours = Path(ownership.HELPERS).resolve().parent
        folders = (folder for entry in sys.path if (folder := Path(entry).resolve()) != ours)
        if found := next(
            (f for f in folders if [*f.glob("helpers.py"), *f.glob("helpers/*.py")]), None
        ):
            for file in found.glob("helpers/*"):
                sys.modules.pop(f"helpers.{file.stem}", None)
            # By hand, since a folder with no `__init__.py` would lose to our package on any path.
            spec = PathFinder.find_spec("helpers", [str(found)])
            assert spec
            sys.modules["helpers"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["helpers"])  # type: ignore[union-attr]
    return stock(name, *args, **kwargs)


def _end_with_the_caller(plan: events.Plan) -> None:
    """The caller kills what it has started. This is for when it is killed itself."""
    while plan.is_running():
        time.sleep(0.2)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(1)


def run_script() -> NoReturn:
    """Run `sys.argv[1:]` as Python would. `set_up` has run already."""
    del sys.argv[0]
    module = _training.plan.module
    sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.realpath(sys.argv[0])))
    # We may have imported `datasets`, say, where the script means its own `datasets.py`.
    own = {found.name for found in pkgutil.iter_modules(sys.path[:1])}
    own -= {"helpers", *sys.stdlib_module_names}
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]
    if module:
        _run_to_the_end(partial(runpy.run_module, module, run_name="__main__", alter_sys=True))
    _run_to_the_end(partial(runpy.run_path, sys.argv[0], run_name="__main__"))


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


def _run_to_the_end(call: Callable[[], Any]) -> NoReturn:
    _run_child(call)
    _training.end(events.Finished())


def _run_child(call: Callable[..., Any], *args: Any) -> None:
    """Run a process's main function. Only a process that is no rank goes on to exit."""
    try:
        call(*args)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            _training.end(_describe(error))
    if _group.is_rank():
        _group.announce_return()
        _training.end(events.Finished())


def _start_processes(
    stock: Any, fn: Any, args: Any = (), nprocs: int = 1, *a: Any, **k: Any
) -> Any:
    if not _group.is_rank():
        _training.send(events.Spawning(nprocs))
    return stock(partial(_run_child, fn), args, nprocs, *a, **k)


def _describe(error: BaseException) -> events.Crashed:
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
