"""Rules about runs that crash or hang, or that would on real GPUs or in a whole epoch."""

import os
import re

from helpers.findings import rules
from helpers.findings.codes import Finding, finding, name_place, name_some
from helpers.rehearsal import events
from helpers.rehearsal.rules.samples import first_epochs
from helpers.rehearsal.rules.sizes import backwards_of_each_step, main_forward
from helpers.rehearsal.run import Log, Run
from helpers.workers.errors import CollectiveError

_NEEDS_A_GPU = re.compile(
    r"cuda|nccl|nvidia|triton|flash.attn|\bapex\b|deepspeed|bitsandbytes|xformers|gloo|"
    r"'CPU' backend|not implemented for '|accelerator|\bGPU",
    re.IGNORECASE,
)
_JUDGES_THE_DEVICE = re.compile(r"assert.*(device|cuda|autocast|float16)")
_MOST_LINES = 6


def about_failure(run: Run) -> list[Finding]:
    """Report the run's hang or crash, and those that real GPUs or a whole epoch would bring."""
    if run.hang:
        return [_hang(run.hang)]
    predicted = _same_gpu(run) + _cpu_tensors(run)
    predicted += _uneven_loaders(run) or _skipped_batches(run)
    if not (found := run.crash()):
        return predicted
    return predicted + (_known_crash(*found) or [_crash(run, *found)])


def _hang(error: CollectiveError) -> Finding:
    headline, *ranks = error.problem.splitlines()
    listed = [f"- {line.strip()}" if line.startswith(" ") else line for line in ranks]
    problem = "\n".join([headline[0].upper() + headline[1:], *listed])
    return finding("hang", problem, error.advice, line=name_place(error.place))


def _known_crash(log: Log, crash: events.Crashed) -> list[Finding]:
    """Return the specific finding for a crash that has one, such as unused parameters."""
    if "Expected to have finished reduction" in crash.text and log.backwards():
        return rules.unused_parameters(log.backwards()[-1].unused, line=crash.line)
    if "Expected more than 1 value per channel" in crash.text and crash.pending.norms:
        norm, _ = crash.pending.norms[-1]
        shares = [2] if log.backwards() else [1]  # Earlier batches were large enough.
        return rules.batchnorm_single_value([norm], shares, [1], line=crash.line)
    return []


def _crash(run: Run, log: Log, crash: events.Crashed) -> Finding:
    """Report a crash that has no finding of its own."""
    who = "The script" if log.rank is None else f"Rank {log.rank}"
    exited = crash.kind in ("", "SystemExit")
    if not crash.kind:
        what = crash.text
    elif exited:
        what = f"called sys.exit({crash.text if crash.text.isdigit() else repr(crash.text)})"
    else:
        what = f"raised {crash.kind}: {_shortened(crash.text)}".removesuffix(": ")
    lines = [f"{who} {what}" + ("." if exited else "")]
    if crash.code:
        lines.append(f"The line is `{crash.code}`.")
    if exited and not log.rank and (printed := run.output.strip().splitlines()):
        lines.append(f"Its last output was: {printed[-1]}")
    problem = "\n".join(lines)
    for folder in (run.plan.scratch, os.getcwd()):  # The report is the same on every machine.
        problem = problem.replace(f"{folder}{os.sep}", "")
    return finding("crash", problem, _advice(crash), line=crash.line)


def _shortened(text: str) -> str:
    """Cut an error's text down to a few lines."""
    # A DataLoader worker's error holds a whole traceback, whose last line is the error.
    lines = re.sub(r"\x1b\[\d*m", "", text).strip().splitlines()  # Without a terminal's colours.
    if "Original Traceback" in text:
        return f"{lines[0]} {lines[-1]}"
    return "\n".join(lines[:_MOST_LINES])[:600]


def _advice(crash: events.Crashed) -> str:
    """Say what to do about a crash. First come the causes that lie in the rehearsal."""
    text = re.sub(r'File ".*"', "", crash.text)
    if "invalid device ordinal" in text or "pretend devices" in text:
        return "The script wants more GPUs than were pretended. Rehearse with more devices."
    if _NEEDS_A_GPU.search(text) or _JUDGES_THE_DEVICE.search(crash.code):
        return (
            "Pretend CUDA is the likely cause: tensors are on the CPU, and this code needs a real "
            "GPU. It may work there. To rehearse the rest, turn this part off."
        )
    if crash.kind == "ModuleNotFoundError":
        return "Install that package in this environment."
    if crash.kind == "EOFError" and "input(" in crash.code:
        return "A rehearsal cannot answer questions. Pass the answer as an argument of the script."
    if "attempted relative import" in text:
        return "If you start it with `python -m`, rehearse it with -m and the same dotted name."
    if crash.caused_by_guard:
        return crash.caused_by_guard
    if crash.text.endswith("signal 9") or "SIGKILL" in text:
        return "Memory has probably run out. Rehearse with fewer devices or a smaller model."
    return "Fix the error, and rehearse again. What would have followed it was not run."


