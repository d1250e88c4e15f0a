"""Deciding that no rank can go on.

Announcements alone cannot show it: a call without a counterpart may be asynchronous, and its rank
may only be slow. So when the ranks fall silent, the caller asks each for its status, in rounds.
"""

import time
from collections.abc import Collection

from helpers.workers.messages import Status

QUIET = 0.5  # Seconds without a call from any rank before a round, and between rounds.
IDLE = 0.03  # A rank that uses less of a core than this is not computing.
# If a rank's call has its counterpart, the data may just be on its way. That takes more evidence.
ROUNDS_IF_ALL_ANSWERED = 4
ROUNDS_BEFORE_NOTICE = 20


class DeadlockDetector:
    """Compares the ranks' statuses from round to round, to tell blocked ranks from slow ones."""

    def __init__(self) -> None:
        self.latest: dict[int, Status] = {}
        self._previous: dict[int, Status] = {}
        self._asked = False
        self._quiet_since = time.monotonic()
        self._blocked_rounds = 0  # In a row, in which all threads of all ranks were blocked.
        self._main_blocked_rounds = 0  # In a row, in which at least the main threads were.

    def note_progress(self) -> None:
        self.latest, self._previous, self._asked = {}, {}, False
        self._quiet_since = time.monotonic()
        self._blocked_rounds = self._main_blocked_rounds = 0

    def start_round(self) -> None:
        self.latest, self._previous, self._asked = {}, self.latest, True
        self._quiet_since = time.monotonic()

    def add_status(self, rank: int, status: Status) -> None:
        if self._asked:  # Otherwise it answers a question from before the last progress.
            self.latest[rank] = status

    def is_due(self, running: Collection[int]) -> bool:
        """Return whether this round is over, so that it can be judged and the next can start."""
        # A round ends only when every rank has answered, however busy the machine is.
        if self._asked and not self.latest.keys() >= set(running):
            return False
        return time.monotonic() > self._quiet_since + QUIET

    def is_deadlocked(
        self, running: Collection[int], unanswered: Collection[int], request_dropped: bool
    ) -> bool:
        """Judge the round that has just ended. `unanswered` are the ranks with an open call."""
        if not all(self._waits(rank, rank in unanswered) for rank in running):
            self._blocked_rounds = self._main_blocked_rounds = 0
            return False
        self._main_blocked_rounds += 1
        if any(self._may_still_act(rank, request_dropped) for rank in running):
            self._blocked_rounds = 0
            return False
        self._blocked_rounds += 1
        return set(running) <= set(unanswered) or self._blocked_rounds >= ROUNDS_IF_ALL_ANSWERED

    def threads_to_mention(self) -> dict[int, tuple[str, ...]]:
        """Name each rank's threads that could still end a long wait. Empty in all but one round."""
        if self._main_blocked_rounds != ROUNDS_BEFORE_NOTICE:
            return {}
        return {r: s.working_threads for r, s in self.latest.items() if s.working_threads}

    def _waits(self, rank: int, has_open_call: bool) -> bool:
        if rank not in self._previous:
            return False
        return all(
            (status.in_wait or (has_open_call and status.communicating))
            and not status.main_thread_working
            for status in (self._previous[rank], self.latest[rank])
        )

    def _may_still_act(self, rank: int, request_dropped: bool) -> bool:
        """Return whether a waiting rank still uses the CPU, or has a thread that could send."""
        before, after = self._previous[rank], self.latest[rank]
        computing = after.cpu_seconds - before.cpu_seconds >= IDLE * (after.when - before.when)
        if request_dropped and before.in_wait and after.in_wait:
            computing = False  # gloo's own thread spins on a message whose buffer is gone.
        return computing or bool(before.working_threads or after.working_threads)
