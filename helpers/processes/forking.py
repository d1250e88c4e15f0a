"""A fork server (Linux): a process that imports slow libraries once, and is forked for each job.

A new Python takes seconds to import PyTorch, and a fork of a notebook's kernel hangs once the
kernel has run a large matrix product. A fork of a clean process with no second thread does neither.

`ForkServer` and `Fork` are the caller's handles, and `serve` is the server's loop. Each fork has a
socket of its own to the caller, its "line". The system closes a line however the caller ends, and
the server then kills that fork. An interrupt can spoil only one line, and never the server.

`multiprocessing` has a fork server too, but only one for each program, with one environment, and
its forks outlive a caller that is killed.
"""

import contextlib
import os
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, NoReturn, TypeVar

import psutil

from helpers.processes.starting import start_python
from helpers.processes.trees import kill_tree

Request = TypeVar("Request")


class ServerDied(OSError):
    """The fork server has ended. Its output may say why."""


class ForkServer:
    """The caller's handle on a fork server. Any number of threads may use it."""

    def __init__(self, pid: int, requests: socket.socket) -> None:
        self.process, self._requests = psutil.Process(pid), requests

    @classmethod
    def start(
        cls,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        output: IO[bytes] | int,
        cwd: str | None = None,
    ) -> "ForkServer":
        """Start a Python with `arguments` that make it call `serve`, and return at once."""
        ours, theirs = socket.socketpair()
        with theirs:
            streams = {"stdin": theirs.fileno(), "stdout": output, "stderr": output}
            server = start_python(arguments, environment, cwd=cwd, **streams)
        server.returncode = 0  # psutil waits for it. `Popen` would warn that it still runs.
        return cls(server.pid, ours)

    @classmethod
    def from_this_process(cls, main: Callable[[], object], output: IO[bytes]) -> "ForkServer":
        """Fork this process, which must have no second thread. The fork's `main` calls `serve`."""
        ours, theirs = socket.socketpair()
        with theirs:
            if pid := os.fork():
                return cls(pid, ours)
            os.setsid()
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            _set_standard_streams([theirs.fileno(), output.fileno(), output.fileno()])
            # The server must hold none of the caller's files. They are replaced and not closed,
            # since inherited objects still hold their numbers, and could close a new file later.
            nowhere = os.open(os.devnull, os.O_RDWR)
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if descriptor > 2 and descriptor != nowhere:
                    os.dup2(nowhere, descriptor, inheritable=False)
            _run_and_exit(main)

    def fork(self, request: object, streams: Sequence[int | None] = (None, None, None)) -> "Fork":
        """Ask for a fork that runs `request`, and return without waiting for it.

        `streams` are the descriptors of its stdin, stdout and stderr. None is the null device.
        """
        line, theirs = Pipe()
        with theirs, open(os.devnull, "r+b", buffering=0) as nowhere:
            descriptors = [nowhere.fileno() if stream is None else stream for stream in streams]
            try:  # A Unix socket can carry open descriptors to another process.
                socket.send_fds(self._requests, [b"."], [theirs.fileno(), *descriptors])
                theirs.close()  # Or a large request would wait forever for a server that has died.
                line.send(request)
            except OSError as error:
                raise ServerDied from error
        return Fork(line)

    def is_alive(self) -> bool:
        """Return whether the server still runs."""
        # The server never writes to this socket, so it is readable only once the server is gone.
        return self._requests.fileno() != -1 and not wait([self._requests], timeout=0)

    def close(self) -> int | None:
        """Kill the server, and return its exit code. Its forks go on until each is closed."""
        self._requests.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        return self.process.wait()


class Fork:
    """The caller's handle on one fork. As a child of `start_python` does, it leads a process group.

    Keep the handle: when it is freed, the fork is killed. Until then no other process gets its id.
    """

    def __init__(self, line: Connection) -> None:
        self._line = line
        self._pid: int | None = None
        self._is_killed = False

    def has_started(self) -> bool:
        """Return whether `pid` would answer at once. Before that, the server is still importing."""
        return self._pid is not None or self._line.poll()

    @property
    def pid(self) -> int:
        """The fork's process id. This waits for the server, and may raise `ServerDied`."""
        if self._pid is None:
            try:
                self._pid = self._line.recv()
            except (EOFError, OSError) as error:
                raise ServerDied from error
        return self._pid

    def poll(self) -> int | None:
        """Return the exit code, as `Popen.poll` does. This may raise `ServerDied`."""
        if not (self.has_started() and self.pid):
            return None
        try:
            self._line.send("poll")
            return self._line.recv()
        except (EOFError, OSError) as error:
            raise ServerDied from error

    def kill(self) -> None:
        """Begin `close`, and return at once. Several forks can then end at the same time."""
        with contextlib.suppress(OSError):
            if not self._is_killed and self.has_started():
                kill_tree(self.pid, only_its_group=True)
                self._line.send("reap")
                self._is_killed = True

    def close(self) -> None:
        """Kill the fork's process group, and wait until the fork has gone."""
        self.kill()
        with self._line, contextlib.suppress(EOFError, OSError):
            while self._is_killed:  # The server closes its end once it has reaped the fork.
                self._line.recv()


def serve(
    run: Callable[[Request], object],
    before_fork: Callable[[Request], object] = lambda request: None,
    if_abandoned: Callable[[Request], object] = lambda request: None,
) -> NoReturn:
    """In the server: fork for each request, until the caller has gone.

    Args:
        run: Called in the fork, which exits with code 1 if this returns or raises.
        before_fork: Called in the server, for example to import what the request needs.
        if_abandoned: Called in the server, after it has killed a fork that the caller never closed.
    """
    requests = socket.socket(fileno=os.dup(0))
    forks: dict[Connection, tuple[int, Request]] = {}

    def start_fork(line: Connection, streams: list[int]) -> None:
        try:
            request = line.recv()
        except (EOFError, OSError):  # The caller was interrupted as it sent the request.
            return line.close()
        before_fork(request)
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)  # One signal then also reaches its DataLoader workers.
            requests.close()
            for inherited in (line, *forks):
                inherited.close()
            _set_standard_streams(streams)
            _close_all(streams)
            _run_and_exit(lambda: run(request))
        forks[line] = pid, request
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # Here too, since the caller may kill the group before it exists.
        with contextlib.suppress(OSError):  # The loop below sees that the line is closed.
            line.send(pid)

    def answer(line: Connection) -> None:
        pid, request = forks[line]
        try:
            if line.recv() == "poll":
                return line.send(_exit_code(pid))
        except (EOFError, OSError):
            kill_tree(pid)
            if_abandoned(request)
        os.waitpid(pid, 0)
        del forks[line]
        line.close()

    while True:
        for ready in wait([requests, *forks]):
            if isinstance(ready, Connection):
                answer(ready)
            elif descriptors := socket.recv_fds(requests, 1, 4)[1]:
                start_fork(Connection(descriptors[0]), descriptors[1:])
                _close_all(descriptors[1:])
            else:  # The caller has gone.
                for pid, request in forks.values():
                    kill_tree(pid)
                    if_abandoned(request)
                os._exit(0)


def _exit_code(pid: int) -> int | None:
    """Return a child's exit code, or minus its signal's number. None while it runs."""
    # Leave the child unreaped, so that no other process can get its id before the caller's kill.
    if (status := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)) is None:
        return None
    return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status


def _set_standard_streams(descriptors: list[int]) -> None:
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _run_and_exit(main: Callable[[], object]) -> NoReturn:
    """Run `main` in a fork, which must never return into the code that forked it."""
    try:
        main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