def _same_gpu(run: Run) -> list[Finding]:
    """Report ranks that put their model on the same GPU.

    FSDP and Slurm are left out: FSDP moves a model to its rank's GPU itself, and Slurm can give
    each task its own GPU 0.
    """
    ranks = run.ranks()
    firsts = [main_forward(b) for log in ranks for b in log.backwards()[:1] if b.forwards]
    places = [f.places[0] for f in firsts if len(f.places) == 1 and f.strategy != "fsdp"]
    gpus = [place.gpu for place in places]
    if run.observed("srun") or len(set(gpus)) == len(gpus):
        return []
    gpu = max(gpus, key=gpus.count)
    problem = (
        f"{gpus.count(gpu)} of the {len(ranks)} ranks put their model on GPU {gpu}. If they run on "
        'one machine, nccl stops with "Duplicate GPU detected", or that GPU runs out of memory.'
    )
    fix = (
        'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before you move anything, and '
        'write .cuda() or "cuda" with no fixed number.'
    )
    return [finding("same-gpu", problem, fix, line=places[gpus.index(gpu)].line)]


def _cpu_tensors(run: Run) -> list[Finding]:
    problem = (
        "The tensor given to {} was never sent to a GPU. nccl refuses it, with "
        '"No backend type associated with device type cpu".'
    )
    fix = 'Make it with device="cuda", or call .cuda() on it first.'
    return [
        finding("cpu-tensor", problem.format(call.detail), fix, line=call.line)
        for call in run.observed("cpu tensor")[:3]
    ]


def about_changed_files(files: list[str]) -> list[Finding]:
    if not files:
        return []
    problem = (
        f"{name_some([file.removeprefix(os.getcwd() + os.sep) for file in files])} changed or "
        "disappeared during the rehearsal. Either another program did that, or the script did, "
        "from native code that this system gives no way to stop."
    )
    fix = "Check these files. If it was the script, turn that output off before you rehearse again."
    return [finding("files-changed", problem, fix)]


def _uneven_loaders(run: Run) -> list[Finding]:
    """Report the hang that follows when the ranks' loaders have different lengths."""
    ranks = run.ranks()
    if run.observed("join") or len(ranks) < 2:
        return []
    loaders = first_epochs(ranks) if _is_distributed(ranks[0]) else []
    for epochs in [*loaders, *zip(*map(_epochs_with_collectives, ranks), strict=False)]:
        lengths = [_length(log, epoch) for log, epoch in zip(ranks, epochs, strict=True)]
        if None not in lengths and len(set(lengths)) > 1:
            problem = (
                f"The ranks' loaders have {', '.join(map(str, lengths))} batches, and each batch "
                "comes with a collective. At the end of an epoch, the ranks with more batches will "
                "wait for those with fewer."
            )
            fix = (
                "Give every rank the same number of batches, as DistributedSampler does, or put "
                "the training loop inside `with model.join():`."
            )
            return [finding("hang", problem, fix, line=epochs[0].line)]
    return []


def _length(log: Log, epoch: events.Epoch) -> int | None:
    """Return the number of batches in an epoch, or None if that is unknown."""
    # A stream's length is known only if it was read to its end.
    passes = [other for other in log.of(events.Epoch) if other.dataset == epoch.dataset]
    whole = log.whole_epoch(passes) if epoch.source == "stream" else None
    return whole.batches if whole else epoch.length


def _epochs_with_collectives(log: Log) -> list[events.Epoch]:
    numbers = {ended.number for ended in log.of(events.EpochEnded) if ended.communicates}
    return [epoch for epoch in log.of(events.Epoch) if epoch.number in numbers]


def _is_distributed(log: Log) -> bool:
    return any(forward.strategy for forward in log.forwards())


def _skipped_batches(run: Run) -> list[Finding]:
    """Report a rank that skipped a batch which the others trained on."""
    # Cutting an epoch at a number of steps hides the hang that a skipped batch ends in.
    ranks = run.ranks()
    if run.observed("join") or not first_epochs(ranks) or not _is_distributed(ranks[0]):
        return []
    each_step = zip(*map(backwards_of_each_step, ranks), strict=False)
    for number, steps in enumerate(each_step, 1):
        read = [sum(len(backward.batches) for backward in step) for step in steps]
        if len(set(read)) > 1:
            problem = (
                f"For step {number} the ranks read {', '.join(map(str, read))} batches, so rank "
                f"{read.index(max(read))} skipped one that the others did not. It will run out of "
                "batches first, and the others will wait for it."
            )
            fix = (
                "Let all ranks agree on a skip: all_reduce the flag with op=MAX, and skip the "
                "batch on every rank or on none."
            )
            return [finding("hang", problem, fix, line=steps[0][0].line)]
    return []
