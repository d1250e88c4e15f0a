"""`audit`: it checks the arguments, runs each group of checks, and gathers the report."""

import inspect
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from math import ceil
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from helpers.auditing import loading, sampler_checks
from helpers.auditing.memory_checks import MemoryChecks
from helpers.auditing.model_checks import check_model_on_devices
from helpers.auditing.plan import Job, ranks_that_fit
from helpers.auditing.report import Report
from helpers.auditing.sizing import Limit
from helpers.auditing.steps import UserCode
from helpers.findings import rules
from helpers.findings.codes import most_serious_first
from helpers.findings.outcome import Outcome
from helpers.guards.guarding import describe_skipped, guarded
from helpers.memory.gpus import GPU, find_gpu
from helpers.memory.meta_cuda.shapes import map_tensors, without_data
from helpers.memory.step import Loss, MakeOptimizer, TrainingStep, check_model, cross_entropy
from helpers.memory.strategies.units import unit_names
from helpers.usercode.generators import random_state_kept, seed_everything
from helpers.usercode.ownership import is_users
from helpers.workers import torchrun
from helpers.workers.launcher import prepare
from helpers.workers.startup import preloaded

if TYPE_CHECKING:  # It takes a second to import.
    from torch.distributed.fsdp import MixedPrecisionPolicy

STRATEGIES = "dp", "ddp", "zero1", "fsdp"


def audit(
    model: nn.Module,
    loader: DataLoader,
    *,
    loss: Loss | None = None,
    strategy: str = "ddp",
    devices: int = 2,
    optimizer: MakeOptimizer = torch.optim.SGD,
    amp: torch.dtype | None = None,
    gpu_memory: float | None = None,
    gpu: str | GPU | None = None,
    accumulate: int = 1,
    units: Any = None,
    ddp_options: Mapping[str, object] | None = None,
    mp_policy: "MixedPrecisionPolicy | None" = None,
    reshard_after_forward: bool | None = None,
    mesh_shape: tuple[int, int] | None = None,
) -> Report:
    """Find out on this machine what will change when `model` trains on `devices` devices.

    The model runs in other processes, so it, the loader and the random state stay as they are.
    Files that your code writes go to a scratch folder, and only reads are sent over the network.

    Args:
        model: Not wrapped. If it is in `eval()` mode as a whole, it is audited in `train()` mode.
            If it is too large for this machine, build it on the meta device. The checks that need
            its values are then listed as not checked.
        loader: Your own, with the `batch_size` that you would type under `strategy`.
        loss: `loss(model, batch)` gives a scalar. The default is cross-entropy, for an
            `(inputs, targets)` batch. It may call collectives and `.cuda()`. As in your script,
            `model` is the wrapper.
        strategy: "dp", "ddp", "zero1" or "fsdp".
        devices: How many devices you plan to use.
        optimizer: `optimizer(parameters)` gives an optimizer.
        amp: None, `torch.float16` or `torch.bfloat16`.
        gpu_memory: In place of `gpu`, the bytes that tensors may take on one device.
        gpu: A name in `memory.GPUS`, or a `memory.GPU`.
        accumulate: How many batches make one optimizer step.
        units: For "fsdp", the modules to shard as units, in place of each repeated block. Give
            modules, their classes, or names such as "layers.*".
        ddp_options: What your script passes to DDP, such as `{"find_unused_parameters": True}`.
        mp_policy, reshard_after_forward, mesh_shape: FSDP's settings, as for `memory.predict`.
            They affect only the memory.
    """
    _check_arguments(loader, strategy, gpu, gpu_memory, ddp_options)
    model = getattr(model, "_orig_mod", model)  # `torch.compile` keeps the plain model there.
    check_model(model)
    step = TrainingStep(
        loss=loss,
        amp=amp,
        optimizer=optimizer,
        strategy=strategy,
        devices=devices,
        accumulate=accumulate,
        units=units,
        mp_policy=mp_policy,
        reshard_after_forward=reshard_after_forward,
        mesh_shape=mesh_shape,
    )
    step = replace(step, loss=None)  # The loss travels with the model, in `UserCode`.
    if strategy == "fsdp":
        step = replace(step, units=unit_names(model, units))
    limit = Limit(find_gpu(gpu), gpu_memory)

    with ExitStack() as stack:
        stack.enter_context(preloaded(_libraries_of(model, loss, loader.collate_fn)))
        stack.enter_context(random_state_kept())
        prepare()
        guard = stack.enter_context(guarded())  # The data set is read in this process.
        outcome = Outcome()
        epoch = _check_loader(loader, strategy, devices, outcome)
        seed_everything(0)
        reader = loading.SampleReader(loader)
        most_ranks = ranks_that_fit(model)
        why_not_run = _why_not_run(model, most_ranks, devices)
        code = UserCode(_to_send(model, why_not_run), loss or cross_entropy, loader.collate_fn)
        job = Job(model, code, step, dict(ddp_options or {}), epoch, reader, most_ranks)

        memory = MemoryChecks(job, limit, outcome)
        results = check_model_on_devices(job, outcome, why_not_run, memory.activations_per_sample)
        remedies = memory.check_fit(results.has_batchnorm, results.gap_from_accumulation)
        outcome.notes += describe_skipped(guard)

    return Report(
        strategy=strategy,
        devices=devices,
        per_device_batch=epoch.shares[0],
        global_batch=sum(epoch.shares) * accumulate,
        normalization_batch=min((norm.samples for norm in results.batchnorms), default=None),
        steps_per_epoch=epoch.batches and ceil(epoch.batches / accumulate),
        batchnorms=results.batchnorms,
        gradient_gap=results.gap,
        gap_shares=results.gap_shares,
        memory=memory.predictions,
        gpu_memory=gpu_memory,
        findings=most_serious_first(outcome.findings),
        unchecked=outcome.unchecked,
        batch_size=loader.batch_size,
        accumulate=accumulate,
        gpu=limit.gpu,
        fits=memory.fits,
        units=step.units,
        remedies=remedies,
        notes=list(dict.fromkeys(outcome.notes)),
    )


