"""Rules about the rest of the training loop: saving, accumulating and scheduling."""

from itertools import pairwise
from pathlib import Path

from helpers.findings.codes import Finding, finding, name_layers
from helpers.rehearsal import events
from helpers.rehearsal.rules.sizes import Sizes, backwards_of_each_step, usual
from helpers.rehearsal.run import Log, Run


def about_files(run: Run) -> list[Finding]:
    """Report a file that several ranks write."""
    writers: dict[Path, dict[int, str | None]] = {}
    for rank, log in enumerate(run.ranks()):
        for wrote in log.of(events.Wrote):
            writers.setdefault(wrote.path, {}).setdefault(rank, wrote.line)
    shared = [path for path, ranks in writers.items() if len(ranks) > 1]
    frameworks = {wrote.path for wrote in run.of(events.Wrote) if wrote.by_framework}
    own = [path for path in shared if path not in frameworks and events.is_checkpoint(path)]
    if not (shared := sorted(shared, key=lambda path: path not in own)):
        return []
    more = f" and {len(shared) - 1} more" if shared[1:] else ""
    problem = (
        f"{len(writers[shared[0]])} ranks write the same file, `{shared[0].name}`{more}. Their "
        "writes can mix, and leave a file that does not load."
    )
    fix = "Save on rank 0 only, and call dist.barrier() before another rank reads the file."
    line = next(iter(writers[shared[0]].values()))
    if shared[0] in frameworks:
        problem += " The framework does this itself."
        fix = "Keep the call on every rank, and check that the checkpoint loads."
    return [finding("checkpoint-race", problem, fix, line=line, severity=None if own else "note")]


def about_the_loop(run: Run, sizes: Sizes) -> list[Finding]:
    """Report mistakes in how rank 0 clears, clips and accumulates, and in its model's mode."""
    log = run.ranks()[0]
    found = _not_cleared(log) + _discarded(log, sizes) + _clipped_while_scaled(log)
    found += _in_eval_mode(log) + _updated_twice(log) + _not_frozen(log)
    return found + _redundant_sync(log, sizes) + _schedule_ticks(log)


def spoils_the_gradient(run: Run, sizes: Sizes) -> bool:
    """Return whether one of these rules has found a fault that explains any gap from one device."""
    log = run.ranks()[0]
    found = _discarded(log, sizes) + _clipped_while_scaled(log)
    return any(one.severity != "note" for one in found)


def _discarded(log: Log, sizes: Sizes) -> list[Finding]:
    if not sizes.discarded:
        return []
    batch, made = sum(sizes.shares), sizes.accumulate + sizes.discarded
    problem = (
        f"zero_grad() clears the gradients of {sizes.discarded} of a step's {made} batches before "
        f"the optimizer sees them. So {batch * sizes.accumulate} samples count, of {batch * made}."
    )
    fix = "Call zero_grad() once for each step, just after optimizer.step()."
    line = next(b.discarded_at for b in log.backwards() if b.discarded_at)
    by_hand = any(source.reads_gradients for source in log.of(events.Source))
    if by_hand:
        problem += " The script also uses `.grad` itself: if it keeps its own sum, all is well."
    severity = "note" if by_hand else None
    return [finding("gradients-discarded", problem, fix, line=line, severity=severity)]


def _clipped_while_scaled(log: Log) -> list[Finding]:
    problem = (
        "The gradients are clipped while the GradScaler still has them {0} times too large. "
        "The step then divides them by {0}, so the limit is that much too small."
    )
    fix = "Call scaler.unscale_(optimizer) before you clip."
    return [
        finding("clipped-while-scaled", problem.format(clip.detail), fix, line=clip.line)
        for clip in log.observed("clipped while scaled")[:1]
    ]


