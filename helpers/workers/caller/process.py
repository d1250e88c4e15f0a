"""The caller's handle on one rank's process, and on its three pipes.

The pipes are the process's standard streams, since Windows passes on no others. Threads read them,
since Windows cannot `select` on a pipe.
"""

import codecs
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import psutil

from helpers.processes.starting import start_python, with_our_path
from helpers.processes.trees import is_alive, kill_tree
from helpers.processes.watchdog import end_with_this_process
from helpers.workers import messages, pipes
from helpers.workers.startup import startup_environment

# Batches of messages, each with the rank that sent it.
Inbox = queue.SimpleQueue[tuple[int, list[messages.ToCaller]]]

_MANY_CALLS = 100  # With this many announcements in one batch, a pause could let the pipe fill up.
_MOST_UNREAD_BATCHES = 4

# A new Python takes the pipes before it imports anything, since an import may print.
_TAKE_PIPES = "from helpers.processes.starting import take_pipes; pipes = take_pipes(); "
_WARM = "from helpers.workers.rank.reuse import warm; warm.run(*pipes, {libraries!r})"
_USED_ONCE = (
    "from helpers.workers.rank import main, shutdown; "
    "shutdown.forget_library_exit_handlers(); gc.enable(); main.run(*pipes)"
)


class RankProcess(ABC):
    """Sends messages to one rank, and puts everything that it says into the launch's inbox."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        (stdin, to_rank), (from_rank, stdout), (raw_output, stderr) = (os.pipe() for _ in range(3))
        self._sender = pipes.Sender(open(to_rank, "wb"))  # noqa: SIM115
        self._messages = open(from_rank, "rb")  # noqa: SIM115
        self._raw_output = open(raw_output, "rb")  # noqa: SIM115
        self._message_reader: threading.Thread | None = None
        self._raw_reader: threading.Thread | None = None
        self._ending = threading.Event()
        self._raw_output_ended = threading.Event()
        self._warned_from_cpp = False
        self._reset: messages.ResetDone | None = None
        try:
            self._start_process(stdin, stdout, stderr)
        finally:
            for descriptor in (stdin, stdout, stderr):
                os.close(descriptor)

    @abstractmethod
    def _start_process(self, stdin: int, stdout: int, stderr: int) -> None:
        """Start the process on these descriptors, without waiting for its imports."""

    @abstractmethod
    def exit_code(self) -> int | None:
        """Return the process's exit code, or None while it runs."""

    @abstractmethod
    def kill(self) -> None:
        """Kill the process and its DataLoader workers."""

    @abstractmethod
    def wait(self) -> None:
        """Wait until the killed process has gone."""

    def begin(self, encoded_job: bytes, inbox: Inbox) -> None:
        """Send the rank its job, and pass all that it says to `inbox`."""
        self._inbox, self._began = inbox, time.monotonic()
        self._reset = None
        self._ending.clear()
        self._raw_output_ended.clear()
        self._message_reader = _start_thread(partial(self._read_messages, encoded_job))
        self._raw_reader = self._raw_reader or _start_thread(self._read_raw_output)

    def send(self, message: messages.ToRank) -> None:
        self._sender.send(message)

    def _read_messages(self, encoded_job: bytes) -> None:
        # This thread sends the job, since that blocks until a new Python has imported PyTorch.
        self._sender.send_encoded(encoded_job)
        self.send(messages.Start(self.rank))
        for batch in pipes.read_batches(self._messages):
            if isinstance(batch[-1], messages.ResetDone):
                self._reset = batch[-1]
                return
            self._deliver(batch)
            if len(batch) < _MANY_CALLS and all(type(m) is messages.Call for m in batch):
                # Waking for each collective would take the cores from the ranks. The pause grows
                # with the launch, so it adds at most 2% to it.
                self._ending.wait(min(0.05, (time.monotonic() - self._began) / 50))
        self._messages.close()
        self._deliver([messages.Disconnected()])

    def _read_raw_output(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with self._raw_output as pipe:
            while data := pipe.read1():
                text = decoder.decode(data)
                self._warned_from_cpp |= "Warning:" in text
                self._deliver([messages.Printed("raw", text.replace(pipes.END_OF_RAW_OUTPUT, ""))])
                if pipes.END_OF_RAW_OUTPUT in text:
                    self._raw_output_ended.set()

    def _deliver(self, batch: list[messages.ToCaller]) -> None:
        self._inbox.put((self.rank, batch))
        # A rank can print faster than the cell can show it. While we do not read, its pipe fills
        # and it waits, so the backlog stays small and a timeout is noticed on time.
        while type(batch[-1]) is messages.Printed and self._inbox.qsize() > _MOST_UNREAD_BATCHES:
            if self._ending.wait(0.002):
                break

    def start_reset(self) -> bool:
        """Deliver the rest of a warm rank's output, and have it reset. Say whether it may."""
        self._ending.set()
        # PyTorch's C++ gives many warnings once per process. A used rank would leave those out.
        if not self._raw_output_ended.wait(5) or self._warned_from_cpp:
            return False
        self.send(messages.Reset())
        return True

    def reset_problem(self, deadline: float) -> str:
        """Wait for the reset. Say why the rank cannot be used again, or else return ""."""
        _join(self._message_reader, deadline)
        return self._reset.problem if self._reset else "it did not finish its reset"

    def close_pipes(self, deadline: float) -> None:
        """Deliver what the stopped rank had still said, and close the pipes."""
        self._ending.set()
        readers = (self._message_reader, self._messages), (self._raw_reader, self._raw_output)
        for reader, pipe in readers:
            _join(reader, deadline)
            if not (reader and reader.is_alive()):  # Otherwise it closes the pipe when it is done.
                pipe.close()
        self._sender.close()


class SpawnedRank(RankProcess):
    """A rank that is a new Python. A `warm` one serves many launches, and imports `libraries`."""

    def __init__(self, rank: int, warm: bool, libraries: tuple[str, ...] = ()) -> None:
        self.started_with = startup_environment(), libraries
        self.idle_since = time.monotonic()
        self._program = _WARM.format(libraries=libraries) if warm else _USED_ONCE
        super().__init__(rank)

    def _start_process(self, stdin: int, stdout: int, stderr: int) -> None:
        arguments = with_our_path(_TAKE_PIPES + self._program)
        self._process = start_python(arguments, stdin=stdin, stdout=stdout, stderr=stderr)
        self.pid = self._process.pid
        end_with_this_process(self.pid)

    def exit_code(self) -> int | None:
        return self._process.poll()

    def is_alive(self) -> bool:
        """Return whether the process still runs."""
        # A killed process has no exit code until its last thread is gone, but is a zombie.
        return self.exit_code() is None and is_alive(psutil.Process(self.pid))

    def kill(self) -> None:
        kill_tree(self.pid, only_its_group=True)

    def wait(self) -> None:
        self._process.wait()


def stop_all(processes: Sequence[RankProcess]) -> None:
    """End these ranks, all at the same time."""
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
    deadline = time.monotonic() + 1  # A daemon that a rank left behind may hold a pipe open.
    for process in processes:
        process.close_pipes(deadline)


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


def _join(thread: threading.Thread | None, deadline: float) -> None:
    if thread:
        thread.join(max(0, deadline - time.monotonic()))
