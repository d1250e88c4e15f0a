"""Starting a new Python that an interrupt does not reach, and whose process id is its own."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any


def start_python(
    arguments: Sequence[str], env: Mapping[str, str] | None = None, **options: Any
) -> "subprocess.Popen[Any]":
    """Start this Python with `arguments`, as the leader of a new process group.

    `options` go to `subprocess.Popen`. With -P, a user's `random.py` in the current folder is not
    imported in place of the standard library's.
    """
    python, environment = sys.executable, dict(os.environ if env is None else env)
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        # A venv's python.exe is only a launcher, which starts the real Python with another pid.
        # `multiprocessing.popen_spawn_win32` goes past it in the same way.
        python, environment["__PYVENV_LAUNCHER__"] = sys._base_executable, sys.executable
    return subprocess.Popen(
        [python, "-P", *arguments],
        env=environment,
        # An interrupt is the caller's to handle. Each system ignores the other's option.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        **options,
    )


def with_our_path(program: str) -> list[str]:
    """Return the arguments for a Python that runs `program`, and imports what this one would."""
    # The garbage collector is off, which makes importing PyTorch quicker. The program turns it on.
    start = "import gc, os, sys; gc.disable(); sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    return ["-u", "-c", start + program, *map(str, sys.path)]


def take_pipes() -> tuple[int, int]:
    """In a child: move stdin and stdout to new descriptors, for messages, and return those.

    The code that runs next then reads nothing from stdin, and what it prints goes to stderr.
    """
    pipes = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return pipes
