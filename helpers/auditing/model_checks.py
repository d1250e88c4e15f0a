"""The checks that look inside the model: by running it if possible, or else from its shapes."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from helpers.auditing import probes
from helpers.auditing.gradients import GAP, GradientChecks
from helpers.auditing.loading import Samples
from helpers.auditing.plan import Job, make_plan, samples_that_fit
from helpers.auditing.probes import FirstLook
from helpers.auditing.ranks import on_one_rank, predict_in_a_rank
from helpers.auditing.sizing import batchnorm_values_from_shapes
from helpers.auditing.steps import OUTSIDE
from helpers.auditing.unused import WHAT as UNUSED
from helpers.auditing.wrappers import NAMES
from helpers.findings import rules
from helpers.findings.codes import counted, name_place
from helpers.findings.outcome import RUN_FAILED, Outcome, short_reason
from helpers.findings.rules import BatchNorm


@dataclass(frozen=True)
class ModelResults:
    batchnorms: list[BatchNorm]
    has_batchnorm: bool | None  # One that is training. None if that is unknown.
    gap: float | None = None
    gap_shares: list[list[int]] = field(default_factory=list)
    gap_from_accumulation: Callable[[], float | None] = lambda: None  # Measured when asked for.


def check_model_on_devices(
    job: Job, outcome: Outcome, why_not_run: str | None, activations_per_sample: float | None
) -> ModelResults:
    """Check BatchNorm, the gradient gap, unused parameters and the wrapper.

    `activations_per_sample` is in bytes, or None if memory could not be predicted.
    """
    most_samples = None
    if activations_per_sample is not None:
        most_samples = samples_that_fit(activations_per_sample)
        if most_samples < min(4, sum(job.epoch.shares)):  # Two on each of two ranks.
            why_not_run = why_not_run or "this machine has too little free memory for a few samples"
    if why_not_run:
        return _from_shapes(job, outcome, why_not_run)
    look, few_samples = _first_look(job, most_samples)
    norms = _check_batchnorms(job, look.values_per_sample, outcome)
    _list_unchecked(job, look, outcome)
    plan = make_plan(job, look, few_samples, most_samples)

    obstacle = None
    if job.has_16_bit_weights and not look.conditions.in_fp32:
        obstacle = "rounding in 16 bits would hide it, and the step does not run in fp32"
    if rules.batchnorm_single_value(norms, [len(share) for share in plan.shares]):
        obstacle = "BatchNorm would raise before there is a gradient"
    checks = GradientChecks(plan, outcome, obstacle)
    gap = checks.run()
    return ModelResults(norms, bool(norms), gap, plan.indices, checks.gap_from_accumulation)


def _from_shapes(job: Job, outcome: Outcome, why: str) -> ModelResults:
    """Check only BatchNorm, for a model that cannot run here, and list the rest as not checked."""
    wrapper = NAMES[job.step.strategy or "ddp"]
    others = [UNUSED.lower()] if wrapper != "DataParallel" else []
    what = ", ".join([GAP, *others, f"errors that {wrapper} raises"])
    outcome.skip(what, f"{why}. To check these, audit the same model with fewer, smaller layers")
    if not any(hasattr(module, "running_mean") for module in job.model.modules()):
        return ModelResults([], False)
    with outcome.checking("BatchNorm"):
        values = predict_in_a_rank(batchnorm_values_from_shapes, job.code, job.reader.samples(2))
        norms = _check_batchnorms(job, values, outcome)
        return ModelResults(norms, bool(norms))
    return ModelResults([], None)


def _first_look(job: Job, most_samples: int | None) -> tuple[FirstLook, Samples]:
    """Run one step on as few samples as it accepts, and in fp32 if it allows that."""
    counts = [min(2, job.loader_batch)]
    # Some losses have the batch size built in, or need two samples of one class.
    if job.loader_batch > 2 and 2 * job.loader_batch <= (most_samples or 0):
        counts.append(job.loader_batch)
    for count in counts:
        samples = job.reader.samples(count)
        for in_fp32 in (True, False) if job.has_16_bit_weights else (False,):
            try:
                look = on_one_rank(probes.first_look, job.code, samples, in_fp32, quiet=False)
            except RUN_FAILED as error:
                failure = error
                continue
            if len(look.unused) == sum(p.requires_grad for p in job.model.parameters()):
                raise ValueError("no gradient reaches the model. The loss must use its argument.")
            return look, samples
    where = f", at {line}" if (line := name_place(failure.place)) else ""
    raise ValueError(
        f"a training step fails even on one device: {short_reason(failure)} "
        f"(on the CPU, with {counted(counts[-1], 'sample')}{where})"
    ) from failure


def _check_batchnorms(
    job: Job, values_per_sample: dict[str, float], outcome: Outcome
) -> list[BatchNorm]:
    """Work out what each BatchNorm sees in the real job, and report those that see too little."""
    shares, step = job.epoch.shares, job.step
    can_sync = step.strategy != "dp" and step.devices > 1
    norms = []
    for layer, values in values_per_sample.items():
        module = nn.Module() if layer == OUTSIDE else job.model.get_submodule(layer)
        synced = can_sync and isinstance(module, nn.SyncBatchNorm)
        samples = sum(shares) if synced else min(shares)  # DataParallel's last chunk may be short.
        custom_class = rules.custom_batchnorm_class(module)
        norms.append(BatchNorm(layer, synced, samples, round(values * samples), custom_class))
    outcome.findings += rules.batchnorm_single_value(norms, shares, job.epoch.last_shares)
    outcome.findings += rules.batchnorm_small_batch(
        norms, shares, step.strategy or "ddp", accumulate=step.accumulate
    )
    return norms


def _list_unchecked(job: Job, look: FirstLook, outcome: Outcome) -> None:
    """List as not checked what the step does that the comparison cannot follow."""
    trains_in_16_bits = any(p.requires_grad and p.itemsize == 2 for p in job.model.parameters())
    if look.conditions.in_fp32 and trains_in_16_bits:
        why = "the gradients were compared on an fp32 copy of the model. A small update to a "
        outcome.skip("Rounding in 16-bit weights", f"{why}16-bit weight can be lost completely")
    if look.shuffles_batch:
        why = "the step shuffles its batch, as mixup does, and each device will pair only its own "
        outcome.skip("Random pairs of samples", f"{why}samples. The audit left them in order")
    if look.outside_parameters and job.step.strategy != "dp":
        why = f"the loss also uses {counted(look.outside_parameters, 'trainable parameter')} that "
        why += "the wrapper does not hold, and so does not average. Put them in the model, wrap "
        outcome.skip("Parameters outside the model", f"{why}them separately, or freeze them")
