"""The caller's diagnosis of hangs. It sees only messages, and so does not mind how they travel."""

from collections.abc import Callable, Mapping

from helpers.workers import messages
from helpers.workers.collectives import reports
from helpers.workers.collectives.deadlock import DeadlockDetector
from helpers.workers.collectives.matching import CallMatcher
from helpers.workers.errors import CollectiveError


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
        self._detector = DeadlockDetector()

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
                self._detector.add_status(rank, message)
        if isinstance(message, messages.Call | messages.Returned | messages.StoreRequest):
            self._detector.note_progress()

    def mismatch(self) -> CollectiveError | None:
        """Return the error for calls that can never match, if there are any."""
        if found := self.calls.find_mismatch():
            return reports.mismatch_error(found, self.calls.returned, self.world_size)
        return None

    def deadlock(self) -> CollectiveError | None:
        """Return the error for ranks that all wait for each other, once that is certain."""
        running = [rank for rank in range(self.world_size) if rank not in self.calls.returned]
        if not running or not self._detector.is_due(running):
            return None
        waits = self.waits()
        dropped = self.calls.dropped
        # A call that has its counterparts will end, unless a request was dropped. So a rank with no
        # open call is at work, and need not be asked.
        if not dropped and not waits.keys() >= set(running):
            return None
        if self._detector.is_deadlocked(running, waits, request_dropped=bool(dropped)):
            lines = {rank: self._detector.latest[rank].where for rank in running}
            return reports.deadlock_error(waits, lines, self.calls.returned, dropped)
        if threads := self._detector.threads_to_mention():
            self._notify(reports.thread_notice(waits, threads))
        self._detector.start_round()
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
