"""The ranks of one launch, and one queue of everything that they say."""

import contextlib
import queue
import shutil
from collections.abc import Iterator

from helpers.workers.caller import forked, warm_pool
from helpers.workers.caller.process import Inbox, RankProcess, SpawnedRank, stop_all
from helpers.workers.messages import Job, ToCaller, ToRank
from helpers.workers.pipes import encode


class RankGroup:
    """Starts and stops the ranks of one launch, and carries their messages.

    The ranks are forks of the server, warm ones from the pool, or else new Pythons.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._server = forked.ensure_server() if job.start_method == "fork" else None
        # An nccl rank touches CUDA, which cannot be undone.
        is_warm = not self._server and job.backend == "gloo" and warm_pool.reuse_is_on()
        self.pool = warm_pool.current_pool() if is_warm else None
        self._warm: list[SpawnedRank] = []
        self._processes: list[RankProcess] = []
        self._inbox: Inbox = queue.SimpleQueue()

    def start(self) -> None:
        """Start the ranks and send them the job, without waiting for them."""
        encoded_job = encode(self.job)
        if self.pool:
            self._warm = self.pool.take(self.job.world_size)
            self._processes += self._warm
        for rank in range(self.job.world_size):
            if self._server:
                self._processes.append(forked.ForkedRank(rank, self._server, self.job.scratch))
            elif not self.pool:
                self._processes.append(SpawnedRank(rank, warm=False))
            self._processes[rank].begin(encoded_job, self._inbox)

    def check_server(self) -> None:
        """Raise if the ranks come from a fork server, and it has died."""
        if self._server and not self._server.forks.is_alive():
            raise self._server.describe_death()

    def exit_code(self, rank: int) -> int | None:
        return self._processes[rank].exit_code()

    def send(self, rank: int, message: ToRank) -> None:
        self._processes[rank].send(message)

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
        """End the ranks, except the `reusable` ones. What they said last can still be received."""
        kept = []
        try:
            for process in self._warm:
                if process.rank in reusable and process.start_reset():
                    kept.append(process)
        finally:
            stop_all([process for process in self._processes if process not in kept])
            if self.pool:
                self.pool.give_back(kept, wanted=len(self._warm))
        shutil.rmtree(self.job.scratch, ignore_errors=True)
