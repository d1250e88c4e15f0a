"""What was seen in one run of the target: each process's events, and how the run ended."""

from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import TypeVar

from helpers.rehearsal import events
from helpers.rehearsal.replay import Record
from helpers.workers.errors import CollectiveError

T = TypeVar("T")


@dataclass
class Log:
    """The events of one process, in order."""

    entries: list[object] = field(default_factory=list)
    pid: int = 0
    rank: int | None = None
    runs_empty_epochs: bool = False  # After it was stopped.

    def add(self, event: object) -> None:
        """Append an event. Of the empty epochs, which are our doing, only the files count."""
        if not self.runs_empty_epochs or isinstance(event, events.Wrote | events.Snapshot):
            self.entries.append(event)
        if isinstance(event, events.Ending):
            self.runs_empty_epochs = isinstance(event, events.Stopped) and event.runs_empty_epochs

    def has_saved(self) -> bool:
        since_a_step = dropwhile(lambda event: not isinstance(event, events.Step), self.entries)
        return any(
            isinstance(e, events.Wrote) and events.is_checkpoint(e.path) for e in since_a_step
        )

    def observed(self, what: events.Fact) -> list[events.Observation]:
        return [seen for seen in self.of(events.Observation) if seen.what == what]

    def of(self, kind: type[T]) -> list[T]:
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def backwards(self) -> list[events.Backward]:
        return self.of(events.Backward)

    def forwards(self) -> list[events.Forward]:
        return [forward for backward in self.backwards() for forward in backward.forwards]

    def has_ended(self) -> bool:
        return any(isinstance(entry, events.Ending) for entry in self.entries)

    def steps(self, optimizer: int = 0) -> list[events.Step]:
        return [step for step in self.of(events.Step) if step.optimizer == optimizer]

    def position_of(self, event: object) -> int:
        return next(position for position, entry in enumerate(self.entries) if entry is event)

    def of_epoch(self, number: int) -> events.Epoch:
        return next(epoch for epoch in self.of(events.Epoch) if epoch.number == number)

    def whole_epoch(self, epochs: list[events.Epoch]) -> events.WholeEpoch | None:
        """Return the contents of one of these passes, if they were read."""
        numbers = {epoch.number for epoch in epochs}
        return next((e for e in self.of(events.WholeEpoch) if e.number in numbers), None)

    def trained_batches(self) -> list[events.Batch]:
        return [batch for backward in self.backwards() for batch in backward.batches]

    def evaluated_epochs(self) -> list[events.Epoch]:
        """List the passes in which some batch was only evaluated."""
        numbers = {seen.detail for seen in self.observed("validation")}
        return [epoch for epoch in self.of(events.Epoch) if str(epoch.number) in numbers]

    def validations(self) -> list[events.Epoch]:
        """List the passes that were evaluated, and never trained on."""
        trained = {batch.epoch for batch in self.trained_batches()}
        return [epoch for epoch in self.evaluated_epochs() if epoch.number not in trained]

    def trained_epochs(self) -> list[list[events.Epoch]]:
        """List the passes over each data set that was trained on."""
        trained = {batch.epoch for batch in self.trained_batches()}
        by_dataset: dict[int, list[events.Epoch]] = {}
        for epoch in self.of(events.Epoch):
            if epoch.number in trained:
                by_dataset.setdefault(epoch.dataset, []).append(epoch)
        return list(by_dataset.values())


@dataclass
class Run:
    """One start of the target, with all its processes."""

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

    def observed(self, what: events.Fact) -> list[events.Observation]:
        logs = self.joined() + list(self.logs.values())
        return list(dict.fromkeys(seen for log in logs for seen in log.observed(what)))

    def steps(self) -> int:
        """Count the optimizer steps that every rank has made."""
        return min((len(log.steps()) for log in self.ranks()), default=0)

    def ended_early(self) -> bool:
        return bool(self.stopped_early or self.hang or self.crash())

    def weights(self) -> list[events.Weight]:
        """List the weights as they were after each step, on each rank."""
        return [weight for step in self.of(events.Step) for weight in step.weights]

    def optimizers(self) -> list[int]:
        return sorted({step.optimizer for step in self.of(events.Step)})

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
                    if last.epoch in cut or (is_short and self.observed("epoch cut")):
                        return steps
                last = batch
            steps += isinstance(event, events.Step) and event.optimizer == 0
        return steps

    def after_steps(self, count: int) -> "Run":
        """Return this run without the backward passes and the steps of its first steps."""
        logs = {}
        for pid, log in self.logs.items():
            end = max((log.position_of(step) + 1 for step in log.steps()[:count]), default=0)
            training = events.Backward | events.Step
            early = [event for event in log.entries[:end] if not isinstance(event, training)]
            logs[pid] = replace(log, entries=early + log.entries[end:])
        return replace(self, logs=logs)

    def strategies(self) -> set[str]:
        return {f.strategy for log in self.logs.values() for f in log.forwards()} - {""}

    def splits_the_model(self) -> bool:
        """Return whether ranks work on one batch together, each with a part of the model."""
        # A collective in `forward` may only share a statistic. Then the ranks' weights agree.
        firsts = [log.steps()[0] for log in self.ranks() if log.steps()]
        differ = len({tuple(weight.digest for weight in step.weights) for step in firsts}) != 1
        shares_layers = differ and self.observed("collective in forward")
        by_hand = shares_layers or self.observed("ranks share a pass")
        return bool((by_hand and not self.strategies()) or self.observed("model parallel"))

    def snapshot(self) -> events.Snapshot | None:
        """Return the copy of the first save. Of several ranks' copies, the last is complete."""
        return min(self.of(events.Snapshot), key=lambda s: (s.steps, -s.when), default=None)

    def joined(self) -> list[Log]:
        """List the processes that are ranks, in order."""
        logs = [log for log in self.logs.values() if log.rank is not None]
        return sorted(logs, key=lambda log: log.rank or 0)

    def ranks(self) -> list[Log]:
        """List the processes whose training is judged."""
        logs = self.joined() or [log for log in self.logs.values() if log.backwards()]
        # A function that uses DataParallel was called in each rank, and each ran the whole job.
        whole_job = not self.joined() or self.strategies() & {"dp", "ddp"} == {"dp"}
        return logs[:1] if whole_job else logs

    def uses_several_devices(self) -> bool:
        ranks = any(joined.world_size > 1 for joined in self.of(events.Joined))
        return ranks or bool(self.of(events.Spawning) or self.observed("dataparallel"))

    def crash(self) -> tuple[Log, events.Crashed] | None:
        """Return the crash that caused the others. Of several alike, take the lowest rank's."""
        crashes = [(log, crash) for log in self.logs.values() for crash in log.of(events.Crashed)]
        return min(
            crashes,
            key=lambda pair: (pair[1].lost_a_peer, pair[0].rank is None, pair[0].rank or 0),
            default=None,
        )
