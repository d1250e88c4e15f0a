"""The life of one rank, forked or spawned.

It has three pipes. One brings the caller's messages, one takes ours, and one, on descriptors 1
and 2, takes whatever C code and child processes print.
"""

import _thread
import faulthandler
import linecache
import multiprocessing
import os
import pickle
import queue
import random
import shutil
import sys
import tempfile
from itertools import chain
from typing import NoReturn

import numpy.random
import torch

from helpers.processes.loopback import listen_on_loopback
from helpers.processes.trees import kill_tree
from helpers.workers import failures, logs, messages, pickling, rank
from helpers.workers.backends import join_group
from helpers.workers.collectives import operators, waits
from helpers.workers.collectives.announcing import Announcer
from helpers.workers.pipes import Sender, read_batches
from helpers.workers.rank import output, shutdown
from helpers.workers.store import RankStore


def run(inbox: int, outbox: int) -> NoReturn:
    """Serve one launch."""
    listener = Listener(inbox, outbox)
    listener.start()
    listener.caller.send(run_job(listener))
    while True:  # Exiting now would break the connections of the ranks that are still at work.
        listener.orders.get()


def run_job(listener: "Listener") -> messages.Returned | messages.Failed:
    """Wait for a job, set this process up as its rank, call the function, and say how it ended."""
    job, start = listener.orders.get(), listener.orders.get()
    assert isinstance(job, messages.Job) and isinstance(start, messages.Start)
    caller, our_pid = listener.caller, os.getpid()
    rank.number = start.rank
    outcome: messages.Returned | messages.Failed
    try:
        output.send_to(caller)
        _adopt_environment(job, start.rank)
        crashes = open(job.crash_log(start.rank), "wb")  # noqa: SIM115
        faulthandler.enable(crashes, all_threads=False)
        join_group(job.backend, listener.store)
        announcer = Announcer(caller) if job.watch else None
        caller.send(messages.Ready())
        fn, args = pickle.loads(job.call)
        result = pickling.pack_result(fn(*args))
        shutdown.finish(caller)
        faulthandler.disable()
        crashes.close()  # Windows cannot remove the scratch folder while a file in it is open.
        outcome = announcer.returned(result) if announcer else messages.Returned(result)
    except BaseException as error:
        outcome = failures.describe(error)
        shutdown.flush_files()
    if os.getpid() != our_pid:  # The user's code has forked, and this is the child.
        os._exit(1)
    return outcome


def _adopt_environment(job: messages.Job, number: int) -> None:
    """Make this process look as if `torchrun` had started it from where the caller is."""
    os.chdir(job.cwd)
    sys.path[:] = job.path
    linecache.cache.update(job.cell_sources)
    for name in os.environ.keys() - job.environ.keys():
        del os.environ[name]
    os.environ.update(job.environ, RANK=str(number), LOCAL_RANK=str(number))
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(job.world_size)
    os.environ.setdefault("OMP_NUM_THREADS", str(job.threads))
    if job.backend == "gloo":
        # Without this, accelerate joins no group, and each rank trains alone.
        os.environ["ACCELERATE_USE_CPU"] = "true"
    tempfile.tempdir = None  # It was worked out from the environment of an earlier time.
    listen_on_loopback()
    if "inline" in os.environ.get("MPLBACKEND", ""):  # The kernel's backend needs a kernel.
        os.environ["MPLBACKEND"] = "module://helpers.workers.rank.figures"
    logs.apply_settings(job.loggers)

    torch.default_generator.seed()  # Forks would otherwise all draw the same numbers.
    numpy.random.seed()
    random.seed()
    torch.set_num_threads(job.threads)

    multiprocessing.set_start_method(job.start_method, force=True)
    pickling.send_cell_classes_by_value()
    # DataLoader workers keep sockets there, and a killed one does not clear them away.
    multiprocessing.current_process()._config["tempdir"] = job.scratch  # type: ignore[attr-defined]


class Listener:
    """Answers the caller from a thread of its own, whatever the main thread is blocked in.

    It puts `Job`, `Start` and `Reset` in `orders`, for the main thread.
    """

    def __init__(self, inbox: int, outbox: int) -> None:
        self._inbox = open(inbox, "rb")  # noqa: SIM115
        self.caller = Sender(open(outbox, "wb", buffering=0))  # noqa: SIM115
        self.store = RankStore(self.caller)
        self.orders: queue.SimpleQueue[messages.ToRank] = queue.SimpleQueue()
        self._scratch = ""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disconnect_child)

    def start(self) -> None:
        # Unlike a `threading.Thread`, this one is in no list that the user's code can see or join.
        _thread.start_new_thread(self._listen, ())

    def _listen(self) -> None:
        """Answer the caller for as long as it lives, and then leave nothing behind."""
        try:
            for message in chain.from_iterable(read_batches(self._inbox)):
                match message:
                    case messages.Job():
                        self._scratch = message.scratch
                        os.makedirs(self._scratch, mode=0o700, exist_ok=True)
                        self.orders.put(message)
                    case messages.Start() | messages.Reset():
                        self.orders.put(message)
                    case messages.StoreAnswer():
                        self.store.answer(message)
                    case messages.AskStatus():
                        self.caller.send(waits.status())
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
            kill_tree(os.getpid(), only_its_group=True)
            os._exit(1)

    def _disconnect_child(self) -> None:
        """Disconnect a child that the rank has forked from the caller."""
        # A forked DataLoader worker must not speak for the rank, nor hide its death.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for pipe in (self._inbox, self.caller.pipe):
            os.dup2(nowhere, pipe.fileno())
        os.close(nowhere)
        output.stop_sending()
        operators.listeners[:] = [_refuse_collective]


def _refuse_collective(call: operators.OperatorCall) -> None:
    """Raise for a collective that is called in a child of the rank."""
    # A fork has none of gloo's threads, so its collective would wait forever.
    raise RuntimeError(
        f"{call.name} was called in a child process of the rank, such as a DataLoader worker. "
        "Only the rank itself is in the process group: move the call out of the dataset."
    )
