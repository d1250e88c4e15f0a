"""The fork server that `launch`, `rehearse` and grading share."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from helpers.processes.forking import ForkServer, ServerDied
from helpers.processes.starting import with_our_path
from helpers.processes.trees import is_alive
from tests.workers.support import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has fork servers")

# Each request is three pieces of code: for the server, for the fork, and for an abandoned fork.
SERVER = """from helpers.processes.forking import serve
import time
serve(
    before_fork=lambda code: exec(code[0], globals()),
    run=lambda code: exec(code[1], globals()),
    if_abandoned=lambda code: exec(code[2], globals()),
)"""
SLEEP = "", "time.sleep(600)", ""


@pytest.fixture
def server():
    started = ForkServer.start(with_our_path(SERVER), os.environ, subprocess.DEVNULL)
    yield started
    started.close()


def exit_code(fork):
    eventually(lambda: fork.poll() is not None)
    return fork.poll()


def test_a_fork_has_the_servers_state_and_its_own_streams(server, tmp_path):
    with open(tmp_path / "out", "wb") as out:
        fork = server.fork(("x = 5", "print(x); os._exit(7)", ""), [None, out.fileno(), None])
    assert exit_code(fork) == 7 and (tmp_path / "out").read_text() == "5\n"
    assert exit_code(server.fork(("", "os.kill(os.getpid(), 9)", ""))) == -9
    assert exit_code(server.fork(("", "1 / 0", ""))) == 1


def test_closing_a_fork_ends_it_and_no_other(server):
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(server.fork, [SLEEP] * 4)
    pid = first.pid
    first.close()
    assert not psutil.pid_exists(pid) and [fork.poll() for fork in others] == [None] * 3
    for fork in others:
        fork.close()


def test_the_caller_need_not_wait_for_a_server_that_still_imports(server):
    fork = server.fork(("time.sleep(600)", "", ""))
    assert not fork.has_started() and fork.poll() is None
    fork.close()


def test_a_fork_whose_line_closes_is_killed(server, tmp_path):
    fork = server.fork(("", "time.sleep(600)", f"os.mkdir({str(tmp_path / 'tidied')!r})"))
    process = psutil.Process(fork.pid)
    del fork
    eventually(lambda: not is_alive(process) and (tmp_path / "tidied").exists())


def test_a_server_that_dies(server):
    running = server.fork(SLEEP)
    process = psutil.Process(running.pid)
    with pytest.raises(ServerDied):
        _ = server.fork(("os._exit(3)", "", "")).pid
    eventually(lambda: not is_alive(server.process))
    for call in (running.poll, lambda: server.fork(SLEEP)):
        with pytest.raises(ServerDied):
            call()
    assert not server.is_alive() and server.close() == 3 and not server.is_alive()
    running.close()
    eventually(lambda: not is_alive(process))