def _not_frozen(log: Log) -> list[Finding]:
    backward = log.backwards()[-1]
    if not (layers := list(dict.fromkeys(backward.frozen_norms))):
        return []
    problem = (
        f"BatchNorm in {name_layers(layers)} has frozen weights, but is in training mode. It uses "
        "each batch's statistics, and its running statistics still change."
    )
    fix = "To freeze it fully, call .eval() on it after each model.train()."
    line = backward.forwards[0].line
    return [finding("batchnorm-not-frozen", problem, fix, layer=layers[0], line=line)]


def _not_cleared(log: Log) -> list[Finding]:
    for optimizer in sorted({step.optimizer for step in log.of(events.Step)}):
        later = log.steps(optimizer)[1:]
        if len(later) >= 2 and all(step.reused_gradients for step in later):
            problem = (
                f"The gradients were never cleared in {len(later) + 1} steps. So each step uses "
                "the sum over all batches so far, and not the global batch's gradient."
            )
            fix = "Call optimizer.zero_grad() after each optimizer.step()."
            return [finding("gradients-not-cleared", problem, fix, line=later[0].line)]
    return []


def _in_eval_mode(log: Log) -> list[Finding]:
    steps = backwards_of_each_step(log)
    training = [any(f.training for b in step for f in b.forwards) for step in steps]
    matters = any(b.norms or any(draw.dropout for draw in b.draws.values()) for b in steps[0])
    last = [forward for backward in steps[-1] for forward in backward.forwards]
    if not (matters and last and training[0]) or training[-1]:
        return []
    problem = (
        f"From step {training.index(False) + 1} on, the model is trained in eval mode: BatchNorm "
        "uses its running statistics in place of the batch's, and dropout is off."
    )
    fix = "Call model.train() after each validation."
    return [finding("training-in-eval-mode", problem, fix, line=last[0].line)]


def _updated_twice(log: Log) -> list[Finding]:
    backward = next((b for b in log.backwards() if b.updated_twice), None)
    if backward is None:
        return []
    layers = list(dict.fromkeys(backward.updated_twice))
    problem = (
        f"Activation checkpointing runs BatchNorm in {name_layers(layers)} again during "
        "backward(), so each batch updates the running statistics twice."
    )
    fix = (
        "Keep BatchNorm outside the checkpointed blocks, or give it the momentum "
        "1 - sqrt(1 - momentum), which is 0.051 in place of 0.1."
    )
    return [finding("batchnorm-updated-twice", problem, fix, layer=layers[0], line=backward.line)]


def _redundant_sync(log: Log, sizes: Sizes) -> list[Finding]:
    steps = backwards_of_each_step(log)
    synced = usual(sum(any(f.synced for f in b.forwards) for b in step) for step in steps)
    if not 1 < sizes.accumulate <= synced or sizes.devices == 1:
        return []
    problem = (
        f"DDP all-reduces the gradients after each of the {sizes.accumulate} batches of a step. "
        "The result is right, but once would be enough."
    )
    fix = "Run the forward and backward pass of all but the last batch under model.no_sync()."
    return [finding("redundant-sync", problem, fix, line=steps[0][0].line)]


def ticks_per_step(log: Log) -> int:
    """Count how often the scheduler usually steps for each optimizer step."""
    pairs = (
        zip(x.schedule_positions, y.schedule_positions, strict=False)
        for x, y in pairwise(log.steps())
    )
    return usual(max((after - before for before, after in pair), default=0) for pair in pairs)


def _schedule_ticks(log: Log) -> list[Finding]:
    # accelerate steps a prepared scheduler once for each rank, and scripts allow for that.
    if (ticks := ticks_per_step(log)) <= 1 or log.steps()[-1].scheduled_by_library:
        return []
    problem = (
        f"The scheduler steps {ticks} times for each optimizer step, so a schedule whose length "
        f"is in optimizer steps ends {ticks} times too early."
    )
    fix = f"Step it once after each optimizer step, or multiply its lengths by {ticks}."
    return [finding("schedule-ticks", problem, fix, line=log.steps()[0].line)]
