"""Ranks on Linux, which are forks of a server that has already imported PyTorch."""

import atexit
import os
import tempfile

from helpers.processes.forking import ForkServer, ServerDied
from helpers.processes.starting import with_our_path
from helpers.workers.caller.process import RankProcess
from helpers.workers.errors import WorkerError
from helpers.workers.startup import preloaded_modules, startup_environment

_SERVER = "from helpers.workers.rank.fork_server import serve; serve()"
# With this, `torch.cuda.is_available()` does not start CUDA, which a fork could then not use.
_SERVER_ENVIRONMENT = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class RankServer:
    """The fork server that runs `rank/fork_server.py`, with what it has printed."""

    def __init__(self, from_this_process: bool = False) -> None:
        self.started_with = startup_environment()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        if from_this_process:
            self.forks = ForkServer.from_this_process(_serve_in_fork, self._output)
        else:
            environment = os.environ | _SERVER_ENVIRONMENT
            self.forks = ForkServer.start(with_our_path(_SERVER), environment, self._output)
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        self.forks.close()
        self._output.close()

    def describe_death(self) -> WorkerError:
        self._output.seek(0)
        said = self._output.read().decode(errors="replace").strip()[-2000:]
        return WorkerError(
            "the process that starts the ranks (the fork server) has died, so they were stopped.\n"
            + (f"It said:\n{said}\n" if said else "Something killed it; memory may have run out.\n")
            + "Run the cell again: the next launch starts a new one."
        )


_servers: dict[bool, RankServer] = {}  # By whether it preloads libraries.


def ensure_server() -> RankServer:
    """Return the fork server. If none that fits is running, start one, without waiting for it."""
    preloads = bool(preloaded_modules.get())
    server = _servers.get(preloads)
    if server and not (server.forks.is_alive() and server.started_with == startup_environment()):
        _servers.pop(preloads).close()
    if preloads not in _servers:
        _servers[preloads] = RankServer()
    return _servers[preloads]


def fork_server_from_here() -> None:
    """Start the fork server as a fork of this process, which saves it importing PyTorch.

    Call it before this process has a second thread, has done any tensor work, or has run code
    whose effects the ranks must not inherit.
    """
    _servers[False] = RankServer(from_this_process=True)


def _serve_in_fork() -> None:
    from helpers.workers.rank.fork_server import serve  # It cannot be imported on Windows.

    os.environ.update(_SERVER_ENVIRONMENT)
    serve()


class ForkedRank(RankProcess):
    """A rank that the server forks. It serves one launch, since a new fork costs so little."""

    def __init__(self, rank: int, server: RankServer, scratch: str) -> None:
        self._server, self._scratch = server, scratch
        super().__init__(rank)

    def _start_process(self, stdin: int, stdout: int, stderr: int) -> None:
        request = preloaded_modules.get(), self._scratch
        try:
            self._fork = self._server.forks.fork(request, [stdin, stdout, stderr])
        except ServerDied:
            raise self._server.describe_death() from None

    def exit_code(self) -> int | None:
        try:
            return self._fork.poll()
        except ServerDied:
            raise self._server.describe_death() from None

    def kill(self) -> None:
        self._fork.kill()

    def wait(self) -> None:
        self._fork.close()
