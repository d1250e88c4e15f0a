"""A spawned gloo rank that serves one launch after another, with a reset after each."""

import atexit
import contextvars
import dataclasses
import faulthandler
import gc
import importlib.machinery
import io
import os
import sys
import threading
import time
import traceback
import types
import warnings
import weakref
from collections.abc import Callable
from multiprocessing import resource_tracker
from typing import NoReturn

import numpy.random
import psutil
import torch
import torch.distributed as dist

from helpers.processes.trees import has_children
from helpers.workers.messages import ResetDone, Returned
from helpers.workers.pipes import END_OF_RAW_OUTPUT
from helpers.workers.rank.main import Listener, run_job
from helpers.workers.rank.reuse.heap import HeapSnapshot
from helpers.workers.rank.reuse.settings import python_settings
from helpers.workers.rank.reuse.torch_settings import torch_settings
from helpers.workers.rank.warm_up import warm_up
from helpers.workers.startup import import_all

# A rank is replaced after a launch that is the first to import a part of PyTorch, or a module that
# C code then holds on to. Ordinary training code imports these, so a warm rank starts with them.
COMMON_MODULES = (
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.checkpoint",
    "torch.distributed.optim",
    "torch.utils.serialization",
    "torch._subclasses.schema_check_mode",
    "numpy.ma",
    "wrapt",  # The guards import it, and with them `helpers.memory`.
)
MOST_GROWTH = 256 * 2**20  # Bytes. An idle rank must not sit on the memory of a large launch.
_SECONDS_FOR_QUEUES = 2  # The thread of a queue that was left open never ends.
_CAN_CARRY_STATE = (types.FunctionType, types.ModuleType, type, torch.Tensor, io.IOBase)
_TIDYING_MODULES = (None, "weakref", "_weakrefset", "logging")


def run(inbox: int, outbox: int, libraries: tuple[str, ...]) -> NoReturn:
    """Serve launches until the caller ends this process, with a reset after each."""
    try:
        _serve(inbox, outbox, libraries)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)


def _serve(inbox: int, outbox: int, libraries: tuple[str, ...]) -> None:
    import_all([*COMMON_MODULES, *libraries])
    torch.seed()
    numpy.random.seed()  # The first seeding changes the generator's object, and not just its state.
    warm_up(backward=True)
    os.chdir(sys.prefix)  # Windows cannot delete or rename a folder that an idle rank is in.
    raw_output = os.dup(2)  # The user's code may point descriptor 2 elsewhere.
    listener = Listener(inbox, outbox)
    restore = _record_baseline(listener)
    listener.start()
    gc.freeze()
    while True:
        _serve_launch(listener, raw_output)
        listener.orders.get()  # `Reset`, which comes once every rank has returned.
        listener.caller.send(ResetDone(contextvars.copy_context().run(restore)))


def _record_baseline(listener: Listener) -> Callable[[], str]:
    """Return the function that resets this rank. A rank that has no baseline serves one launch."""
    try:
        return Baseline(leave_out=[listener, listener.orders]).restore
    except Exception as error:  # It reads many private names, and any of them may have gone.
        gc.enable()
        problem = f"recording its state failed with {error!r}"
        return lambda: problem


def _serve_launch(listener: Listener, raw_output: int) -> None:
    # NumPy and `decimal` keep their options in context variables, which end with this context.
    outcome = contextvars.copy_context().run(run_job, listener)
    if isinstance(outcome, Returned):
        outcome = dataclasses.replace(outcome, reusable=_nothing_is_left_running())
        os.write(raw_output, END_OF_RAW_OUTPUT.encode())
    listener.caller.send(outcome)


def _nothing_is_left_running() -> bool:
    """Stop what `multiprocessing` has left, and say whether this process is then alone again.

    Only the end of this process stops the other threads and children that a launch has left.
    """
    # A DataLoader closes its queues, but does not wait for their threads.
    deadline = time.monotonic() + _SECONDS_FOR_QUEUES
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(deadline - time.monotonic())
    if len(sys._current_frames()) > 2:  # Two threads are ours: this one, and the listener.
        return False
    # This must come after the threads. One that frees a lock would start the tracker again.
    try:
        _stop_resource_tracker()
    except (OSError, psutil.Error):  # The launch has collected that child, or ignores SIGCHLD.
        return False
    return not has_children()


