"""Ranks that the fork server forks (Linux), and the caller's handle on that server."""

import atexit
import contextlib
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing import connection

import psutil

from helpers.processes.starting import start_python, with_our_path
from helpers.processes.trees import kill_tree
from helpers.workers import startup
from helpers.workers.caller.connection import RankConnection, close_all
from helpers.workers.errors import WorkerError
from helpers.workers.messages import Job
from helpers.workers.startup import startup_environment

_SERVER = "from helpers.workers.rank.fork_server import serve; serve()"
# With this, `torch.cuda.is_available()` does not start CUDA, which a fork could then not use.
_SERVER_ENVIRONMENT = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class _Server:
    """The caller's handle on the fork server."""

    def __init__(self, start: Callable[[int, int], psutil.Process]) -> None:
        self.settings = startup_environment()
        self.requests, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = start(theirs.fileno(), self.log.fileno())
        atexit.register(self.close)

    def is_alive(self) -> bool:
        """Return whether the server still runs."""
        # The server never writes to the socket, so it is readable only once the server is gone.
        return self.requests.fileno() != -1 and not connection.wait([self.requests], timeout=0)

    def close(self) -> None:
        atexit.unregister(self.close)
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
            self.process.wait()
        self.requests.close()
        self.log.close()

    def describe_exit(self) -> WorkerError:
        self.log.seek(0)
        said = self.log.read().decode(errors="replace").strip()[-2000:]
        return WorkerError(
            "the process that starts the ranks (the fork server) has died, so they were stopped.\n"
            + (f"It said:\n{said}\n" if said else "Something killed it; memory may have run out.\n")
            + "Run the cell again: the next launch starts a new one."
        )


_servers: dict[bool, _Server] = {}  # By whether it preloads libraries.


def ensure_server() -> _Server:
    """Start the fork server, without waiting for it, unless a fitting one runs."""
    preloads = bool(startup.preloaded_modules.get())
    server = _servers.get(preloads)
    if server and not (server.is_alive() and server.settings == startup_environment()):
        _servers.pop(preloads).close()
    if preloads not in _servers:
        _servers[preloads] = _Server(_start_new_python)
    return _servers[preloads]


def fork_server_from_here() -> None:
    """Start the fork server as a fork of this process, which saves it importing PyTorch.

    Call it before this process has a second thread, has done any tensor work, or has run code
    whose effects the ranks must not inherit.
    """
    _servers[False] = _Server(_fork_this_process)


def _start_new_python(requests: int, log: int) -> psutil.Process:
    environment = os.environ | _SERVER_ENVIRONMENT
    server = start_python(
        with_our_path(_SERVER), environment, stdin=requests, stdout=log, stderr=log
    )
    server.returncode = 0  # psutil waits for it. `Popen` would otherwise warn that it still runs.
    return psutil.Process(server.pid)


def _fork_this_process(requests: int, log: int) -> psutil.Process:
    from helpers.workers.rank.fork_server import serve_in_fork

    if pid := os.fork():
        return psutil.Process(pid)
    os.environ.update(_SERVER_ENVIRONMENT)
    serve_in_fork(requests, log)


class ForkedRanks:
    """Ranks forked by the server, which also ends them as soon as our session with it closes."""

    def __init__(self) -> None:
        self._pids: list[int] = []
        self._connections: list[RankConnection] = []
        self._server = ensure_server()
        self._session, self._theirs = socket.socketpair()
        self._commands = connection.Connection(os.dup(self._session.fileno()))

    def start(self, job: Job) -> Iterator[RankConnection]:
        """Yield each rank at once, so that it sets up while the next is forked."""
        try:
            with self._theirs:
                socket.send_fds(self._server.requests, [b"."], [self._theirs.fileno()])
            self._commands.send((job.world_size, job.scratch, startup.preloaded_modules.get()))
            for _ in range(job.world_size):
                self._connections.append(self._request_rank())
                yield self._connections[-1]
            self._pids = self._commands.recv()
        except (EOFError, ConnectionError):
            raise self._server.describe_exit() from None

    def _request_rank(self) -> RankConnection:
        (inbox, to_rank), (messages, outbox), (raw_output, raw) = os.pipe(), os.pipe(), os.pipe()
        ours = open(to_rank, "wb"), open(messages, "rb"), open(raw_output, "rb")  # noqa: SIM115
        try:  # A Unix socket can carry open descriptors. The server passes them to its fork.
            socket.send_fds(self._session, [b"."], [inbox, outbox, raw])
        finally:
            for descriptor in (inbox, outbox, raw):
                os.close(descriptor)
        return RankConnection(*ours)

    def exit_code(self, rank: int) -> int | None:
        try:
            self._commands.send(rank)
            return self._commands.recv()
        except (EOFError, ConnectionError):
            raise self._server.describe_exit() from None

    def check(self) -> None:
        if not self._server.is_alive():
            raise self._server.describe_exit()

    def stop(self, reusable: set[int]) -> None:
        """End all the ranks. A new fork costs too little to keep any."""
        with self._session, self._commands:
            for pid in self._pids:
                kill_tree(pid, only_its_group=True)
            with contextlib.suppress(OSError):
                self._session.shutdown(socket.SHUT_WR)
                while self._pids and self._session.recv(4096):
                    pass  # The server closes its end once it has reaped them all.
        close_all(self._connections)
