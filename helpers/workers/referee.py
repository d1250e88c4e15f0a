"""Following a launch from the caller, and deciding when and how it ends."""

import time
from typing import Any

from helpers.workers import advice, reports
from helpers.workers.bars import Bar
from helpers.workers.crew import Crew
from helpers.workers.errors import CollectiveError, WorkerError
from helpers.workers.ledger import Ledger
from helpers.workers.messages import Failure, Position
from helpers.workers.output import OrderedOutput
from helpers.workers.store import CallerStore
from helpers.workers.system import crash_log

GRACE = 2.0  # Seconds for which an error that is already certain waits for a fuller explanation.
QUIET = 0.5  # Seconds without a word from any rank, after which we ask what they are doing.
IDLE = 0.03  # A rank that uses less of a core than this is not computing.


class Referee:
    def __init__(self, crew: Crew, timeout: float | None) -> None:
        self.crew, self.timeout = crew, timeout
        self.ranks = range(crew.job.world_size)
        self.output = OrderedOutput(len(self.ranks))
        self.bar = Bar()
        self.ledger = Ledger()
        self.store = CallerStore(lambda rank, *answer: crew.tell(rank, "answer", *answer))
        self.results: dict[int, bytes] = {}
        self.failures: dict[int, Failure] = {}
        self._gone: dict[int, float] = {}
        self._positions: dict[int, Position] = {}
        self._earlier_positions: dict[int, Position] = {}
        self._last_word = time.monotonic()
        self._began: float | None = None
        self._doomed_since: float | None = None

    def follow(self) -> list[bytes]:
        """Return each rank's pickled result, or raise the error that explains why there is none."""
        try:
            while True:
                self._hear(0.1)
                self.crew.processes.check()
                self._judge_faults()
                if len(self.results) == len(self.ranks):
                    return [self.results[rank] for rank in self.ranks]
                self._judge_time()
        except KeyboardInterrupt:
            message = f"the launch was interrupted, and its ranks were stopped.\n{self._survey()}"
            raise KeyboardInterrupt(message) from None

    def close(self) -> None:
        """Show what the stopped ranks had still printed."""
        for rank, (kind, *details) in self.crew.events(0):
            if kind == "print":
                self.output.write(rank, *details)
        self.bar.close()
        self.output.close()

    def _hear(self, seconds: float) -> None:
        for rank, (kind, *details) in self.crew.events(seconds):
            self._note(rank, kind, details, time.monotonic())

    def _note(self, rank: int, kind: str, details: list[Any], now: float) -> None:
        if kind in ("call", "store", "returned"):
            self._last_word, self._positions, self._earlier_positions = now, {}, {}
        if kind == "call":
            self.ledger.add(rank, details[0])
        elif kind == "store":
            self.store.handle(rank, *details)
        elif kind == "print":
            self.output.write(rank, *details)
        elif kind == "progress":
            self.bar.show(details[0], source=rank)
        elif kind == "position":
            self._positions[rank] = details[0]
        elif kind == "ready":
            self._began = self._began or now
        elif kind == "returned":
            self.results[rank] = details[0]
        elif kind == "failed":
            self.failures[rank] = details[0]
        elif kind == "gone":
            self._gone[rank] = now

    def _judge_faults(self) -> None:
        now = time.monotonic()
        for rank in self._gone.keys() - self.results.keys() - self.failures.keys():
            code = self.crew.processes.exit_code(rank)
            if code is not None or now > self._gone[rank] + GRACE:
                log, last = crash_log(self.crew.job, rank), self.ledger.last.get(rank)
                message = reports.death_message(code, log, last)
                self.failures[rank] = Failure(self._gone[rank], False, message)

        dispute = self.ledger.dispute(self.results)
        if not dispute and not self.failures:
            return
        self._doomed_since = self._doomed_since or now
        patient = now < self._doomed_since + GRACE
        if dispute:  # It comes first, since gloo answers a mismatch by aborting or raising.
            heard = {*dispute.calls, *self.results, *self.failures}
            if not patient or heard >= set(dispute.members):
                raise CollectiveError(
                    reports.dispute_message(dispute, self.results, len(self.ranks))
                )
            return
        first = min(self.failures, key=lambda r: (self.failures[r].lost_a_peer, self.failures[r]))
        if self.failures[first].lost_a_peer and patient:
            return
        # An earlier failure, or the announcement that explains this one, may be on its way.
        if now > self._doomed_since + 0.15:
            failure = self.failures[first]
            raise WorkerError(
                f"rank {first} {failure.message}{self._left()}", first, failure.reason
            )

    def _left(self) -> str:
        """Name the lines at which the ranks that did not fail were left waiting."""
        waits = {r: state for r, state in self._waits().items() if r not in self.failures}
        unexplained = any(rank in self._gone for rank in self.failures)
        return f"\nLeft waiting:\n{reports.table(waits)}" if waits and unexplained else ""

    def _judge_time(self) -> None:
        now = time.monotonic()
        if self._began is None or self._doomed_since is not None:
            return
        if self.timeout is not None and now > self._began + self.timeout:
            raise TimeoutError(
                f"the ranks had not finished after {self.timeout:g} s.\n"
                f"{self._survey()}\n{advice.TIMEOUT}"
            )
        if now < self._last_word + QUIET or not self.crew.job.watch:
            return
        waits = self._waits()
        if set(waits) >= set(self._running()):
            if all(self._is_stuck(rank) for rank in self._running()):
                states = waits | dict.fromkeys(self.results, reports.RETURNED)
                raise CollectiveError(
                    "every rank that is still running waits for another, so none can go on.\n"
                    f"{reports.table(states)}\n{advice.DEADLOCK}"
                )
            self._earlier_positions = self._positions
            self._ask_positions()
        self._last_word = now

    def _running(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.results]

    def _waits(self) -> dict[int, str]:
        calls = self.ledger.unanswered().items()
        waits = {rank: reports.call_state(call, len(self.ranks)) for rank, call in calls}
        groups = self.store.waiting().items()
        return waits | {rank: f"new_group()  {where}" for rank, where in groups}

    def _is_stuck(self, rank: int) -> bool:
        """An unanswered call alone proves nothing: it may be asynchronous."""
        before, after = self._earlier_positions.get(rank), self._positions.get(rank)
        if not (before and after and before.communicating and after.communicating):
            return False
        return after.cpu_seconds - before.cpu_seconds < IDLE * (after.when - before.when)

    def _ask_positions(self) -> None:
        self._positions = {}
        for rank in self._running():
            self.crew.tell(rank, "position")

    def _survey(self) -> str:
        """Ask each rank for its current line."""
        if self._began is None:
            return "  The ranks were still starting."
        self._ask_positions()
        seen: dict[int, Position] = {}
        deadline = time.monotonic() + 1
        while set(self._running()) - set(seen) and time.monotonic() < deadline:
            for rank, (kind, *details) in self.crew.events(0.05):
                self._note(rank, kind, details, time.monotonic())
                seen |= self._positions
        states = dict.fromkeys(self.ranks, "does not answer")
        states |= {rank: position.where or "is in PyTorch" for rank, position in seen.items()}
        return reports.table(states | dict.fromkeys(self.results, reports.RETURNED))
