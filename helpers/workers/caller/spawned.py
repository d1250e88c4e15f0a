"""Ranks that are each a Python of their own. This works on every system."""

from collections.abc import Iterator

from helpers.workers.caller.connection import RankConnection
from helpers.workers.caller.process import RankProcess, stop_all
from helpers.workers.caller.warm_pool import current_pool, uses_warm_ranks
from helpers.workers.messages import Job


class SpawnedRanks:
    """The processes of one launch: warm ones from the pool if possible, and otherwise new ones."""

    def __init__(self) -> None:
        self._processes: list[RankProcess] = []
        self._pool = current_pool()
        self._warm = False

    def start(self, job: Job) -> Iterator[RankConnection]:
        self._warm = uses_warm_ranks(job)
        if self._warm:
            self._processes = self._pool.take(job.world_size)
        for rank in range(len(self._processes), job.world_size):
            self._processes.append(RankProcess(rank, warm=False))
        return (process.connection for process in self._processes)

    def exit_code(self, rank: int) -> int | None:
        return self._processes[rank].exit_code()

    def check(self) -> None:
        """Do nothing. Unlike forked ranks, these have no server that could die."""

    def stop(self, reusable: set[int]) -> None:
        """End the ranks, except those that the next launch may use."""
        kept = []
        try:
            for rank in sorted(reusable):
                if self._processes[rank].connection.start_reset():
                    kept.append(self._processes[rank])
        finally:
            stop_all([process for process in self._processes if process not in kept])
            if self._warm:
                self._pool.give_back(kept, wanted=len(self._processes))
