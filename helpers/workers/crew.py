"""The caller's line to its ranks: one queue of everything that they say."""

import codecs
import contextlib
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from helpers.workers.messages import Job, Sender, bursts
from helpers.workers.processes import ForkedRanks, Pipes, SpawnedRanks

Event = tuple[int, tuple[Any, ...]]
_BUSY = 100  # With this many announcements at once, a pause could let the pipe fill up.


class Crew:
    """The ranks of one launch. Threads serve the pipes, since Windows cannot `select` on them."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.processes = ForkedRanks() if job.start_method == "fork" else SpawnedRanks()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._senders: list[Sender] = []
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()
        self._started = time.monotonic()

    def start(self) -> None:
        for rank, pipes in enumerate(self.processes.start(self.job)):
            self._senders.append(Sender(pipes.to_rank))
            self._serve(self._relay_messages, rank, pipes)
            self._serve(self._relay_raw_output, rank, pipes)
        self._started = time.monotonic()

    def _serve(self, relay: Callable[[int, Pipes], None], rank: int, pipes: Pipes) -> None:
        self._threads.append(threading.Thread(target=relay, args=(rank, pipes), daemon=True))
        self._threads[-1].start()

    def _relay_messages(self, rank: int, pipes: Pipes) -> None:
        with pipes.messages as pipe:
            self._senders[rank].send(rank, self.job)
            for burst in bursts(pipe):
                for message in burst:
                    self._events.put((rank, message))
                if len(burst) < _BUSY and all(message[0] == "call" for message in burst):
                    # Waking for each collective would take the cores from the ranks.
                    self._stopped.wait(min(0.05, (time.monotonic() - self._started) / 50))
        self._events.put((rank, ("gone",)))

    def _relay_raw_output(self, rank: int, pipes: Pipes) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with pipes.raw_output as pipe:
            while data := pipe.read1():  # type: ignore[attr-defined]
                self._events.put((rank, ("print", "raw", decoder.decode(data))))

    def tell(self, rank: int, *message: Any) -> None:
        self._senders[rank].send(*message)

    def events(self, seconds: float) -> Iterator[Event]:
        """Wait up to `seconds` for an event, and yield those that have arrived by then."""
        with contextlib.suppress(queue.Empty):
            yield self._events.get(timeout=seconds)
            for _ in range(self._events.qsize()):
                yield self._events.get_nowait()

    def stop(self) -> None:
        """End the ranks. What they said last is still in `events` afterwards."""
        self._stopped.set()
        self.processes.stop()
        deadline = time.monotonic() + 1  # A daemon that a rank left behind may hold a pipe open.
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        for sender in self._senders:
            sender.close()
        shutil.rmtree(self.job.scratch, ignore_errors=True)