def _check_arguments(
    loader: object,
    strategy: str,
    gpu: str | GPU | None,
    gpu_memory: float | None,
    ddp_options: Mapping[str, object] | None,
) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a DataLoader, not a {type(loader).__name__}")
    if loader.batch_sampler is None:
        raise ValueError(
            "the loader has batch_size=None, so its batches cannot be shared out. Give it a data "
            "set of single samples, and a batch_size."
        )
    if strategy not in STRATEGIES:
        raise ValueError(
            f"strategy must be 'dp' or 'ddp', or to shard 'zero1' or 'fsdp', not {strategy!r}"
        )
    if gpu_memory is not None and not (isinstance(gpu_memory, Real) and float(gpu_memory) >= 1024):
        raise ValueError(f"gpu_memory is in bytes, such as 16 * 2**30; got {gpu_memory!r}")
    if gpu is not None and gpu_memory is not None:
        raise ValueError("pass gpu or gpu_memory, not both. A memory.GPU can have any size.")
    if ddp_options:
        if strategy not in ("ddp", "zero1"):
            raise ValueError(f"ddp_options are for DDP, and strategy is {strategy!r}")
        known = inspect.signature(nn.parallel.DistributedDataParallel).parameters
        if not isinstance(ddp_options, Mapping) or not set(ddp_options) <= set(known):
            raise TypeError(f"ddp_options must be a dict of DDP's arguments, not {ddp_options!r}")
    if torchrun.is_active():
        raise RuntimeError("audit starts ranks of its own. Call it outside torchrun.")


def _check_loader(
    loader: DataLoader, strategy: str, devices: int, outcome: Outcome
) -> loading.Epoch:
    """Check how the loader shares its samples out, and return the plan of an epoch."""
    has_ranks = strategy != "dp" and devices > 1
    sharded = has_ranks and sampler_checks.check_ranks(loader, devices, outcome)
    sampler_checks.check_workers(loader, outcome)
    seed_everything(0)
    epoch = loading.plan_epoch(loader, strategy, devices, sharded)
    outcome.findings += rules.idle_devices(epoch.shares, devices)
    if epoch.padded_samples:
        outcome.findings += rules.duplicated_samples(epoch.padded_samples, devices)
    if has_ranks and loading.assumes_distributed_sampler(loader):
        outcome.notes.append("This assumes that your script gives the loader a DistributedSampler.")
    loaded = sum(epoch.shares) if strategy == "dp" else epoch.shares[0]
    if loader.batch_size and loader.batch_size > loaded:
        outcome.notes.append(
            f"batch_size is {loader.batch_size}, but a loader has only {loaded} samples."
        )
    if epoch.last_shares is None:
        why = "the loader does not say how its samples end on each device. A last batch of one "
        why += "sample stops BatchNorm, and ranks hang unless they have equal numbers of batches"
        outcome.skip("The epoch's last batch", why)
    if loader.batch_size is None and len(set(loading.first_batch_sizes(loader)[:-1])) > 1:
        why = f"the batch sampler's sizes vary, and all figures are for {loaded} samples"
        outcome.skip("Batches of other sizes", why)
    return epoch


def _libraries_of(model: nn.Module, *functions: object) -> list[str]:
    """Name the installed modules that every rank would import: transformers takes seconds."""
    names = {getattr(part, "__module__", "") for part in (*model.modules(), *functions)}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    libraries = [
        name
        for name, file in files.items()
        if file and not is_users(file) and name.split(".")[0] not in ("torch", "helpers")
    ]
    # Our own module too. Each forked rank would import it again, and a warm rank that imports it
    # during a launch cannot be reset.
    return [*libraries, __name__]


def _why_not_run(model: nn.Module, most_ranks: int, devices: int) -> str | None:
    """Say why the model cannot run on this machine, or return None if it can."""
    if any(parameter.is_meta for parameter in model.parameters()):
        return "the weights are on the meta device, so they have no values"
    if most_ranks < min(2, devices):
        return "this machine has too little free memory to run the model on two ranks"
    return None


def _to_send(model: nn.Module, why_not_run: str | None) -> nn.Module:
    """Return the model for the ranks: on the CPU, and without its weights if it will not run."""
    if why_not_run:  # Buffers keep their values, which a prediction may need.
        weights = {parameter.data_ptr() for parameter in model.parameters()}
        return map_tensors(lambda t: without_data(t) if t.data_ptr() in weights else t.cpu(), model)
    if all(parameter.is_cpu for parameter in model.parameters()):
        return model
    return map_tensors(lambda tensor: tensor.detach().cpu(), model)
