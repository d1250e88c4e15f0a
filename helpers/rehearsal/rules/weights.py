"""Rules about weights: they should agree between ranks, and move from step to step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from helpers.findings.codes import Finding, counted, finding, name_some
from helpers.rehearsal import events
from helpers.rehearsal.rules.sizes import backwards_of_each_step
from helpers.rehearsal.run import Run

# A layer that starts at zero, as in LoRA or ControlNet, holds back the gradient of the layers
# before it for a step. A chain of them does so for several.
_STEPS_UNTIL_ALL_GET_GRADIENTS = 5


def steps_side_by_side(run: Run) -> list[tuple[int, tuple[events.Step, ...]]]:
    """Pair the ranks' steps, each with its number from 1, as far as the ranks keep in step."""
    ranks, paired = run.ranks(), []
    for optimizer in run.optimizers():
        paired += list(enumerate(zip(*(log.steps(optimizer) for log in ranks), strict=False), 1))
    if run.observed(
        "join"
    ):  # A rank that has run out of batches skips steps, and catches up later.
        return [(number, steps) for number, steps in paired if number == 1]
    return sorted(paired, key=lambda pair: pair[0])


def differing_weights(steps: tuple[events.Step, ...]) -> list[str]:
    """Name the trained, unsharded weights that differ between the ranks after this step."""
    digests: dict[str, set[int]] = {}
    for weight in (weight for step in steps for weight in step.weights):
        is_trained = weight.owned and (weight.in_model or weight.gradient != "none")
        if is_trained and not weight.sharded:
            digests.setdefault(weight.name, set()).add(weight.digest)
    return [name for name, values in digests.items() if len(values) > 1]


def learning_rates_differ(steps: tuple[events.Step, ...]) -> bool:
    return len({tuple(step.learning_rates) for step in steps}) > 1


def unequal_plateau_metrics(run: Run) -> tuple[events.Plateau, ...]:
    calls = zip(*(log.of(events.Plateau) for log in run.ranks()), strict=False)
    return next((call for call in calls if len({repr(c.metric) for c in call}) > 1), ())


def _schedules_out_of_step(run: Run) -> Sequence[events.Step | events.Plateau]:
    """Return the events that show a scheduler stepping on only some ranks, if there are any."""
    # A schedule that is flat for many epochs shows no difference in the learning rates yet.
    idle = [log for log in run.ranks() if not log.of(events.Plateau)]
    if run.of(events.Plateau) and any(log.has_ended() for log in idle) and not run.crash():
        return run.of(events.Plateau)
    paired = [steps for _, steps in steps_side_by_side(run)]
    if any(map(learning_rates_differ, paired)):
        return ()
    return next((s for s in paired if len({tuple(step.schedule_positions) for step in s}) > 1), ())


def about_divergence(run: Run) -> list[Finding]:
    """Report the first sign that the ranks' learning rates or weights differ."""
    if plateau := unequal_plateau_metrics(run):
        problem = (
            "ReduceLROnPlateau gets a different metric on each rank. So the ranks will lower their "
            "learning rates at different times, and their weights will then differ."
        )
        fix = "Average the metric with dist.all_reduce before you pass it to scheduler.step."
        return [_rates_diverge(problem, fix, plateau[0].line)]
    if unequal := _schedules_out_of_step(run):
        problem = (
            "The scheduler steps on some ranks and not on others, so their learning rates will "
            "differ, and then their weights."
        )
        return [_rates_diverge(problem, "Call scheduler.step on every rank.", unequal[0].line)]
    for number, steps in steps_side_by_side(run):
        if learning_rates_differ(steps):
            groups = zip(*(step.learning_rates for step in steps), strict=False)
            group = next(rates for rates in groups if len(set(rates)) > 1)
            listed = ", ".join(f"{rate:.3g}" for rate in group)
            problem = f"In step {number} the ranks have different learning rates: {listed}."
            fix = "Step the scheduler on every rank, and from values that all ranks share."
            return [_rates_diverge(problem, fix, steps[0].line)]
        if names := differing_weights(steps):
            total = sum(weight.owned for weight in steps[0].weights)
            problem = (
                f"After step {number} the ranks differ in {name_some(names)} ({len(names)} of "
                f"{counted(total, 'weight tensor')}), so they train different models."
            )
            fix = _why_they_differ(run, number, [w for w in steps[0].weights if w.name in names])
            layer = names[0].rpartition(".")[0]
            return [finding("ranks-diverge", problem, fix, layer=layer, line=steps[0].line)]
    return []


def _rates_diverge(problem: str, fix: str, line: str | None) -> Finding:
    found = finding("ranks-diverge", problem, fix, line=line)
    return replace(found, lesson="11_the_training_loop")


def _why_they_differ(run: Run, number: int, differing: list[events.Weight]) -> str:
    """Return the fix for weights that differ. It names a cause only if that was seen."""
    log = run.ranks()[0]
    step = backwards_of_each_step(log)[:number][-1]
    wrapped = [f for backward in step for f in backward.forwards if f.strategy == "ddp"]
    if not any(weight.in_ddp for s in log.of(events.Step) for weight in s.weights):
        if not (run.strategies() or log.of(events.Combined)):
            return "Nothing averages the gradients. Wrap the model in DistributedDataParallel."
    elif not all(weight.in_ddp for weight in differing):
        return (
            "DDP does not know of these weights. Put them inside the module that it wraps, and "
            "make them trainable before you wrap it."
        )
    elif not wrapped:
        return "The model is called past its DDP wrapper. Call the wrapper, not its `.module`."
    elif not wrapped[-1].synced:
        return "The step's last batch ran under no_sync(). Leave that one outside it."
    return (
        "The cause is unknown. Look for a weight or a gradient that one rank changes on its own, "
        "and check that all ranks start from the same weights."
    )


