"""Two steps under the real DataParallel, DDP or FSDP, to see the errors that those raise."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from helpers.auditing.plan import Plan
from helpers.auditing.ranks import on_ranks
from helpers.auditing.steps import Trial
from helpers.comparing.gaps import distance, percent
from helpers.emulation.devices import virtual_devices
from helpers.findings.codes import Finding, finding, name_place
from helpers.findings.outcome import RUN_FAILED, Outcome, short_reason
from helpers.memory.step import TrainingStep
from helpers.workers.errors import CollectiveError, WorkerError

NAMES = {"dp": "DataParallel", "ddp": "DDP", "zero1": "DDP", "fsdp": "FSDP"}

_FIX_CALL_THE_WRAPPER = (
    "The wrapper only knows `forward`. Move the computation into `forward`, and call model(...). "
    "To read a setting, use model.module."
)
# Words in PyTorch's error -> the fix.
_FIXES = {
    "ready only once": "Pass use_reentrant=False to checkpoint, or run the model only once for "
    "each backward pass. With find_unused_parameters=True, use no parameter outside `forward`.",
    "Parallel' object": _FIX_CALL_THE_WRAPPER,
    "modified by an inplace operation": "DDP overwrites BatchNorm's buffers before each forward "
    "pass, and the first pass still needs them. Make one call to the model and do both passes in "
    "its `forward`, or convert to SyncBatchNorm.",
    "only for scalar outputs": "DataParallel gathers one loss from each device. Take their mean.",
    "finished reduction": "Use every output of `forward` in the loss, or detach the others.",
    "DTensor": "FSDP gathers a unit's weights when the unit is called. Use them only inside its "
    "`forward`, and call model(...) in the loss.",
    "scalar parameters": "Give that parameter the shape (1,).",
}


@dataclass(frozen=True)
class WrappedSteps:
    gradient: Tensor  # In the first step, compressed.
    wrapper_was_called: bool


def check_wrapper(plan: Plan, unused: list[str], outcome: Outcome) -> Tensor | None:
    """Return the wrapper's gradient, if all ranks agree on it and it covers every parameter.

    Parameters in `unused` are frozen first. They are reported separately, and DDP would stop at
    them before it showed any other error.
    """
    name = NAMES[plan.step.strategy or "ddp"]
    options = plan.ddp_options
    if options.get("find_unused_parameters"):
        unused = []
    ranks = 1 if plan.step.strategy == "dp" else len(plan.shares)
    try:
        first, *others = on_ranks(ranks, _two_steps, plan.trial, plan.step, options, unused)
    except RUN_FAILED as error:
        if isinstance(error, CollectiveError) and unused and plan.step.strategy == "fsdp":
            why = "the few samples that were run here took the ranks through different layers"
            outcome.skip(f"Errors that {name} raises", why)
        else:
            outcome.findings.append(_failure(name, error))
        return None

    apart = max((distance(other.gradient, first.gradient) for other in others), default=0)
    if not first.wrapper_was_called and plan.step.strategy == "dp" and len(plan.shares) > 1:
        problem = "The loss never calls the wrapper, so the whole batch runs on device 0."
        outcome.findings.append(finding("idle-devices", problem, _FIX_CALL_THE_WRAPPER))
    elif apart > 1e-6:  # An all-reduce gives every rank the same bits.
        problem = f"After backward(), the ranks' gradients are {percent(apart)} apart."
        fix = "Leave the gradients to the wrapper: call backward() once, on the whole loss."
        if not first.wrapper_was_called:
            problem += f" The loss never calls the wrapper, so {name} does not average them."
            fix = _FIX_CALL_THE_WRAPPER
        outcome.findings.append(finding("ranks-diverge", problem, fix))
        return None
    return None if unused else first.gradient


def _failure(name: str, error: WorkerError | CollectiveError) -> Finding:
    reason, line = short_reason(error), name_place(error.place)
    if isinstance(error, CollectiveError):
        problem = f"Under {name}, the ranks' collectives do not match: {reason}"
        fix = "Make every rank call the same collectives in the same order, with the same shapes."
        return finding("hang", problem, fix, line=line)
    problem = f"The step runs on one device, but under {name} it raises {reason}"
    fallback = "Run your step in `launch` to see the whole traceback."
    if name == "DataParallel":
        fallback = "DataParallel splits every tensor argument along dimension 0, and joins the "
        fallback += "outputs along it. If your batch does not allow that, use DDP."
    fix = next((fix for words, fix in _FIXES.items() if words in reason), fallback)
    return finding("crash", problem, fix, line=line)


def _two_steps(
    trial: Trial,
    step: TrainingStep,
    ddp_options: dict[str, Any],
    unused: list[str],
) -> WrappedSteps:
    """Train under the real wrapper in this rank, and return the first step's gradient."""
    # DDP notices some mistakes of one step only as the next step begins.
    runner, shares = trial.runner(), trial.shares
    for name in unused:
        runner.model.get_parameter(name).requires_grad_(False)
    calls: list[None] = []
    with virtual_devices(len(shares)):
        wrapper = _wrap(runner.model, step, ddp_options)
        wrapper.register_forward_pre_hook(lambda *_: calls.append(None))
        samples = trial.samples if step.strategy == "dp" else shares[dist.get_rank()]
        gradient = runner.gradient(samples, wrapper)
        if step.strategy != "dp":
            runner.gradient(samples, wrapper)
    return WrappedSteps(gradient, bool(calls))


def _wrap(model: nn.Module, step: TrainingStep, ddp_options: dict[str, Any]) -> nn.Module:
    if step.strategy == "dp":
        return nn.DataParallel(model)
    if step.strategy != "fsdp":  # ZeRO is DDP with another optimizer.
        return nn.parallel.DistributedDataParallel(model, **ddp_options)
    # Imported here, since it takes a second and few audits need it.
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for name in [*step.units, ""]:
        fully_shard(model.get_submodule(name), mesh=mesh)
    return model