def _stop_resource_tracker() -> None:
    """End the child that `multiprocessing` starts beside DataLoader workers, except on Windows."""
    # It would live as long as we do, and so cost us the rank. The next launch can start another.
    tracker = vars(resource_tracker._resource_tracker)
    if pid := tracker.get("_pid"):
        psutil.Process(pid).kill()  # Its own way to stop would wait for any worker that is left.
        os.waitpid(pid, 0)
        os.close(tracker["_fd"])
        tracker.update(_pid=None, _fd=None)


class Baseline:
    """Records this process's state when it is made. `restore` goes back to that state."""

    def __init__(self, leave_out: list[object]) -> None:
        """`leave_out` are objects that another thread of ours changes."""
        self._process = psutil.Process()
        self._settings = [*python_settings(), *torch_settings()]
        self._values = [setting.read() for setting in self._settings]
        self._modules = dict(sys.modules)
        gc.disable()  # It would otherwise scan the whole heap many times, as the snapshot grows.
        gc.unfreeze()
        self._heap = HeapSnapshot(leave_out=[self, *leave_out])
        # The garbage collector now skips all of that, and so lists only what launches make.
        gc.freeze()
        gc.enable()
        self._memory = self._process.memory_info().rss

    def restore(self) -> str:
        """Go back to the baseline. Say why this rank cannot be used again, or else return ""."""
        try:
            return self._restore()
        except Exception as error:  # The launch may have broken anything.
            return f"resetting it failed with {error!r}"

    def _restore(self) -> str:
        if module := self._module_that_cannot_be_unloaded():
            return f"it imported {module}"
        if dist.is_initialized():
            dist.destroy_process_group()
        torch.seed()  # Of every device. The launch's own set-up seeds only the CPU.
        atexit._clear()
        faulthandler.cancel_dump_traceback_later()
        gc.collect()
        self._put_settings_back()
        finalizers_left = any(map(_has_finalizer, gc.get_objects()))
        if problem := self._first_changed_setting(only_in_python=True) or self._heap.roll_back():
            return problem
        gc.collect()
        if finalizers_left and (problem := self._heap.roll_back()):  # They have only now run.
            return problem
        if problem := self._first_changed_setting():
            return problem
        warnings._filters_mutated()  # type: ignore[attr-defined]  # C caches what they decided.
        return self._object_held_by_c() or self._memory_kept()

    def _module_that_cannot_be_unloaded(self) -> str:
        """Name a newly imported module whose effects cannot be undone, or return ""."""
        # Dropping a module undoes its Python. It cannot undo C code, or what PyTorch told C++.
        for name, module in list(sys.modules.items()):
            if name not in self._modules:
                loader = getattr(module, "__dict__", {}).get("__loader__")
                compiled = isinstance(loader, importlib.machinery.ExtensionFileLoader)
                if compiled or name in sys.builtin_module_names or name.startswith("torch."):
                    return name
        return ""

    def _put_settings_back(self) -> None:
        for setting, value in zip(self._settings, self._values, strict=True):
            if setting.write and setting.read() != value:
                setting.write(value)

    def _first_changed_setting(self, only_in_python: bool = False) -> str:
        for setting, value in zip(self._settings, self._values, strict=True):
            if (setting.in_python or not only_in_python) and setting.read() != value:
                return f"it changed {setting.name}"
        return ""

    def _object_held_by_c(self) -> str:
        """Describe an object of the launch that is still alive, or return ""."""
        # No Python object from before points to a new one any more. So C holds any that lives.
        for obj in gc.get_objects():
            if issubclass(type(obj), _CAN_CARRY_STATE):
                return f"C code still holds a {type(obj).__name__} ({getattr(obj, '__name__', '')})"
        return ""

    def _memory_kept(self) -> str:
        growth = self._process.memory_info().rss - self._memory
        return f"it holds {growth // 2**20} MiB more than at first" if growth > MOST_GROWTH else ""


def _has_finalizer(obj: object) -> bool:
    """Whether freeing `obj` runs Python code, other than a weak container's own tidying."""
    if issubclass(type(obj), weakref.ref):
        callback = vars(weakref.ref)["__callback__"].__get__(obj)
        return getattr(callback, "__module__", None) not in _TIDYING_MODULES
    if type(obj) is types.GeneratorType:
        return obj.gi_suspended  # It may be inside a `try` with a `finally`.
    if type(obj) is weakref.finalize:
        return True
    return type(getattr(type(obj), "__del__", 0)) is types.FunctionType
