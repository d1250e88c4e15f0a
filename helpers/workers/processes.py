"""Starting and ending the ranks' processes, by either method."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing import connection
from typing import IO, NamedTuple

from helpers.workers.errors import WorkerError
from helpers.workers.messages import Job
from helpers.workers.system import kill_tree

# Both programs take `sys.path` as their arguments. With -P, a learner's `random.py` in the
# current directory is not imported before that.
_PATH = "import os, sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
_SERVER = _PATH + "from helpers.workers.server import serve; serve()"
_RANK = _PATH + (
    "pipes = os.dup(0), os.dup(1); os.dup2(os.open(os.devnull, os.O_RDONLY), 0); os.dup2(2, 1); "
    "from helpers.workers import rank; rank.forget_own_clean_up(); rank.main(*pipes)"
)
_READ_AT_IMPORT = ("TORCH_", "PYTORCH_", "ATEN_", "MKL_", "OMP_", "GLOO_")


def _python(program: str) -> list[str]:
    return [sys.executable, "-P", "-u", "-c", program, *map(str, sys.path)]


class Pipes(NamedTuple):
    """The caller's ends of one rank's pipes."""

    to_rank: IO[bytes]
    messages: IO[bytes]
    raw_output: IO[bytes]


class SpawnedRanks:
    """Ranks that each start a new interpreter. Works on every system."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, job: Job) -> Iterator[Pipes]:
        for _ in range(job.world_size):
            process = subprocess.Popen(
                _python(_RANK),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # An interrupt is the caller's to handle. Each system ignores the other's option.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            self._processes.append(process)
            assert process.stdin and process.stdout and process.stderr
            yield Pipes(process.stdin, process.stdout, process.stderr)

    def exit_code(self, rank: int) -> int | None:
        return self._processes[rank].poll()

    def check(self) -> None:
        """Nothing but the ranks themselves can fail."""

    def stop(self) -> None:
        for process in self._processes:
            kill_tree(process.pid)
        for process in self._processes:
            process.wait()


class _Server:
    """The caller's handle on the fork server."""

    def __init__(self) -> None:
        self.settings = _import_settings()
        self.requests, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                _python(_SERVER),
                stdin=theirs.fileno(),
                stdout=self.log,
                stderr=self.log,
                # Asking whether there is a GPU then does not spoil CUDA for the forks.
                env={**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                start_new_session=True,
            )
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self.process.kill()
        self.process.wait()
        self.requests.close()
        self.log.close()

    def obituary(self) -> WorkerError:
        self.log.seek(0)
        said = self.log.read().decode(errors="replace").strip()[-2000:]
        return WorkerError(
            "the process that starts the ranks (the fork server) has died, so they were stopped.\n"
            + (f"It said:\n{said}\n" if said else "Something killed it; memory may have run out.\n")
            + "Run the cell again: the next launch starts a new one."
        )


_server: _Server | None = None


def _import_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


def ensure_server() -> _Server:
    """Start the fork server, without waiting for it, unless a fitting one runs."""
    global _server
    if _server and (_server.process.poll() is not None or _server.settings != _import_settings()):
        _server.close()
        _server = None
    _server = _server or _Server()
    return _server


class ForkedRanks:
    """Ranks forked by the server, which also ends them as soon as our session with it closes."""

    def __init__(self) -> None:
        self._pids: list[int] = []
        self._server = ensure_server()
        self._session, self._theirs = socket.socketpair()
        self._talk = connection.Connection(os.dup(self._session.fileno()))

    def start(self, job: Job) -> Iterator[Pipes]:
        """Yield each rank's pipes at once, so that it sets up while the next is forked."""
        try:
            with self._theirs:
                socket.send_fds(self._server.requests, [b"."], [self._theirs.fileno()])
            self._talk.send((job.world_size, job.scratch))
            for _ in range(job.world_size):
                yield self._request_rank()
            self._pids = self._talk.recv()
        except (EOFError, ConnectionError):
            raise self._server.obituary() from None

    def _request_rank(self) -> Pipes:
        (inbox, to_rank), (messages, outbox), (raw_output, raw) = os.pipe(), os.pipe(), os.pipe()
        ours = open(to_rank, "wb"), open(messages, "rb"), open(raw_output, "rb")  # noqa: SIM115
        try:
            socket.send_fds(self._session, [b"."], [inbox, outbox, raw])
        finally:
            for descriptor in (inbox, outbox, raw):
                os.close(descriptor)
        return Pipes(*ours)

    def exit_code(self, rank: int) -> int | None:
        try:
            self._talk.send(rank)
            return self._talk.recv()
        except (EOFError, ConnectionError):
            raise self._server.obituary() from None

    def check(self) -> None:
        if self._server.process.poll() is not None:
            raise self._server.obituary()

    def stop(self) -> None:
        with self._session, self._talk:
            for pid in self._pids:
                kill_tree(pid)
            with contextlib.suppress(OSError):
                self._session.shutdown(socket.SHUT_WR)
                while self._pids and self._session.recv(4096):
                    pass  # The server closes its end once it has reaped them all.
