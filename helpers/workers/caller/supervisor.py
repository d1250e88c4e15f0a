"""Following a launch from the caller, and deciding when and how it ends."""

import sys
import time

from helpers.workers import messages
from helpers.workers.bars import Bar
from helpers.workers.caller.group import RankGroup
from helpers.workers.caller.output import RankOutput
from helpers.workers.collectives import reports
from helpers.workers.collectives.checker import CollectiveChecker
from helpers.workers.errors import WorkerError
from helpers.workers.failures import describe_exit
from helpers.workers.store import CallerStore

GRACE = 2.0  # Seconds for which an error that is already certain waits for a fuller explanation.
_TIMEOUT_ADVICE = "Raise `timeout` if the work is only slow; otherwise look at the lines above."


def _show_notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Supervisor:
    """Handles the ranks' messages until all have returned, or a fault ends the launch."""

    def __init__(self, group: RankGroup, timeout: float | None) -> None:
        self.group, self.timeout = group, timeout
        self.ranks = range(group.job.world_size)
        self.outputs = [RankOutput(rank) for rank in self.ranks]
        self.bar = Bar()
        self.store = CallerStore(group.send)
        self.checker = CollectiveChecker(
            len(self.ranks), self._ask_status, self.store.waiting, _show_notice
        )
        self.results: dict[int, messages.Returned] = {}
        self.failures: dict[int, messages.Failed] = {}
        self._disconnected_at: dict[int, float] = {}
        self._ready_at: float | None = None
        self._first_fault_at: float | None = None

    def follow(self) -> list[bytes]:
        """Return each rank's pickled result, or raise the error that explains why there is none."""
        try:
            while True:
                for rank, message in self.group.receive(0.1):
                    self._handle(rank, message)
                self.group.check_server()
                self._record_deaths()
                self._raise_first_fault()
                if self._first_fault_at is not None:
                    continue
                if len(self.results) == len(self.ranks):
                    return [self.results[rank].result for rank in self.ranks]
                self._check_timeout()
                if self.group.job.watch and self._ready_at and (error := self.checker.deadlock()):
                    raise error
        except KeyboardInterrupt:
            lines = self._current_lines()
            raise KeyboardInterrupt(
                f"the launch was interrupted, and its ranks were stopped.\n{lines}"
            ) from None

    @property
    def has_begun(self) -> bool:
        """Whether any rank has got as far as the user's function."""
        return self._ready_at is not None

    def reusable_ranks(self) -> set[int]:
        """Return the warm ranks that may serve another launch, once this one has succeeded.

        If a collective is still open, there are none, because it would block their reset.
        """
        offered = {rank for rank, returned in self.results.items() if returned.reusable}
        return set() if self.checker.waits() else offered

    def close(self) -> None:
        """Show what the stopped ranks had still printed."""
        for rank, message in self.group.receive(0):
            if isinstance(message, messages.Printed | messages.Displayed):
                self.outputs[rank].write(message)
        self.bar.close()
        for output in self.outputs:
            output.close()

    def _handle(self, rank: int, message: messages.ToCaller) -> None:
        self.checker.add(rank, message)
        match message:
            case messages.Printed() | messages.Displayed():
                self.outputs[rank].write(message)
            case messages.StoreRequest():
                self.store.handle(rank, message)
            case messages.Progress():
                self.bar.show(message.text, source=rank)
            case messages.Notice():
                _show_notice(f"[rank {rank}] {message.text}")
            case messages.Ready():
                self._ready_at = self._ready_at or time.monotonic()
            case messages.Returned():
                self.results[rank] = message
            case messages.Failed():
                self.failures[rank] = message
            case messages.Disconnected():
                self._disconnected_at[rank] = time.monotonic()

    def _running(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.results]

    def _record_deaths(self) -> None:
        """Record a failure for each rank whose pipe closed before it sent a result."""
        for rank in self._disconnected_at.keys() - self.results.keys() - self.failures.keys():
            code, when = self.group.exit_code(rank), self._disconnected_at[rank]
            if code is not None or time.monotonic() > when + GRACE:
                log, last = self.group.job.crash_log(rank), self.checker.calls.last_call.get(rank)
                self.failures[rank] = describe_exit(code, log, last, when)

    def _raise_first_fault(self) -> None:
        """Raise the error that started a failure, once its explanation has arrived.

        One fault soon causes others: when a rank raises, the rest lose their connection to it.
        """
        mismatch = self.checker.calls.find_mismatch()
        if not mismatch and not self.failures:
            return
        now = time.monotonic()
        self._first_fault_at = self._first_fault_at or now
        can_wait = now < self._first_fault_at + GRACE
        if mismatch:  # It comes first, since gloo answers a mismatch by aborting or raising.
            heard_from = {*mismatch.calls, *self.results, *self.failures}
            if not can_wait or heard_from >= set(mismatch.members):
                raise reports.mismatch_error(mismatch, self.results, len(self.ranks))
            return
        rank, failure = min(self.failures.items(), key=lambda f: (f[1].lost_a_peer, f[1].when))
        if failure.lost_a_peer and can_wait:
            return
        # An earlier failure, or the announcement that explains this one, may be on its way.
        if now > self._first_fault_at + 0.15:
            message = f"rank {rank} {failure.message}{self._left_waiting()}"
            raise WorkerError(message, rank, failure.reason, failure.death, failure.place)

    def _left_waiting(self) -> str:
        """Name the lines at which ranks wait for one that died, and so left no traceback."""
        waits = {r: wait for r, wait in self.checker.waits().items() if r not in self.failures}
        if waits and any(rank in self._disconnected_at for rank in self.failures):
            return f"\nLeft waiting:\n{reports.table(waits)}"
        return ""

    def _check_timeout(self) -> None:
        if self.timeout and self._ready_at and time.monotonic() > self._ready_at + self.timeout:
            raise TimeoutError(
                f"the ranks had not finished after {self.timeout:g} s.\n"
                f"{self._current_lines()}\n{_TIMEOUT_ADVICE}"
            )

    def _ask_status(self, rank: int) -> None:
        self.group.send(rank, messages.AskStatus())

    def _current_lines(self) -> str:
        """Ask each rank for its current line, and return the answers as a table."""
        if self._ready_at is None:
            return "  The ranks were still starting."
        for rank in self._running():
            self._ask_status(rank)
        lines: dict[int, str] = {}
        deadline = time.monotonic() + GRACE
        while set(self._running()) - set(lines) and time.monotonic() < deadline:
            for rank, message in self.group.receive(0.05):
                self._handle(rank, message)
                if isinstance(message, messages.Status):
                    lines[rank] = message.where or "is in PyTorch"
        silent = dict.fromkeys(self.ranks, "does not answer")
        return reports.table(silent | lines | dict.fromkeys(self.results, reports.RETURNED))
