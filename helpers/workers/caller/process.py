"""The caller's handle on one spawned rank, which is a new Python process."""

import subprocess
import time

import psutil

from helpers.processes.starting import start_python, with_our_path
from helpers.processes.trees import is_alive, kill_tree
from helpers.processes.watchdog import end_with_this_process
from helpers.workers.caller.connection import RankConnection, close_all
from helpers.workers.startup import startup_environment

# Windows passes on only the three standard streams. So the rank first moves stdin and stdout out
# of the way, to carry messages, and points its descriptor 1 at stderr, for raw output.
_MOVE_PIPES = (
    "pipes = os.dup(0), os.dup(1); os.dup2(os.open(os.devnull, os.O_RDONLY), 0); os.dup2(2, 1); "
)
_WARM = "from helpers.workers.rank import warm; warm.run(*pipes, {libraries!r})"
_USED_ONCE = (
    "from helpers.workers.rank import main, shutdown; "
    "shutdown.forget_library_exit_handlers(); gc.enable(); main.run(*pipes)"
)


class RankProcess:
    """Starts one rank. A `warm` one serves many launches, and first imports `libraries`."""

    def __init__(self, rank: int, warm: bool, libraries: tuple[str, ...] = ()) -> None:
        self.rank = rank
        self.settings = startup_environment()
        self.libraries = libraries
        self.idle_since = time.monotonic()
        program = _WARM.format(libraries=libraries) if warm else _USED_ONCE
        pipe = subprocess.PIPE
        arguments = with_our_path(_MOVE_PIPES + program)
        self._process = start_python(arguments, stdin=pipe, stdout=pipe, stderr=pipe)
        self.pid = self._process.pid
        end_with_this_process(self.pid)
        stdin, stdout, stderr = self._process.stdin, self._process.stdout, self._process.stderr
        assert stdin and stdout and stderr
        self.connection = RankConnection(stdin, stdout, stderr)

    def exit_code(self) -> int | None:
        return self._process.poll()

    def is_alive(self) -> bool:
        """Return whether the process still runs."""
        # A killed process has no exit code until its last thread is gone, but is a zombie.
        return self.exit_code() is None and is_alive(psutil.Process(self.pid))

    def wait(self) -> None:
        self._process.wait()


def stop_all(processes: list[RankProcess]) -> None:
    for process in processes:
        kill_tree(process.pid, only_its_group=True)
    for process in processes:
        process.wait()
    close_all(process.connection for process in processes)
