"""Starting `fit`'s process as a fork of one that has imported PyTorch, which saves seconds."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

from helpers.processes.forking import ForkServer, serve
from helpers.processes.starting import start_python, with_our_path
from helpers.usercode import scripts


@contextmanager
def starter():
    """Give a function that `fit` can call in place of `start_python`."""
    if sys.platform != "linux":
        yield start_python
        return
    program = with_our_path(f"from {__name__} import serve_scripts; serve_scripts()")
    environment = scripts.environment() | {"OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    with closing(ForkServer.start(program, environment, subprocess.DEVNULL)) as server:
        yield partial(start_fork, server)


@contextmanager
def start_fork(server, _program, environment, stdin, stdout, stderr):
    (their_input, requests), (replies, their_output) = os.pipe(), os.pipe()
    fork = server.fork((environment, os.getcwd()), (their_input, their_output, stderr.fileno()))
    os.close(their_input)
    os.close(their_output)
    with closing(fork), open(requests, "wb") as stdin, open(replies, "rb") as stdout:
        yield SimpleNamespace(pid=fork.pid, stdin=stdin, stdout=stdout)


def serve_scripts():
    from helpers.memory.scripts import inside, process

    def run(request):
        environment, folder = request
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        inside.FORKS = process.FORKS and not environment.get("BATCHLAB_START_METHOD")
        inside.main()

    serve(run)
