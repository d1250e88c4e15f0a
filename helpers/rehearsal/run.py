"""What was seen in one run of the target: each process's events, and how the run ended."""

from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Any, TypeVar

from helpers.rehearsal import events
from helpers.rehearsal.replay import Record
from helpers.workers.errors import CollectiveError

T = TypeVar("T")
_ENDINGS = (events.Stopped, events.Finished, events.Crashed)


@dataclass
class Log:
    """The events of one process, in order."""

    entries: list[Any] = field(default_factory=list)
    pid: int = 0
    rank: int | None = None
    goes_on: bool = False  # With empty epochs, after it was stopped.

    def add(self, event: Any) -> None:
        """Empty epochs are our doing, so a crash in them is no finding. Only their files count."""
        if not self.goes_on or isinstance(event, events.Wrote | events.Snapshot):
            self.entries.append(event)
        if isinstance(event, _ENDINGS):
            self.goes_on = isinstance(event, events.Stopped) and event.goes_on

    def has_saved(self) -> bool:
        since_a_step = dropwhile(lambda event: not isinstance(event, events.Step), self.entries)
        return any(
            isinstance(e, events.Wrote) and events.is_checkpoint(e.path) for e in since_a_step
        )

    def noticed(self, what: str) -> list[events.Observation]:
        return [notice for notice in self.of(events.Observation) if notice.what == what]

    def of(self, kind: type[T]) -> list[T]:
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def has_ended(self) -> bool:
        return any(isinstance(entry, _ENDINGS) for entry in self.entries)

    def steps(self, optimizer: int = 0) -> list[events.Step]:
        return [step for step in self.of(events.Step) if step.optimizer == optimizer]

    def of_epoch(self, number: int) -> events.Epoch:
        return next(epoch for epoch in self.of(events.Epoch) if epoch.number == number)

    def whole_epoch(self, epochs: list[events.Epoch]) -> events.WholeEpoch | None:
        """Return the contents of one of these passes, if they were read."""
        numbers = {epoch.number for epoch in epochs}
        return next((e for e in self.of(events.WholeEpoch) if e.number in numbers), None)

    def trained_batches(self) -> list[events.Batch]:
        return [batch for backward in self.of(events.Backward) for batch in backward.batches]

    def trained_epochs(self) -> list[list[events.Epoch]]:
        """For each data set that was trained on, the passes over it."""
        trained = {batch.epoch for batch in self.trained_batches()}
        by_dataset: dict[int, list[events.Epoch]] = {}
        for epoch in self.of(events.Epoch):
            if epoch.number in trained:
                by_dataset.setdefault(epoch.dataset, []).append(epoch)
        return list(by_dataset.values())


@dataclass
class Run:
    plan: events.Plan
    logs: dict[int, Log] = field(default_factory=dict)  # By process id.
    records: dict[int, Record] = field(default_factory=dict)  # Of the first step, by process id.
    hang: CollectiveError | None = None
    stopped_early: str = ""  # Why, if it was: "an interrupt" or "the time limit".
    as_torchrun: bool = False
    wrong_start: bool = False  # It was started as by torchrun, and is not written for that.
    output: str = ""  # What its first process printed.

    def of(self, kind: type[T]) -> list[T]:
        return [event for log in self.logs.values() for event in log.of(kind)]

    def noticed(self, what: str) -> list[events.Observation]:
        logs = self.joined() + list(self.logs.values())
        return list(dict.fromkeys(notice for log in logs for notice in log.noticed(what)))

    def steps(self) -> int:
        """The optimizer steps that every rank has made."""
        return min((len(log.steps()) for log in self.ranks()), default=0)

    def steps_before_a_cut(self) -> int:
        """Count the first steps, which are exactly those of the real run."""
        log, steps = self.ranks()[0], 0
        lengths = {e.number: e.length for epochs in log.trained_epochs()[:1] for e in epochs}
        cut = {ended.number for ended in log.of(events.EpochEnded) if ended.cut} & lengths.keys()
        last: events.Batch | None = None
        for event in log.entries:
            for batch in event.batches if isinstance(event, events.Backward) else []:
                if batch.epoch not in lengths:
                    continue
                if last and batch.epoch != last.epoch:
                    # Lightning's epochs are cut by Lightning itself, and not by the loader.
                    is_short = last.position + 1 < (lengths[last.epoch] or 0)
                    if last.epoch in cut or (is_short and self.noticed("epoch cut")):
                        return steps
                last = batch
            steps += isinstance(event, events.Step) and event.optimizer == 0
        return steps

    def after_steps(self, count: int) -> "Run":
        """Return this run without the backward passes and the steps of its first steps."""
        logs = {}
        for pid, log in self.logs.items():
            last = log.steps()[:count][-1:]
            end = next(
                (n + 1 for n, event in enumerate(log.entries) if last and event is last[0]), 0
            )
            early = [
                e for e in log.entries[:end] if not isinstance(e, events.Backward | events.Step)
            ]
            logs[pid] = replace(log, entries=early + log.entries[end:])
        return replace(self, logs=logs)

    def strategies(self) -> set[str]:
        return {f.strategy for b in self.of(events.Backward) for f in b.forwards} - {""}

    def splits_the_model(self) -> bool:
        """Whether ranks work on one batch together, each with a part of the model."""
        # A collective in `forward` may only share a statistic. Then the ranks' weights agree.
        firsts = [log.steps()[0] for log in self.ranks() if log.steps()]
        differ = len({tuple(weight.digest for weight in step.weights) for step in firsts}) != 1
        by_hand = self.noticed("ranks share a pass") or (
            differ and self.noticed("collective in forward")
        )
        return bool((by_hand and not self.strategies()) or self.noticed("model parallel"))

    def snapshot(self) -> events.Snapshot | None:
        """Of the first save. If several ranks wrote parts of it, the last one has seen them all."""
        return min(self.of(events.Snapshot), key=lambda s: (s.steps, -s.when), default=None)

    def joined(self) -> list[Log]:
        """The processes that are ranks, in order."""
        logs = [log for log in self.logs.values() if log.rank is not None]
        return sorted(logs, key=lambda log: log.rank or 0)

    def ranks(self) -> list[Log]:
        """The processes whose training is judged."""
        logs = self.joined() or [log for log in self.logs.values() if log.of(events.Backward)]
        # A function that uses DataParallel was called in each rank, and each ran the whole job.
        whole_job = not self.joined() or self.strategies() & {"dp", "ddp"} == {"dp"}
        return logs[:1] if whole_job else logs

    def uses_several_devices(self) -> bool:
        ranks = any(joined.world_size > 1 for joined in self.of(events.Joined))
        return ranks or bool(self.of(events.Spawning) or self.noticed("dataparallel"))

    def crash(self) -> tuple[Log, events.Crashed] | None:
        """The crash that caused the others. Of several alike, that of the lowest rank."""
        crashes = [(log, crash) for log in self.logs.values() for crash in log.of(events.Crashed)]
        return min(
            crashes,
            key=lambda pair: (pair[1].lost_a_peer, pair[0].rank is None, pair[0].rank or 0),
            default=None,
        )
