"""On Linux, answering a script's `mp.spawn` with forks that have imported its libraries already.

A spawned process is a new Python, which takes seconds to import PyTorch, in each of a rehearsal's
runs. Forking the script's own process would be quick, but would hide mistakes: a spawned rank does
not inherit what `main` has set, such as a seed. So the spares are forked before the script starts.
Each waits until `multiprocessing` wants a new Python, and then does what that Python would do.
"""

import multiprocessing.util
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn

from helpers.usercode.patching import Patches, Stock


def keep_spares(count: int, start_up: Callable[[], None]) -> None:
    """Fork `count` spares. One that is used calls `start_up` first, in place of `sitecustomize`."""
    owner, spares = os.getpid(), dict[int, Connection]()
    for _ in range(count):
        ours, theirs = Pipe()
        if not (pid := os.fork()):
            for connection in (ours, *spares.values()):
                connection.close()
            _wait_to_be_spawned(theirs, start_up)
        theirs.close()
        spares[pid] = ours

    def spawn(stock: Stock, python: bytes, arguments: list[str], descriptors: list[int]) -> int:
        # `popen_spawn_posix` calls this, and then treats the id as that of its own child.
        if not spares or os.getpid() != owner or arguments[-1] != "--multiprocessing-fork":
            return stock(python, arguments, descriptors)
        pid, connection = spares.popitem()
        with connection:
            connection.send((arguments[-2], descriptors, dict(os.environ), os.getcwd()))
            for descriptor in descriptors:
                send_handle(connection, descriptor, pid)
        return pid

    Patches().wrap(multiprocessing.util, "spawnv_passfds", spawn)


def _wait_to_be_spawned(script: Connection, start_up: Callable[[], None]) -> NoReturn:
    """Receive a new Python's program, pipes, environment and folder, and run that program."""
    import fcntl  # Windows has none.

    try:
        program, numbers, environment, folder = script.recv()
    except EOFError:
        os._exit(0)
    # The program knows its pipes by their numbers in the script's process. They arrive with other
    # numbers, so first move them out of the way of those.
    moved = []
    for _ in numbers:
        moved.append(fcntl.fcntl(arrived := recv_handle(script), fcntl.F_DUPFD, max(numbers) + 1))
        os.close(arrived)
    script.close()
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    start_up()
    sys.argv = ["-c", "--multiprocessing-fork"]
    try:
        exec(program, {})  # It calls `multiprocessing.spawn.spawn_main`, which ends in `sys.exit`.
    except SystemExit as ending:
        os._exit(ending.code if isinstance(ending.code, int) else bool(ending.code))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)
