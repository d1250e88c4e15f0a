"""A rank's state before its first launch, and the way back to it."""

import atexit
import faulthandler
import gc
import importlib.machinery
import io
import sys
import types
import warnings
import weakref
from typing import Any

import psutil
import torch
import torch.distributed as dist

from helpers.workers.rank.reuse import python_state, torch_state
from helpers.workers.rank.reuse.heap import HeapSnapshot

MOST_GROWTH = 256 * 2**20  # Bytes. An idle rank must not sit on the memory of a large launch.
_CAN_CARRY_STATE = (types.FunctionType, types.ModuleType, type, torch.Tensor, io.IOBase)
_TIDYING_MODULES = (None, "weakref", "_weakrefset", "logging")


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


class Baseline:
    """Records this process's state when it is made. `restore` goes back to that state."""

    def __init__(self, leave_out: list[Any]) -> None:
        """`leave_out` are objects that another thread of ours changes."""
        self._process = psutil.Process()
        self._settings = [*python_state.settings(), *torch_state.settings()]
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
