"""The fork server (Linux): a process that has imported PyTorch and has no second thread.

A fork of the kernel would hang after the kernel's first large matmul, and a spawned rank takes
seconds to import PyTorch. A fork of this process does neither.
"""

import contextlib
import gc
import os
import resource
import shutil
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import nn

from helpers.workers import collectives, rank
from helpers.workers.backends import join_group
from helpers.workers.system import kill_tree


def serve() -> NoReturn:
    """Serve one launch after another, until the caller closes the socket on descriptor 0."""
    _warm_up()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests = socket.socket(fileno=os.dup(0))
    with contextlib.suppress(OSError):
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as session:
                _serve_launch(session, requests)
    os._exit(0)


def _warm_up() -> None:
    """Do once the imports and symbol look-ups that every rank's first step would repeat.

    No thread may outlive this, so it runs on one, and never calls `backward()`.
    """
    torch.set_num_threads(1)
    os.environ.update(RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    collectives.intercept()
    join_group("gloo", dist.HashStore())
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    dist.all_reduce(model(torch.randn(2, 2)).detach())
    torch.optim.SGD(model.parameters()).step()
    del model
    dist.destroy_process_group()
    sys.path_importer_cache.clear()  # Its listings would hide modules that are written later.
    gc.collect()
    rank.forget_own_clean_up()


def _serve_launch(session: socket.socket, requests: socket.socket) -> None:
    pids: list[int] = []
    scratch = None
    with Connection(os.dup(session.fileno())) as caller:
        try:
            world_size, scratch = caller.recv()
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
                kill_tree(pid)
            for pid in pids:
                os.waitpid(pid, 0)
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)


def _exit_code(pid: int) -> int | None:
    """Leave the child unreaped, so that its number cannot pass to a stranger before the kill."""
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
        rank.main(inbox, outbox)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
