"""What a run could not show, so that no all-clear is false."""

from collections.abc import Iterator
from textwrap import shorten

from helpers.findings.codes import counted, name_place, not_checked
from helpers.rehearsal import events
from helpers.rehearsal.rules.samples import can_be_compared, first_epochs
from helpers.rehearsal.rules.sizes import Sizes
from helpers.rehearsal.run import Run


def list_unchecked(run: Run, resumed: Run | None, sizes: Sizes | None) -> list[str]:
    entries = [*_about_the_run(run, sizes)]
    if run.steps() and not (run.stopped_early or run.hang or run.crash()):
        entries += _about_code_that_did_not_run(run, resumed)
    if sizes:
        entries += _about_the_data(run, sizes)
    for sampler in run.noticed("rank by hand")[:1]:
        why = (
            f"only one was rehearsed, where the local rank is the rank. The sampler at "
            f"{sampler.line} is given a rank, which must be the global one"
        )
        entries.append(("Several machines", why))
    for command in run.noticed("command"):
        why = f"`{shorten(command.detail, 200)}` was not run, since it may change files"
        entries.append(("Shell commands", why))
    for request in run.noticed("request"):
        why = f"`{shorten(request.detail, 200)}` was not sent, since it is not a read"
        entries.append(("Network requests", why))
    if run.noticed("torchscript"):
        entries.append(("TorchScript modules", "their BatchNorm and dropout layers cannot be seen"))
    if any(w.gradient == "nan" for step in run.of(events.Step) for w in step.weights):
        entries.append(("The weights", "a gradient was NaN, so they cannot be compared"))
    return [not_checked(*entry) for entry in entries]


def _about_the_run(run: Run, sizes: Sizes | None) -> Iterator[tuple[str, str]]:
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


def _about_code_that_did_not_run(run: Run, resumed: Run | None) -> Iterator[tuple[str, str]]:
    stop = f"in the first {counted(run.steps(), 'step')}"
    if not run.noticed("validation"):
        yield "Validation", f"none ran {stop}"
    sources = run.of(events.Source)
    ran = {place for wrote in run.of(events.Wrote) for place in wrote.stack}
    idle = sorted({place for source in sources for place in source.saves} - ran)
    if idle:
        lines = ", ".join(str(name_place(place)) for place in idle)
        yield "Saving", f"the script wrote no file at {lines} {stop}"
    elif not any(log.has_saved() for log in run.ranks()):
        yield "Saving", f"the script saved no checkpoint {stop}"

    if resumed is None:
        why = "the script saved no file that it had looked for. If it has an argument to resume"
        if any(source.loads for source in sources):
            yield "Resuming", f"{why}, pass it"
    elif resumed.stopped_early:
        yield "Resuming", f"{resumed.stopped_early} ended the rehearsal"
    elif not resumed.noticed("loaded"):
        yield "Resuming", "started again, the script did not load what it had saved"
    elif not (resumed.steps() or resumed.hang or resumed.crash()):
        yield "Resuming", "the script loaded its own save, but had no step left to compare"
    elif (saved := run.snapshot()) and saved.steps >= run.steps():
        yield "The resumed learning rate", "the run that saved made no further step to compare"


def _about_the_data(run: Run, sizes: Sizes) -> Iterator[tuple[str, str]]:
    ranks = run.ranks()
    if not sizes.from_loader:
        yield (
            "Epochs",
            "no DataLoader gave the ranks their batches, so only the steps seen are compared",
        )
        return
    if any(epochs[0].source == "stream" for epochs in first_epochs(ranks)):
        why = "an IterableDataset has no indices, so only the batches seen are compared"
        yield "The rest of the stream", why
    if len(ranks) > 1 and not can_be_compared(ranks):
        yield "Shared samples", "the data set did not give the same sample twice for an index"
    went_on = not (run.stopped_early or run.hang or run.crash())
    if went_on and any(len(epochs) == 1 for epochs in ranks[0].trained_epochs()):
        why = "only one pass over the data set was seen, so epochs could not be compared"
        yield "The next epoch's order", why
