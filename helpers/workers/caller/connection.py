"""The caller's ends of one rank's three pipes.

Threads read them, since Windows cannot `select` on a pipe.
"""

import codecs
import queue
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO

from helpers.workers.messages import (
    END_OF_RAW_OUTPUT,
    Call,
    Disconnected,
    Printed,
    Reset,
    ResetDone,
    Start,
    ToCaller,
    ToRank,
)
from helpers.workers.pipes import Sender, read_batches

Inbox = queue.SimpleQueue[tuple[int, list[ToCaller]]]  # Batches of messages, with their rank.

_MANY_CALLS = 100  # With this many announcements in one batch, a pause could let the pipe fill up.
_MOST_UNREAD = 4  # Batches.


class RankConnection:
    """Sends messages to one rank, and puts everything that it says into the launch's inbox."""

    def __init__(self, to_rank: IO[bytes], messages: IO[bytes], raw_output: IO[bytes]) -> None:
        self._sender = Sender(to_rank)
        self._messages, self._raw_output = messages, raw_output
        self._message_reader: threading.Thread | None = None
        self._raw_reader: threading.Thread | None = None
        self._ending = threading.Event()
        self._raw_output_ended = threading.Event()
        self._warned_from_cpp = False
        self._reset: ResetDone | None = None

    def begin(self, start: Start, inbox: Inbox) -> None:
        """Send the rank its job, and pass all that it says to `inbox`."""
        self._rank, self._inbox, self._began = start.rank, inbox, time.monotonic()
        self._reset = None
        self._ending.clear()
        self._raw_output_ended.clear()
        self._message_reader = _start_thread(partial(self._read_messages, start))
        self._raw_reader = self._raw_reader or _start_thread(self._read_raw_output)

    def send(self, message: ToRank) -> None:
        self._sender.send(message)

    def _read_messages(self, start: Start) -> None:
        self.send(start)  # From this thread, as it blocks until a new Python has imported PyTorch.
        for batch in read_batches(self._messages):
            if isinstance(batch[-1], ResetDone):
                self._reset = batch[-1]
                return
            self._deliver(batch)
            if len(batch) < _MANY_CALLS and all(type(message) is Call for message in batch):
                # Waking for each collective would take the cores from the ranks. The pause grows
                # with the launch, so it adds at most 2% to it.
                self._ending.wait(min(0.05, (time.monotonic() - self._began) / 50))
        self._messages.close()
        self._deliver([Disconnected()])

    def _read_raw_output(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with self._raw_output as pipe:
            while data := pipe.read1():  # type: ignore[attr-defined]
                text = decoder.decode(data)
                self._warned_from_cpp |= "Warning:" in text
                self._deliver([Printed("raw", text.replace(END_OF_RAW_OUTPUT, ""))])
                if END_OF_RAW_OUTPUT in text:
                    self._raw_output_ended.set()

    def _deliver(self, batch: list[ToCaller]) -> None:
        self._inbox.put((self._rank, batch))
        # A rank can print faster than the cell can show it. While we do not read, its pipe fills
        # and it waits, so the backlog stays small and a timeout is noticed on time.
        while type(batch[-1]) is Printed and self._inbox.qsize() > _MOST_UNREAD:
            if self._ending.wait(0.002):
                break

    def start_reset(self) -> bool:
        """Deliver the rest of a warm rank's output, and have it reset. Say whether it may."""
        self._ending.set()
        # PyTorch's C++ gives many warnings once per process. A used rank would leave those out.
        if not self._raw_output_ended.wait(5) or self._warned_from_cpp:
            return False
        self.send(Reset())
        return True

    def reset_problem(self, deadline: float) -> str:
        """Wait for the reset. Say why the rank cannot be used again, or else return ""."""
        _join(self._message_reader, deadline)
        return self._reset.problem if self._reset else "it did not finish its reset"

    def close(self, deadline: float) -> None:
        """Deliver what the stopped rank had still said, and close the pipes."""
        self._ending.set()
        readers = (self._message_reader, self._messages), (self._raw_reader, self._raw_output)
        for reader, pipe in readers:
            _join(reader, deadline)
            if not (reader and reader.is_alive()):  # Otherwise it closes the pipe when it is done.
                pipe.close()
        self._sender.close()


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


def _join(thread: threading.Thread | None, deadline: float) -> None:
    if thread:
        thread.join(max(0, deadline - time.monotonic()))


def close_all(connections: Iterable[RankConnection]) -> None:
    deadline = time.monotonic() + 1  # A daemon that a rank left behind may hold a pipe open.
    for connection in connections:
        connection.close(deadline)
