"""The three batch sizes as they really were, and the shared rules that follow from them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from helpers.findings import rules
from helpers.findings.codes import Finding, finding
from helpers.rehearsal import events
from helpers.rehearsal.run import Log, Run
from helpers.usercode.tensors import chunk_sizes


@dataclass(frozen=True)
class Sizes:
    """The batch sizes and the accumulation that a run really had."""

    strategy: str  # "ddp", "dp", "fsdp", or "" for none of PyTorch's wrappers.
    devices: int
    shares: list[int]  # Of a full batch, for each device that gets samples.
    last_shares: list[int] | None  # Of an epoch's last batch.
    accumulate: int  # The batches whose gradients reach a step.
    discarded: int  # Those of a step whose gradients are cleared before it.
    steps_per_epoch: int | None
    left_over: int  # The batches at the end of an epoch that do not fill a step.
    norms: list[rules.BatchNorm]
    from_loader: bool  # Otherwise the sizes are read from the model's input.
    tokens: int | None  # The mean of a step, over all devices and without padding.
    padding: float | None  # As a fraction of all positions.
    line: str | None  # Where the loader was made, or else where the model was called.

    @property
    def global_batch(self) -> int:
        return sum(self.shares) * self.accumulate


def measure(run: Run) -> Sizes | None:
    """Work out a run's sizes. Return None unless every rank got as far as a backward pass."""
    ranks = run.ranks()
    if not ranks or not all(log.backwards() for log in ranks):
        return None
    # accelerate can load on rank 0 alone, and send the others their shares.
    from_loader = all(log.trained_batches() for log in ranks)
    per_rank = [_batch_and_accumulation(log, from_loader) for log in ranks]
    shares, accumulate = [size for size, _ in per_rank if size], per_rank[0][1]
    if len(shares) < len(ranks):
        return None
    forwards = ranks[0].forwards()
    wrapped = next((f for f in forwards if f.strategy), events.Forward(0, [], None, True))
    epochs = [log.trained_epochs()[0][0] for log in ranks] if from_loader else []
    last = [epoch.last_batch for epoch in epochs if epoch.last_batch] or None
    if wrapped.chunks:
        shares, last = wrapped.chunks, last and chunk_sizes(last[0], wrapped.devices)
    discarded = min(_discarded(ranks[0]), accumulate - 1)
    tokens, padding = _count_tokens(ranks)
    return Sizes(
        strategy=wrapped.strategy,
        devices=wrapped.devices if wrapped.chunks else len(ranks),
        shares=shares,
        last_shares=last,
        accumulate=accumulate - discarded,
        discarded=discarded,
        steps_per_epoch=_steps_per_epoch(ranks[0], epochs[0]) if epochs else None,
        left_over=(epochs[0].length or 0) % _batches_per_step(ranks[0]) if epochs else 0,
        norms=_norms(ranks),
        from_loader=from_loader,
        tokens=tokens,
        padding=padding,
        line=epochs[0].line if epochs else next((f.line for f in forwards), None),
    )


def main_forward(backward: events.Backward) -> events.Forward:
    """Return the call of the wrapped model, or else the first. Another may be a frozen encoder."""
    return next((f for f in backward.forwards if f.strategy), backward.forwards[0])


def usual(counts: Iterable[int]) -> int:
    """Return the commonest count. In a tie take the largest, since a last batch may be short."""
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count), default=0)


def backwards_of_each_step(log: Log) -> list[list[events.Backward]]:
    """Group the backward passes by the optimizer step that they led to, of the first optimizer."""
    groups: list[list[events.Backward]] = [[]]
    for event in log.entries:
        if isinstance(event, events.Backward):
            groups[-1].append(event)
        elif isinstance(event, events.Step) and event.optimizer == 0:
            groups.append([])
    return [group for group in groups[:-1] if group] or [log.backwards()[:1]]


def batches_of_each_step(log: Log, fresh: Log) -> list[list[events.Batch]]:
    """List the batches that each step trained on, of the first data set.

    A resumed run may first fetch batches only to skip them, and a loader may read one ahead. The
    first step of `fresh`, a run that did not resume, shows whether it does.
    """
    if not fresh.trained_batches():
        return []
    most, fetched = _batches_per_step(fresh), _fetched_in_each_step(log)
    counts = [min(len(step), most) for step in backwards_of_each_step(log)]
    ahead = len(_fetched_in_each_step(fresh)[0]) - min(len(backwards_of_each_step(fresh)[0]), most)
    batches = iter(sum(fetched, [])[max(0, len(fetched[0]) - ahead - counts[0]) :])
    return [list(itertools.islice(batches, count)) for count in counts]


def _fetched_in_each_step(log: Log) -> list[list[events.Batch]]:
    """List the batches that were fetched for each step, or ahead of the next."""
    # Of the first data set only, since a step may take a batch from each of several.
    numbers = {epoch.number for epoch in log.trained_epochs()[0]}
    return [
        [batch for backward in group for batch in backward.batches if batch.epoch in numbers]
        for group in backwards_of_each_step(log)
    ]


def _batches_per_step(log: Log) -> int:
    """Count the batches that usually go into one optimizer step."""
    batches, backwards = _fetched_in_each_step(log), backwards_of_each_step(log)
    # A loader that reads ahead moves a batch into the step before. Backward passes are then the
    # better count. They are not if a batch has several, as in a GAN, or several batches share one.
    ahead = sum(map(len, batches)) - sum(map(len, backwards))
    one_each = 0 <= ahead <= len(log.trained_epochs()[0]) and ahead < len(backwards)
    return max(1, usual(map(len, backwards if one_each else batches)))


