"""Reading a run's events as they come, and deciding when it is over."""

import io
import pickle
import time

from helpers.rehearsal import events
from helpers.rehearsal.processes import Processes
from helpers.rehearsal.run import Log, Run
from helpers.workers import bars, messages, pipes
from helpers.workers.collectives.checker import CollectiveChecker
from helpers.workers.collectives.reports import Wait
from helpers.workers.errors import CollectiveError, WorkerError

GRACE = 3.0  # Seconds for which the other ranks may go on after one has crashed or been stopped.
EMPTY_EPOCHS = 15.0  # Seconds for the empty epochs that follow the last step.
JOINING = 30.0  # Seconds to wait for ranks that a script starts in a way that we cannot count.


class Follower:
    """Fills `run` with the events of its processes, until nothing more can be learnt."""

    def __init__(self, processes: Processes, as_torchrun: bool, label: str) -> None:
        self._processes, self._label = processes, label
        self.run = Run(processes.plan, as_torchrun=as_torchrun)
        self._reader = events.Reader(processes.plan)
        self._checker: CollectiveChecker | None = None
        self._exits: dict[int, int | None] = {}  # Of the processes that we started, by id.
        self._blocked: dict[int, bool] = {}
        self._since: dict[str, float] = {}

    def follow(self, deadline: float) -> None:
        """Read the events until the run is over or `deadline` passes, with a line of progress."""
        bar, start = bars.Bar(), time.monotonic()
        try:
            while not self._is_over():
                if time.monotonic() > deadline:
                    self.run.stopped_early = "the time limit"
                    return
                if (text := f"{self._progress()}, {time.monotonic() - start:.0f} s") != bar.text:
                    bar.show(text)
                time.sleep(0.02)
        except KeyboardInterrupt:
            self._read()  # What happened since the last look belongs in the report too.
            raise
        finally:
            bar.close()

    def _progress(self) -> str:
        if not (ranks := [log for log in self.run.ranks() if log.backwards()]):
            return f"{self._label}: waiting for the first batch"
        steps, batches = len(ranks[0].steps()), len(ranks[0].backwards())
        last = self.run.plan.stop_after or self.run.plan.steps
        return f"{self._label}: step {steps} of {last}, batch {batches}"

    def _is_over(self) -> bool:
        """Read the new events, and return whether the run has ended, hung or crashed."""
        run = self.run
        # Before reading, so that whatever a process said before it ended is known.
        exits = self._exits = self._processes.exit_codes()
        launch_error = self._processes.launch_error
        self._read()
        if not (exits or self._processes.is_a_function):
            return False  # The fork server has not yet said which processes it started.
        for pid, code in exits.items():
            log = run.logs.setdefault(pid, Log(pid=pid))
            if code is not None and (log.runs_empty_epochs or not log.has_ended()):
                log.add(events.Crashed("", _describe_exit(code)) if code else events.Finished())
                if self._checker and log.rank is not None and not code:
                    self._checker.add(log.rank, messages.Returned(b""))
        if run.as_torchrun and not run.plan.stop_after and self._is_not_for_torchrun():
            run.wrong_start = True
            return True
        if (ranks := run.ranks()) and all(log.of(events.Stopped) for log in ranks) and not run.hang:
            return launch_error is not None or self._has_seen_the_empty_epochs()
        # A mismatch comes before a crash, since gloo answers one by aborting or raising.
        if self._checker and (error := self._checker.mismatch() or self._checker.deadlock()):
            run.hang = error
            return self._has_lasted("hang", 0.3)  # Another rank's call may be on its way.
        if run.hang:
            return True
        if launch_error:
            return self._record_launch_error(launch_error)
        if run.of(events.Crashed):
            return self._have_all_ended() or self._has_lasted("crash", GRACE)
        return self._have_all_ended() or self._cannot_join() or self._waits_for_a_stopped_rank()

    def _has_seen_the_empty_epochs(self) -> bool:
        ranks = self.run.ranks()
        entries = [log.entries[: log.entries.index(log.of(events.Stopped)[0])] for log in ranks]
        if any(Log(before).has_saved() for before in entries):
            return True  # Saving was seen in the real epochs, so the empty ones can add little.
        if self._checker and self._checker.mismatch():
            return True
        some_run = any(log.runs_empty_epochs for log in ranks)
        return not some_run or self._has_lasted("empty epochs", EMPTY_EPOCHS)

    def _read(self) -> None:
        """Add each new event to its process's log, and each collective to the check for hangs."""
        for pid, event in self._reader.new_events():
            log = self.run.logs.setdefault(pid, Log(pid=pid))
            if not isinstance(event, events.Announced):
                log.add(event)
            if isinstance(event, events.Recorded):
                self.run.records[pid] = pickle.loads(event.file.read_bytes())
                event.file.unlink()
            elif isinstance(event, events.Joined):
                log.rank = event.rank
                self._checker = self._checker or CollectiveChecker(event.world_size)
            elif isinstance(event, events.Announced) and self._checker and log.rank is not None:
                for message in next(pipes.read_batches(io.BytesIO(event.data)), []):
                    self._checker.add(log.rank, message)
                    if isinstance(message, messages.Status):
                        self._blocked[log.rank] = not message.main_thread_working

    def _is_not_for_torchrun(self) -> bool:
        """Return whether the script starts ranks of its own, or trains with no group."""
        started = self._exits
        logs = self.run.logs.items()
        if any(log.rank is not None for pid, log in logs if pid not in started):
            return True
        if joined := self.run.of(events.Joined):
            return joined[0].world_size == 1 < self.run.plan.devices
        if any(log.of(events.Crashed) for pid, log in logs if pid not in started):
            return True
        return bool(self.run.of(events.Spawning) or self.run.of(events.Backward))

    def _have_all_ended(self) -> bool:
        ranks, joined = self.run.joined(), self.run.of(events.Joined)
        if ranks and len(ranks) >= joined[0].world_size:
            return all(log.has_ended() for log in ranks)
        started = self._started_logs()
        return bool(started) and all(log.has_ended() for log in started)

    def _record_launch_error(self, error: BaseException) -> bool:
        if isinstance(error, CollectiveError):
            self.run.hang = error
        elif isinstance(error, WorkerError) and error.death:
            log = next((log for log in self.run.joined() if log.rank == error.rank), None)
            died = events.Crashed("", error.death)
            (log or self.run.logs.setdefault(0, Log())).entries.append(died)
        else:
            raise error
        return True

    def _cannot_join(self) -> bool:
        """Notice a group that waits for ranks which nobody starts, such as another machine's."""
        ranks = self.run.joined()
        if not ranks or self.run.of(events.GroupReady):
            return False
        first = ranks[0].of(events.Joined)[0]
        missing = sorted(set(range(first.world_size)) - {log.rank for log in ranks})
        counts = [spawning.processes for spawning in self.run.of(events.Spawning)]
        if self.run.as_torchrun:
            counts = [sum(not log.has_ended() for log in self._started_logs())]
        all_are_here = len(ranks) >= sum(counts) if counts else self._has_lasted("join", JOINING)
        if not missing or not all_are_here:
            return False
        advice = (
            "Let every process call init_process_group, with the rank and the world size of its "
            "environment. To rehearse a job for several machines, pass the arguments for one."
        )
        self.run.hang = CollectiveError(
            f"init_process_group waits for {first.world_size} ranks, but no process joins as "
            f"rank {missing[0]}.",
            advice=advice,
            place=first.place,
        )
        return True

    def _started_logs(self) -> list[Log]:
        return [self.run.logs.get(pid, Log()) for pid in self._exits]

    def _waits_for_a_stopped_rank(self) -> bool:
        """Return whether the ranks that still run all wait for one that we have stopped."""
        # Ranks can reach the last step at different times, as they do under `join()`.
        waits = self._checker.waits() if self._checker else {}
        running = [log.rank for log in self.run.joined() if not log.has_ended()]
        all_wait = all(rank in waits and self._blocked.get(rank) for rank in running)
        if self.run.of(events.Stopped) and all_wait:
            if over := self._has_lasted("stopped", GRACE):
                self._blame_the_waiting_rank(waits)
            return over
        self._since.pop("stopped", None)
        return False

    def _blame_the_waiting_rank(self, waits: dict[int, Wait]) -> None:
        """Report a hang, since after the same steps no rank should wait for a collective."""
        ranks = self.run.joined()
        if self.run.observed("join") or len({len(log.steps()) for log in ranks}) > 1:
            return
        calls = self._checker.calls.unanswered() if self._checker else {}
        # In a pipeline, one rank waits for the very backward pass at which we stopped another.
        in_transfer = {rank for rank, call in calls.items() if call.name in ("send", "recv")}
        waiting = {log.rank or 0 for log in ranks if not log.has_ended()} - in_transfer
        if not waiting:
            return
        rank = min(waiting)
        advice = "Every rank must call the same collectives. Look for one inside an `if`."
        self.run.hang = CollectiveError(
            f"rank {rank} waits in {waits[rank]}\n"
            f"The other ranks have gone on to the next step without it.",
            advice=advice,
            place=waits[rank].place,
        )

    def _has_lasted(self, state: str, seconds: float) -> bool:
        """Return whether `seconds` have passed since this was first asked about `state`."""
        return time.monotonic() > self._since.setdefault(state, time.monotonic()) + seconds


def _describe_exit(code: int) -> str:
    return f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
