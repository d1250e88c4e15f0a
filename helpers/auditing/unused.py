"""Which parameters get no gradient from a whole per-device batch?

A router may pass over an expert for a few samples, and never for a full batch. So a parameter that
a probe's small share left out is only a suspect, until a full batch has left it out too.
"""

from dataclasses import replace

from helpers.auditing.loading import Samples
from helpers.auditing.plan import Plan
from helpers.auditing.probes import FirstLook
from helpers.auditing.ranks import on_one_rank
from helpers.auditing.steps import StepRunner, Trial, UserCode
from helpers.findings import rules
from helpers.findings.codes import Finding, finding, name_some
from helpers.findings.outcome import Outcome

WHAT = "Unused parameters"
_SEEDS = 8
_MOST_SAMPLES = 1024


def check_unused(plan: Plan, by_rank: list[list[str]], outcome: Outcome) -> None:
    """Report parameters that get no gradient, if the strategy cannot accept that.

    `by_rank` has, for each rank of the probe, the parameters that its share did not use.
    """
    if plan.step.strategy == "dp" or plan.ddp_options.get("find_unused_parameters"):
        return
    suspects = list(dict.fromkeys(name for names in by_rank for name in names))
    always = {name for name in suspects if all(name in names for names in by_rank)}
    names = suspects
    if suspects and plan.is_reduced:
        names = _confirm(plan, by_rank, always, outcome)
    skipped = []
    if plan.look.draws_single_numbers or plan.look.draws_outside_pytorch:
        skipped = on_one_rank(_skipped_at_random, plan.code, plan.look, plan.few_samples)

    if plan.step.strategy == "fsdp" or plan.ddp_options.get("static_graph"):
        outcome.findings += _used_unevenly(plan, [n for n in names if n not in always] + skipped)
    elif found := rules.unused_parameters(list(dict.fromkeys(names + skipped))):
        problem, fix = found[0].problem, found[0].fix
        if skipped:
            which = f"{len(skipped)} of them" if names else "them"
            problem += f" The step skips {which} at random, as LayerDrop does."
        if not always.intersection(names):  # Other batches train them, so they have to stay.
            fix = "Pass find_unused_parameters=True to DDP."
        fix += ' If your script does that, give audit ddp_options={"find_unused_parameters": True}.'
        outcome.findings.append(finding("unused-parameters", problem, fix, layer=found[0].layer))


def _confirm(plan: Plan, by_rank: list[list[str]], always: set[str], outcome: Outcome) -> list[str]:
    """Give the ranks the rest of their batches. Parameters that get used leave `always`."""
    share, probed = len(plan.shares[0]), sum(map(len, plan.shares))
    missing = plan.per_device_batch - share
    budget = min(missing * len(by_rank), max(plan.affordable, probed), _MOST_SAMPLES)
    more = plan.reader.samples(probed + budget)[probed:]
    job = plan.trial, by_rank, more, missing
    left, complete, used = on_one_rank(_try_more_samples, *job)
    depends_on_data = bool(used) or any(set(names) != always for names in by_rank)
    always -= used
    if left and not complete and depends_on_data:
        why = (
            f"the samples decide which parameters are used. A few samples left out "
            f"{name_some(left)}, and a batch of {plan.per_device_batch:,} is too costly to run here"
        )
        outcome.skip(WHAT, why)
        return []
    return left


def _try_more_samples(
    trial: Trial, by_rank: list[list[str]], more: Samples, missing: int
) -> tuple[list[str], bool, set[str]]:
    """Return the names that stay unused, whether that is for a whole batch, and the names used."""
    used: set[str] = set()
    for left in by_rank:
        tried = 0
        while left and tried < missing:
            if not more:
                return left, False, used
            size = min(trial.conditions.period, missing - tried)
            piece, more = more[:size], more[size:]
            runner = trial.runner()
            runner.gradient(piece)
            unused = set(runner.unused())
            used |= set(left) - unused
            left = [name for name in left if name in unused]
            tried += len(piece)
        if left:
            return left, True, used
    return [], True, used


def _skipped_at_random(code: UserCode, look: FirstLook, samples: Samples) -> list[str]:
    """Name the parameters that the same samples use or not, as the step's random numbers fall."""
    tries = [replace(look.conditions, quantile=quantile) for quantile in (0.5, 0.001, 0.999)]
    if look.draws_outside_pytorch:
        tries += [replace(look.conditions, seed=seed) for seed in range(1, _SEEDS)]
    unused = []
    for attempt in tries:
        runner = StepRunner(code, attempt)
        runner.gradient(samples)
        unused.append(runner.unused())
    everywhere = set.intersection(*map(set, unused))
    return list(dict.fromkeys(n for names in unused for n in names if n not in everywhere))


def _used_unevenly(plan: Plan, names: list[str]) -> list[Finding]:
    """Report parameters that some batches use and others do not."""
    # FSDP, and DDP with a static graph, accept a parameter that no rank ever uses.
    if not names:
        return []
    problem = f"Some batches use {name_some(names)} ({len(names)} in all), and others do not."
    if plan.step.strategy == "fsdp":
        problem += " FSDP needs every rank to use the same parameters, or its collectives hang."
        fix = "Run every layer on every rank, and multiply the unwanted outputs by zero."
    else:
        problem += " With static_graph=True, DDP needs the same parameters in every step."
        fix = "Pass find_unused_parameters=True in its place."
    return [finding("unused-parameters", problem, fix, layer=names[0].rpartition(".")[0])]