def about_nan(run: Run) -> list[Finding]:
    """Report a loss or a gradient that stays NaN or infinite."""
    # One bad batch that the script skips is no fault. It is one if the NaN stays.
    for log in run.ranks():
        passes = log.backwards()
        bad = list(takewhile(lambda backward: not backward.finite, reversed(passes)))[::-1]
        spoiled = [w.name for step in log.steps()[-1:] for w in step.weights if w.gradient == "nan"]
        if len(bad) < max(1, min(2, len(passes))) and not spoiled:
            continue
        if not bad:
            problem = f"The loss is finite, but the gradient of {name_some(spoiled)} is NaN."
        elif len(bad) == len(passes):
            problem = "The loss is NaN or infinite in every batch."
        else:
            problem = f"The loss is NaN or infinite from batch {len(passes) - len(bad) + 1} on."
        fix = (
            "The cause is unknown. Run a step under torch.autograd.detect_anomaly(), which names "
            "the first operation whose gradient is NaN."
        )
        if any(f.nan_input for backward in run.of(events.Backward) for f in backward.forwards):
            fix = "The model's input already has a NaN in it. Check the data and its normalization."
        return [finding("not-finite", problem, fix, line=(bad or passes)[0].line)]
    return []


def about_stuck_weights(run: Run) -> list[Finding]:
    """Report trainable weights that did not change in two or more steps."""
    ranks = run.ranks()
    found: list[Finding] = []
    for optimizer in sorted({step.optimizer for step in ranks[0].of(events.Step)}):
        steps = [step for log in ranks for step in log.steps(optimizer)]
        if (count := len(ranks[0].steps(optimizer))) >= 2:
            found += _stuck(steps, count, bool(run.observed("single logit")))
    # A script can have an optimizer for each weight.
    return list({one.problem: one for one in found}.values())[:3]


def _stuck(steps: list[events.Step], count: int, single_logit: bool) -> Iterator[Finding]:
    """Yield the reason why one optimizer's weights did not change in its `count` steps."""
    history: dict[str, list[events.Weight]] = {}
    for weight in (weight for step in steps for weight in step.weights):
        history.setdefault(weight.name, []).append(weight)
    last = {name: seen[-1] for name, seen in history.items()}
    gradients = {name: {w.gradient for w in seen} - {"none"} for name, seen in history.items()}
    still = [name for name, seen in history.items() if all(w.digest == w.before for w in seen)]
    owned = [name for name in history if last[name].owned]

    def stuck(names: list[str], why: str, fix: str) -> Finding:
        problem = (
            f"{name_some(names)} ({len(names)} in all) learned nothing in {count} steps: {why}."
        )
        layer = names[0].rpartition(".")[0]
        return finding("weights-stuck", problem, fix, layer=layer, line=steps[0].line)

    # The optimizer may own fp32 copies of the model's weights, which the script copies back.
    has_copies = any(gradients[name] and not last[name].in_model for name in owned) and any(
        last[name].dtype != "float32" for name in history if not last[name].owned
    )
    ownerless = [name for name in still if not last[name].owned and gradients[name]]
    if ownerless and not has_copies:
        fix = (
            "Build the optimizer after the model is complete, and after fully_shard. If they are "
            "meant to be frozen, call requires_grad_(False) on them."
        )
        yield stuck(ownerless, "they get gradients, but no optimizer owns them", fix)
        return

    zero = [name for name in owned if gradients[name] == {"zero"}]
    all_zero = zero and all(gradients[name] <= {"zero"} for name in owned)
    if not all_zero:  # A bias before BatchNorm has no gradient either, so go by whole layers.
        alive = {name.rpartition(".")[0] for name in owned if name not in zero}
        warmed_up = count >= _STEPS_UNTIL_ALL_GET_GRADIENTS
        zero = [n for n in zero if warmed_up and n in still and n.rpartition(".")[0] not in alive]
    rounded = [
        name
        for name in still
        if last[name].owned and "nonzero" in gradients[name] and "16" in last[name].dtype
    ]
    has_rate = any(any(step.learning_rates) or not step.learning_rates for step in steps)
    if zero:
        fix = "The cause is unknown. Check that the loss depends on them."
        if single_logit:
            fix = (
                "cross_entropy on a single logit is always 0. Use binary_cross_entropy_with_logits."
            )
        yield stuck(zero, "their gradient is exactly zero", fix)
    elif rounded and has_rate:
        why = f"they are {last[rounded[0]].dtype}, and rounding removes each update"
        yield stuck(rounded, why, "Keep the weights in fp32, and use autocast for 16-bit speed.")
    elif owned and set(owned) <= set(still):
        if not any(gradients[name] for name in owned):
            fix = "Call backward() and then step(), with no zero_grad() between them."
            yield stuck(owned, "they have no gradient when the optimizer steps", fix)
        elif len({tuple(step.learning_rates) for step in steps}) == 1:  # So this is no warm-up.
            why = f"the learning rate is {max(steps[0].learning_rates, default=0):.3g}"
            yield stuck(owned, why, "Raise it, or step the scheduler that should.")
