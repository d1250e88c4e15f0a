"""The caller's diagnosis of hangs. It sees only messages, so `rehearse` can use it too.

A mismatch shows in the announcements. A deadlock does not: a call without a counterpart may be
asynchronous, and its rank may only be slow. So when the ranks fall silent, the caller asks each for
its status, in rounds.
"""

import time
from collections.abc import Callable, Collection, Mapping

from helpers.workers import messages
from helpers.workers.collectives import reports
from helpers.workers.collectives.matching import CallMatcher
from helpers.workers.errors import CollectiveError

QUIET = 0.5  # Seconds without a call from any rank before a round, and between rounds.
IDLE = 0.03  # A rank that uses less of a core than this is not computing.
# If a rank's call has its counterpart, the data may just be on its way. That takes more evidence.
ROUNDS_IF_ALL_ANSWERED = 4
ROUNDS_BEFORE_NOTICE = 20


class CollectiveChecker:
    """Finds ranks whose collectives do not match, or that all wait for each other.

    Give it every message with `add`, and call `mismatch` and `deadlock` a few times a second.

    `ask_status(rank)` must lead to a `Status` from that rank. It can do nothing if ranks send one
    unasked. `store_waits()` gives the ranks that wait in the key-value store.
    """

    def __init__(
        self,
        world_size: int,
        ask_status: Callable[[int], None] = lambda rank: None,
        store_waits: Callable[[], Mapping[int, messages.StoreRequest]] = dict,
        notify: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.world_size = world_size
        self._ask_status, self._store_waits, self._notify = ask_status, store_waits, notify
        self.calls = CallMatcher()
        self._rounds = _StatusRounds()

    def add(self, rank: int, message: object) -> None:
        match message:
            case messages.Call():
                self.calls.add_call(rank, message)
            case messages.NewGroup():
                self.calls.add_group(rank, message)
            case messages.DroppedRequest():
                self.calls.dropped[rank] = message.where
            case messages.Returned():
                self.calls.add_return(rank, message)
            case messages.Status():
                self._rounds.add_status(rank, message)
        if isinstance(message, messages.Call | messages.Returned | messages.StoreRequest):
            self._rounds = _StatusRounds()  # A rank has got further, so the evidence starts anew.

    def mismatch(self) -> CollectiveError | None:
        """Return the error for calls that can never match, if there are any."""
        if found := self.calls.find_mismatch():
            return reports.mismatch_error(found, self.calls.returned, self.world_size)
        return None

    def deadlock(self) -> CollectiveError | None:
        """Return the error for ranks that all wait for each other, once that is certain."""
        running = [rank for rank in range(self.world_size) if rank not in self.calls.returned]
        if not running or not self._rounds.is_due(running):
            return None
        waits = self.waits()
        dropped = self.calls.dropped
        # A call that has its counterparts will end, unless a request was dropped. So a rank with no
        # open call is at work, and need not be asked.
        if not dropped and not waits.keys() >= set(running):
            return None
        if self._rounds.is_deadlocked(running, waits, request_dropped=bool(dropped)):
            lines = {rank: self._rounds.latest[rank].where for rank in running}
            return reports.deadlock_error(waits, lines, self.calls.returned, dropped)
        if threads := self._rounds.threads_to_mention():
            self._notify(reports.thread_notice(waits, threads))
        self._rounds.start_round()
        for rank in running:
            self._ask_status(rank)
        return None

    def waits(self) -> dict[int, reports.Wait]:
        """Map each rank to its call that no other rank has answered, if it has one."""
        unanswered = self.calls.unanswered().items()
        waits = {rank: reports.in_call(call, self.world_size) for rank, call in unanswered}
        for rank, request in self._store_waits().items():
            waits[rank] = reports.Wait(request.activity, request.where)
        return waits


class _StatusRounds:
    """Compares the ranks' statuses from round to round, to tell blocked ranks from slow ones."""

    def __init__(self) -> None:
        self.latest: dict[int, messages.Status] = {}
        self._previous: dict[int, messages.Status] = {}
        self._asked = False
        self._quiet_since = time.monotonic()
        self._blocked_rounds = 0  # Rounds in a row in which all threads of all ranks were blocked.
        self._main_blocked_rounds = 0  # Rounds in a row in which at least the main threads were.

    def start_round(self) -> None:
        self.latest, self._previous, self._asked = {}, self.latest, True
        self._quiet_since = time.monotonic()

    def add_status(self, rank: int, status: messages.Status) -> None:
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
        """Return whether the rank waited for other ranks in both of the last two rounds."""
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
