"""The state of the interpreter and of the process that lives in C, where `heap` cannot see it."""

import _signal  # type: ignore[import-not-found]
import csv
import ctypes
import gc
import locale
import os
import signal
import socket
import sys
import threading
import time
import tracemalloc
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil

_variables_written: set[str | bytes] = set()
_libraries_loaded: list[str] = []
_warnings_from_cpp: list[str] = []


@dataclass(frozen=True)
class Setting:
    """One piece of state, with how to read it and, if possible, how to write it back.

    If a launch changes one that has no `write`, the rank is replaced.
    """

    name: str
    read: Callable[[], object]
    write: Callable[[Any], object] | None = None
    in_python: bool = False  # Then the rollback would erase the evidence, so it is read before.


def python_settings() -> list[Setting]:
    """Start watching what has to be watched, and list the settings."""
    return [
        _environment(),
        _cpp_warnings(),
        _c_libraries(),
        Setting("the directory", os.getcwd, os.chdir),
        Setting("the umask", _umask, os.umask),
        Setting("the recursion limit", sys.getrecursionlimit, sys.setrecursionlimit),
        Setting("the switch interval", sys.getswitchinterval),
        Setting("the trace function", sys.gettrace, sys.settrace),
        Setting("the profile function", sys.getprofile, sys.setprofile),
        Setting("the limit on digits", sys.get_int_max_str_digits, sys.set_int_max_str_digits),
        Setting("asyncio's hooks", sys.get_asyncgen_hooks),
        Setting("the garbage collector", gc.isenabled, lambda _: gc.enable()),
        Setting("the collector's options", lambda: (gc.get_threshold(), gc.get_debug())),
        Setting("tracemalloc", tracemalloc.is_tracing, lambda _: tracemalloc.stop()),
        Setting("the stack size of threads", threading.stack_size),
        Setting("the sockets' timeout", socket.getdefaulttimeout, socket.setdefaulttimeout),
        Setting("the locale", partial(locale.setlocale, locale.LC_ALL)),
        Setting("the time zone", lambda: time.strftime("%Z %z", time.localtime(0))),
        Setting("csv's field size", csv.field_size_limit, csv.field_size_limit),
        Setting("NumPy's error handling", np.geterr, lambda modes: np.seterr(**modes)),
        Setting("the standard streams", _standard_streams),
        Setting("the priority", lambda: psutil.Process().nice()),
        Setting("a signal handler", _signal_handlers, _set_signal_handlers),
        *(_posix_settings() if os.name == "posix" else _windows_settings()),
    ]


def _posix_settings() -> list[Setting]:
    import resource

    limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    timers = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
    return [
        # A process group that something still holds shows here, since its sockets stay open.
        Setting("the number of open files and sockets", lambda: psutil.Process().num_fds()),
        Setting("a resource limit", lambda: [resource.getrlimit(limit) for limit in limits]),
        Setting("a timer", lambda: [signal.getitimer(timer) for timer in timers]),
        Setting("the signal mask", lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        Setting("the cores in use", _cores),
    ]


def _windows_settings() -> list[Setting]:
    def sockets() -> int:
        # The method of a `psutil.Process` that does this has different names in psutil 5 and 6.
        return sum(socket.pid == os.getpid() for socket in psutil.net_connections())

    return [Setting("the number of open sockets", sockets), Setting("the cores in use", _cores)]


def _signal_handlers() -> dict[int, object]:
    # `signal.getsignal` is the same, but is slow, as it turns each result into an enum.
    return {number: _signal.getsignal(number) for number in _signal.valid_signals()}


def _set_signal_handlers(handlers: dict[int, object]) -> None:
    for number, handler in handlers.items():
        if _signal.getsignal(number) != handler:
            _signal.signal(number, handler)


def _cores() -> list[int]:
    return getattr(psutil.Process(), "cpu_affinity", list)()  # macOS has no such setting.


def _umask() -> int:
    os.umask(mask := os.umask(0o077))  # It can only be read by setting it.
    return mask


def _standard_streams() -> list[object]:
    """Say whether each stream is closed, and which file its descriptor leads to."""
    streams = enumerate([sys.__stdin__, sys.__stdout__, sys.__stderr__])
    return [(stream and stream.closed, os.fstat(number).st_ino) for number, stream in streams]


def _environment() -> Setting:
    """Return a setting that undoes a launch's changes to environment variables."""
    # `os.environ` is only a copy. The real variables are written by `putenv` and `unsetenv`.
    stock_put, stock_unset, original = os.putenv, os.unsetenv, dict(os.environ)

    def putenv(name: str | bytes, value: str | bytes) -> None:
        stock_put(name, value)
        _variables_written.add(name)

    def unsetenv(name: str | bytes) -> None:
        stock_unset(name)
        _variables_written.add(name)

    def undo(_: object) -> None:
        while _variables_written:
            name = os.fsdecode(_variables_written.pop())
            if name in original:
                stock_put(name, original[name])
            else:
                stock_unset(name)

    vars(os).update(putenv=putenv, unsetenv=unsetenv)
    return Setting("the environment", lambda: len(_variables_written), undo)


def _c_libraries() -> Setting:
    """Return a setting that changes when a library is loaded with `ctypes`."""
    # Code that is called through `ctypes` can change anything.
    stock = ctypes.CDLL.__init__

    def load(library: ctypes.CDLL, name: str | None, *args: Any, **kwargs: Any) -> None:
        stock(library, name, *args, **kwargs)
        if "nvml" not in str(name) and "nvidia-ml" not in str(name):  # It only counts the GPUs.
            _libraries_loaded.append(str(name))

    ctypes.CDLL.__init__ = load  # type: ignore[assignment, method-assign]
    return Setting("the loaded C libraries", _libraries_loaded.copy, in_python=True)


def _cpp_warnings() -> Setting:
    """Return a setting that changes when PyTorch's C++ gives a warning."""
    # PyTorch's C++ gives many warnings once per process. A used rank would leave those out.
    stock = warnings._showwarnmsg  # type: ignore[attr-defined]

    def show(warning: warnings.WarningMessage) -> None:
        if "Triggered internally at" in str(warning.message):
            _warnings_from_cpp.append(str(warning.message))
        stock(warning)

    warnings._showwarnmsg = show  # type: ignore[attr-defined]
    return Setting("the record of warnings given once", _warnings_from_cpp.copy, in_python=True)
