"""Ending our children when this process is killed, even if they can no longer run Python.

A child that notices its parent's death in a thread needs the GIL for that, and one long call in C
can hold it for hours. So a small process of its own watches. Its standard input is a pipe from
here, which the operating system closes however this process ends.
"""

import contextlib
import os
import subprocess
import sys
import threading

import psutil

from helpers.processes.starting import start_python, with_our_path
from helpers.processes.trees import is_alive, kill_tree

_SECONDS_TO_TIDY_UP = 2  # A child that can still run removes its files, and ends by itself.
_lock = threading.Lock()
_watchdogs: dict[int, "subprocess.Popen[bytes]"] = {}  # By our pid, as a fork needs its own.


def end_with_this_process(pid: int) -> None:
    """Have `pid` and its tree killed once this process has ended."""
    with _lock:
        watchdog = _watchdogs.get(os.getpid())
        if watchdog is None or watchdog.poll() is not None:
            watchdog = _watchdogs[os.getpid()] = start_python(
                with_our_path(f"from {__name__} import watch; watch()"),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=sys.prefix,  # Windows cannot delete a folder that a process is in.
                bufsize=0,
            )
        assert watchdog.stdin
        watchdog.stdin.write(b"%d\n" % pid)


def watch() -> None:
    """In the watchdog: read process ids until the pipe closes, and then kill those processes."""
    # A `psutil.Process` knows when it started, so a later process with the same pid is safe.
    watched: list[psutil.Process] = []
    for line in sys.stdin:
        with contextlib.suppress(psutil.NoSuchProcess):
            watched = [*filter(is_alive, watched), psutil.Process(int(line))]
    psutil.wait_procs(watched, _SECONDS_TO_TIDY_UP)
    for process in filter(is_alive, watched):
        kill_tree(process.pid)
