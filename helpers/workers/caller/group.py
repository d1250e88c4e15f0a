"""The ranks of one launch, and one queue of everything that they say."""

import contextlib
import queue
import shutil
from collections.abc import Iterator

from helpers.workers.caller.connection import Inbox, RankConnection
from helpers.workers.caller.forked import ForkedRanks
from helpers.workers.caller.spawned import SpawnedRanks
from helpers.workers.messages import Job, Start, ToCaller, ToRank


class RankGroup:
    """Starts and stops the ranks of one launch, forked or spawned, and carries their messages."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.processes = ForkedRanks() if job.start_method == "fork" else SpawnedRanks()
        self._inbox: Inbox = queue.SimpleQueue()
        self._connections: list[RankConnection] = []

    def start(self) -> None:
        for rank, connection in enumerate(self.processes.start(self.job)):
            self._connections.append(connection)
            connection.begin(Start(rank, self.job), self._inbox)

    def send(self, rank: int, message: ToRank) -> None:
        self._connections[rank].send(message)

    def receive(self, seconds: float) -> Iterator[tuple[int, ToCaller]]:
        """Wait up to `seconds` for a message, and yield those that have arrived by then."""
        batches = []
        with contextlib.suppress(queue.Empty):
            batches.append(self._inbox.get(timeout=seconds))
            for _ in range(self._inbox.qsize()):
                batches.append(self._inbox.get_nowait())
        for rank, batch in batches:
            for message in batch:
                yield rank, message

    def stop(self, reusable: set[int]) -> None:
        """End or keep the ranks. What they said last can still be received afterwards."""
        self.processes.stop(reusable)
        shutil.rmtree(self.job.scratch, ignore_errors=True)
