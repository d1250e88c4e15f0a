"""The fork server (Linux): a process that has imported PyTorch and has no second thread.

A fork of the kernel would hang after the kernel's first large matmul, and a spawned rank takes
seconds to import PyTorch. A fork of this process does neither.
"""

import contextlib
import os
import resource
import shutil
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from helpers.processes.trees import kill_tree
from helpers.workers import startup
from helpers.workers.rank import main, shutdown
from helpers.workers.rank.warm_up import warm_up


def serve() -> NoReturn:
    """Serve one launch after another, until the caller closes the socket on descriptor 0."""
    warm_up(backward=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A rank that crashes leaves no core file.
    requests = socket.socket(fileno=os.dup(0))
    with contextlib.suppress(OSError):
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as session:
                _serve_launch(session, requests)
    os._exit(0)


def serve_in_fork(requests: int, log: int) -> NoReturn:
    """Serve in a process that the caller has just forked, with none of the caller's files."""
    try:
        os.setsid()
        for old, new in ((requests, 0), (log, 1), (log, 2)):
            os.dup2(old, new)
        # Inherited objects still hold these numbers, and could close a new file that got one.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor > 2 and descriptor != nowhere:
                os.dup2(nowhere, descriptor, inheritable=False)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve_launch(session: socket.socket, requests: socket.socket) -> None:
    """Fork one launch's ranks, report their exit codes, and kill them when the session closes."""
    pids: list[int] = []
    scratch = None
    with Connection(os.dup(session.fileno())) as caller:
        try:
            world_size, scratch, libraries = caller.recv()
            if libraries:
                startup.import_all(libraries)
                shutdown.forget_library_exit_handlers()
            for _ in range(world_size):
                if len(pipes := socket.recv_fds(session, 1, 3)[1]) < 3:
                    return
                if (pid := os.fork()) == 0:
                    for inherited in (caller, session, requests):
                        inherited.close()
                    _become_rank(*pipes)
                with contextlib.suppress(ProcessLookupError):
                    os.setpgid(pid, pid)  # One signal then also reaches its DataLoader workers.
                pids.append(pid)
                for pipe in pipes:
                    os.close(pipe)
            caller.send(pids)
            while True:
                caller.send(_exit_code(pids[caller.recv()]))
        except (EOFError, OSError):
            pass  # The caller has gone.
        finally:
            for pid in pids:
                kill_tree(pid, only_its_group=True)
            for pid in pids:
                os.waitpid(pid, 0)
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)


def _exit_code(pid: int) -> int | None:
    """Return a child's exit code, or minus its signal's number. None while it runs."""
    # Leave the child unreaped, so that no other process can get its pid before the kill.
    if (status := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)) is None:
        return None
    return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status


def _become_rank(inbox: int, outbox: int, raw: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        nowhere = os.open(os.devnull, os.O_RDONLY)
        for old, new in ((nowhere, 0), (raw, 1), (raw, 2)):
            os.dup2(old, new)
        os.close(nowhere)
        os.close(raw)
        os.set_inheritable(inbox, False)
        os.set_inheritable(outbox, False)
        main.run(inbox, outbox)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
