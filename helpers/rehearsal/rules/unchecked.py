"""What a run could not show, so that no all-clear is false."""

import math
from collections.abc import Iterator
from textwrap import shorten

from helpers.findings.codes import counted, name_place, not_checked
from helpers.rehearsal import events
from helpers.rehearsal.rules.loop import ticks_per_step
from helpers.rehearsal.rules.samples import can_be_compared, is_score_combined
from helpers.rehearsal.rules.sizes import Sizes
from helpers.rehearsal.run import Run


def list_unchecked(run: Run, sizes: Sizes | None, of_comparisons: list[str]) -> list[str]:
    """List what the run did not show, with the reasons. The comparisons add their own entries."""
    first = [not_checked(*entry) for entry in _about_the_run(run, sizes)]
    entries: list[tuple[str, str]] = []
    if run.steps() and not run.ended_early():
        entries += _about_code_that_did_not_run(run)
    if sizes:
        entries += [*_about_the_data(run, sizes), *_about_the_whole_run(run, sizes)]
    for sampler in run.observed("rank by hand")[:1]:
        why = (
            f"only one was rehearsed, where the local rank is the rank. The sampler at "
            f"{sampler.line} is given a rank, which must be the global one"
        )
        entries.append(("Several machines", why))
    for command in run.observed("command"):
        why = f"`{shorten(command.detail, 200)}` was not run, since it may change files"
        entries.append(("Shell commands", why))
    for request in run.observed("request"):
        why = f"`{shorten(request.detail, 200)}` was not sent, since it is not a read"
        entries.append(("Network requests", why))
    if run.observed("torchscript"):
        entries.append(("TorchScript modules", "their BatchNorm and dropout layers cannot be seen"))
    if any(w.gradient == "nan" for w in run.weights()):
        entries.append(("The weights", "a gradient was NaN, so they cannot be compared"))
    return first + of_comparisons + [not_checked(*entry) for entry in entries]


def _about_the_run(run: Run, sizes: Sizes | None) -> Iterator[tuple[str, str]]:
    """Name what was missed because the run ended early, or could not be judged."""
    steps = run.steps()
    cause = run.stopped_early or ("an error" if run.hang or run.crash() else "")
    if cause and steps:
        yield f"Everything after step {steps}", f"{cause} ended the rehearsal"
    elif cause:
        yield "The training", f"{cause} ended the rehearsal before the first optimizer step"
    elif not run.of(events.Backward):
        why = "the script ended with no backward pass. It may have resumed from a finished run"
        yield "The training", why
    elif not steps:
        yield "The weights and accumulation", "no optimizer made a step"
    elif steps == 1:
        yield "Stuck weights and randomness", "there was one step, and these take at least two"
    if cause or not steps:
        return
    if run.splits_the_model():
        why = "the model is split between ranks, and only data-parallel ranks can be judged"
        yield "The batch, the weights and randomness", why
    elif not sizes:
        yield "The batch", "some rank made no backward pass, or called no nn.Module with a tensor"
    if run.of(events.Stopped) and not all(log.has_ended() for log in run.ranks()):
        yield "Whether the ranks end together", "they reached the last step at different times"


def _about_code_that_did_not_run(run: Run) -> Iterator[tuple[str, str]]:
    """Name the validation, saving and resuming that the first steps did not reach."""
    stop = f"in the first {counted(run.steps(), 'step')}"
    if not run.observed("validation"):
        yield "Validation", f"none ran {stop}"
    sources = run.of(events.Source)
    ran = {place for wrote in run.of(events.Wrote) for place in wrote.stack}
    idle = sorted({place for source in sources for place in source.saves} - ran)
    if idle:
        lines = ", ".join(str(name_place(place)) for place in idle)
        yield "Saving", f"the script wrote no file at {lines} {stop}"
    elif not any(log.has_saved() for log in run.ranks()):
        yield "Saving", f"the script saved no checkpoint {stop}"

    if run.snapshot():
        return
    if run.plan.resumes_by_flag:
        yield "Resuming", f"there was no save {stop}. Let it save more often, or raise --steps"
    elif any(source.loads for source in sources):
        why = "the script saved no file that it had looked for. If it resumes by an argument, "
        yield "Resuming", why + 'name that, as in --resume-with="--resume {}"'


def _about_the_whole_run(run: Run, sizes: Sizes) -> Iterator[tuple[str, str]]:
    """Name what only the end of an epoch, or of the run, would show."""
    log = run.ranks()[0]
    if sizes.left_over and run.steps_before_a_cut() < (sizes.steps_per_epoch or 0):
        why = (
            f"its last step has {sizes.left_over} of {sizes.accumulate} batches. Unless the script "
            "steps or clears the gradient there, they join the next epoch's first step"
        )
        yield "The end of an epoch", why
    if ticks := ticks_per_step(log):
        why = f"the scheduler steps {'once' if ticks == 1 else f'{ticks} times'} in each step"
        if total := log.steps()[-1].schedule_length:
            why += f", and ends after {counted(math.ceil(total / ticks), 'step')}"
        if sizes.steps_per_epoch:
            why += f". An epoch has {counted(sizes.steps_per_epoch, 'step')}"
        yield "Whether the schedule ends with the run", why
    if is_score_combined(run.ranks()):
        why = "the ranks share a validation. Add up sums and counts, not means, and count no "
        yield "How scores are combined", why + "padded sample twice"


def _about_the_data(run: Run, sizes: Sizes) -> Iterator[tuple[str, str]]:
    ranks = run.ranks()
    if not any(log.trained_batches() for log in ranks):
        why = "no DataLoader gave the ranks their batches, so only the steps seen are compared"
        yield "Epochs", why
        return
    streams = [(log, e) for log in ranks for e in log.trained_epochs() if e[0].source == "stream"]
    if not all(log.whole_epoch(epochs) for log, epochs in streams):
        why = "it is too long to read to its end, so only the batches seen are compared"
        yield "The rest of the stream", why
    if len(ranks) > 1 and not can_be_compared(ranks):
        yield "Shared samples", "the data set did not give the same sample twice for an index"
    if not run.ended_early() and any(len(epochs) == 1 for epochs in ranks[0].trained_epochs()):
        why = "only one pass over the data set was seen, so epochs could not be compared"
        yield "The next epoch's order", why