def _batch_and_accumulation(log: Log, from_loader: bool) -> tuple[int, int]:
    """Return one rank's per-device batch, and the number of such batches in a step."""
    passes = usual(map(len, backwards_of_each_step(log)))
    firsts = [main_forward(backward) for backward in log.backwards() if backward.forwards]
    into_model = usual(forward.size for forward in firsts if forward.size)
    if not from_loader:
        return into_model, passes
    loaded = 0
    for epochs in log.trained_epochs():
        numbers = {epoch.number for epoch in epochs}
        batches = [b for b in log.trained_batches() if b.epoch in numbers]
        first_step = [b for backward in backwards_of_each_step(log)[0] for b in backward.batches]
        if any(batch.epoch in numbers for batch in first_step):
            loaded += usual(batch.size for batch in batches if batch.size)
    batches_per_step = _batches_per_step(log)
    if passes > batches_per_step and into_model * passes == loaded * batches_per_step:
        return into_model, passes  # The script cuts each loaded batch into micro-batches.
    return loaded or into_model, batches_per_step


def _steps_per_epoch(log: Log, epoch: events.Epoch) -> int | None:
    whole = log.whole_epoch(log.trained_epochs()[0])
    length = epoch.length or (whole.batches if whole else None)
    return math.ceil(length / _batches_per_step(log)) if length and log.steps() else None


def _count_tokens(ranks: list[Log]) -> tuple[int | None, float | None]:
    """Return the mean number of real tokens in a full step, and the fraction that is padding."""
    steps = list(zip(*map(backwards_of_each_step, ranks), strict=False))
    passes = usual(len(step[0]) for step in steps)
    full = [[*itertools.chain(*step)] for step in steps if len(step[0]) == passes]
    # One call for each pass. A second one is often a reference model's, on the same tokens.
    calls = [[f for f in b.forwards if f.positions] for step in full for b in step]
    forwards = [next((f for f in own if f.strategy), own[0]) for own in calls if own]
    if not (positions := sum(forward.positions for forward in forwards)):
        return None, None
    tokens = sum(forward.positions - forward.padding for forward in forwards)
    return round(tokens / len(full)), 1 - tokens / positions


def _discarded(log: Log) -> int:
    """Count the batches that come before a step's last `zero_grad`."""
    counts = []
    for step in backwards_of_each_step(log):
        last = max((n for n, backward in enumerate(step) if backward.discarded_at), default=0)
        # A second pass over the same rows, as in sharpness-aware training, loses no sample.
        rows = [main_forward(b).rows if b.forwards else [] for b in step]
        counts.append(sum(not row or row not in rows[last:] for row in rows[:last]))
    return usual(counts)


def _norms(ranks: list[Log]) -> list[rules.BatchNorm]:
    """Find the least that each BatchNorm saw of a full batch. A synced one sees its group's."""

    def size(backward: events.Backward) -> int | None:
        return main_forward(backward).size if backward.forwards else None

    passes = list(zip(*(log.backwards() for log in ranks), strict=False))
    full = [p for p in passes if [*map(size, p)] == [*map(size, passes[0])]]
    least: dict[str, rules.BatchNorm] = {}
    # The first pass also has any call from before the training, such as a look at the shapes.
    for backwards in full[1:] or full:
        synced = [[norm for norm, _ in b.norms if norm.synced] for b in backwards]
        for backward in backwards:
            calls = itertools.count()
            for norm, group in backward.norms:
                if norm.synced:  # Ranks make these calls in the same order, or they would hang.
                    call = next(calls)
                    parts = [own[call] for r, own in enumerate(synced) if r in group and own[call:]]
                    values = sum(part.values_per_channel for part in parts)
                    samples = sum(part.samples for part in parts)
                    norm = replace(norm, samples=samples, values_per_channel=values)
                if norm.layer not in least or norm.samples < least[norm.layer].samples:
                    least[norm.layer] = norm
    return list(least.values())


def about_sizes(run: Run, sizes: Sizes) -> list[Finding]:
    """Report BatchNorm layers that see too few samples, and devices that get none."""
    shares, line = sizes.shares, sizes.line
    # A layer can see more than the batch, such as each frame of a video.
    small = [norm for norm in sizes.norms if norm.samples < rules.FEW_SAMPLES]
    single = [norm for norm in sizes.norms if norm.samples <= max(shares)]
    found = rules.batchnorm_single_value(single, shares, sizes.last_shares, line=line)
    strategy = sizes.strategy or "ddp"
    found += rules.batchnorm_small_batch(
        small, shares, strategy, accumulate=sizes.accumulate, line=line
    )
    found += rules.idle_devices(shares, sizes.devices, line=line)
    if sizes.devices == 1 < run.plan.devices:
        problem = (
            f"The script trains on 1 of {run.plan.devices} devices: it uses neither DataParallel "
            "nor a process group of several ranks."
        )
        fix = (
            "If it has an argument that turns on distributed training, pass it. Otherwise call "
            "init_process_group and wrap the model in DistributedDataParallel."
        )
        found.append(finding("idle-devices", problem, fix))
    return found
