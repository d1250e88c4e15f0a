"""The life of one rank, forked or spawned.

It starts with three pipes. Descriptor 0 brings the caller's messages, 1 takes ours, and 2 takes
whatever C code and child processes print.
"""

import atexit
import contextlib
import faulthandler
import gc
import io
import linecache
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, Any, NoReturn

import numpy.random
import torch

from helpers.workers import advice, bars, pickling, source, watching
from helpers.workers.backends import join_group
from helpers.workers.messages import Failure, Job, Sender, bursts
from helpers.workers.store import RankStore
from helpers.workers.system import crash_log, kill_tree, loopback_interface

number: int | None = None  # This process's rank, if `launch` started it.


def main(inbox_descriptor: int, outbox_descriptor: int) -> NoReturn:
    global number
    inbox = open(inbox_descriptor, "rb")  # noqa: SIM115
    caller = Sender(open(outbox_descriptor, "wb", buffering=0))  # noqa: SIM115
    incoming = chain.from_iterable(bursts(inbox))
    if (first := next(incoming, None)) is None:
        os._exit(1)
    number, job = first
    assert number is not None
    os.makedirs(job.scratch, mode=0o700, exist_ok=True)
    store = RankStore(caller)
    listener = threading.Thread(target=_listen, args=(incoming, caller, store, job), daemon=True)
    listener.start()
    ours = os.getpid()
    try:
        _adopt_surroundings(job, number)
        _redirect_output(caller, inbox)
        faulthandler.enable(os.open(crash_log(job, number), os.O_WRONLY | os.O_CREAT), False)
        join_group(job.backend, store)
        if job.watch:
            watching.announce_collectives(caller)
        caller.send("ready")
        fn, args = pickle.loads(job.call)
        outcome: tuple[str, Any] = "returned", pickling.pack_result(fn(*args))
    except BaseException as error:
        outcome = "failed", _failure(error)
        _flush_files()
    else:
        atexit._run_exitfuncs()
        _flush_files()
    if os.getpid() == ours:  # The learner's code may have forked.
        caller.send(*outcome)
        listener.join()  # Exiting now would break the connections of the ranks still at work.
    os._exit(1)


def forget_own_clean_up() -> None:
    """Leave to the rank's end only what the learner adds. PyTorch's exit code takes 20 ms."""
    gc.freeze()  # The collector then also leaves the pages of a fork shared.
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


def _listen(incoming: Iterator[Any], caller: Sender, store: RankStore, job: Job) -> None:
    """Answer the caller for as long as it lives, and then leave nothing behind."""
    try:
        for message in incoming:
            if message[0] == "answer":
                store.answer(*message[1:])
            else:
                caller.send("position", watching.position())
    finally:
        shutil.rmtree(job.scratch, ignore_errors=True)
        kill_tree(os.getpid())


def _adopt_surroundings(job: Job, rank: int) -> None:
    """Look as `torchrun` would leave a process that was started from the caller's place."""
    os.chdir(job.cwd)
    sys.path[:] = job.path
    linecache.cache.update(job.cell_sources)
    for name in os.environ.keys() - job.environ.keys():
        del os.environ[name]
    os.environ.update(job.environ, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(job.world_size)
    if interface := loopback_interface():
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface

    torch.default_generator.seed()  # Forks would otherwise all draw the same numbers.
    numpy.random.seed()
    torch.set_num_threads(job.threads)

    multiprocessing.set_start_method(job.start_method, force=True)
    pickling.send_cell_classes_by_value()
    # DataLoader workers keep sockets there, and a killed one does not clear them away.
    multiprocessing.current_process()._config["tempdir"] = job.scratch  # type: ignore[attr-defined]


class _Printer(io.TextIOBase):
    """Sends each write at once, so that a rank that is killed loses nothing."""

    encoding = "utf-8"

    def __init__(self, caller: Sender, stream: str) -> None:
        self._send = partial(caller.send, "print", stream)
        self.buffer = open(2, "wb", buffering=0, closefd=False)  # noqa: SIM115

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._send(text)
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write_directly(self) -> None:
        self._send = lambda text: self.buffer.write(text.encode(errors="replace"))  # type: ignore[assignment]


def _redirect_output(caller: Sender, inbox: IO[bytes]) -> None:
    printers = _Printer(caller, "stdout"), _Printer(caller, "stderr")
    sys.stdout, sys.stderr = printers
    bars.forward_to(partial(caller.send, "progress"))

    def leave_the_pipes() -> None:
        """A forked DataLoader worker must not speak for the rank, nor hide its death."""
        nowhere = os.open(os.devnull, os.O_RDWR)
        for pipe in (inbox, caller.pipe):
            os.dup2(nowhere, pipe.fileno())
        os.close(nowhere)
        for printer in printers:
            printer.write_directly()
        bars.forward_to(lambda lines: None)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=leave_the_pipes)


def _failure(error: BaseException) -> Failure:
    when, where = time.monotonic(), source.name_origin(error)
    if isinstance(error, SystemExit):
        what = f"called sys.exit({'' if error.code is None else repr(error.code)})"
    else:
        what = "failed"
    lines = [f"{what} {where}".strip(), source.format_traceback(error), advice.for_error(error)]
    reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Failure(when, advice.is_lost_peer(error), "\n".join(filter(None, lines)), reason)


def _flush_files() -> None:
    """A rank ends by a signal, so files that the learner left open are flushed for them."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(ValueError, OSError):
                candidate.flush()
