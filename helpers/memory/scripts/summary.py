"""Describing what was found in a script, and tidying its trace."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from helpers.memory.calls import Call
from helpers.memory.events import Event
from helpers.memory.step import TrainingStep
from helpers.memory.tensors import Tracker

STRATEGY_NAMES = {"dp": "DataParallel", "ddp": "DDP", "zero1": "DDP with ZeRO", "fsdp": "FSDP"}


@dataclass(frozen=True)
class Weights:
    description: str
    are_fp32: bool
    norms: list[_BatchNorm]


def find_weights(tracker: Tracker, optimizers: Sequence[Optimizer], is_zero: bool) -> Weights:
    """Find and name the weights that are on the GPU, also those of a frozen model or an EMA."""
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]  # Whole ones.
    weights = {p for module in modules for p in module.parameters(recurse=False)}
    weights = {p for p in weights if p.is_meta and not tracker.is_on_host(p)}
    tracker.count([[*module.buffers(recurse=False)] for module in modules], "buffers")
    tracker.count(list(weights), "parameters")

    count, types = sum(p.numel() for p in weights), {p.dtype for p in weights}
    names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in types))
    text = f"{count:,} on the GPU, in {names}"
    if not is_zero:  # Its optimizer has only one rank's share.
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        trained = {p for group in groups for p in group["params"] if p.requires_grad}
        text += f"; {100 * sum(p.numel() for p in trained) / max(count, 1):.3g}% are trained"
    return Weights(
        text, types == {torch.float32}, [m for m in modules if isinstance(m, _BatchNorm)]
    )


def describe_strategy(step: TrainingStep, gpu: str) -> str:
    gpus = f"{step.devices} × {gpu}"
    return f"{STRATEGY_NAMES[step.strategy]} on {gpus}" if step.strategy else gpus


def describe_batch(step: TrainingStep, batch_size: int | None, shapes: str) -> str:
    if not batch_size:
        return "unknown"
    total = batch_size * step.accumulate * step.devices // step.chunks
    return (
        f"{-(-batch_size // step.chunks)} on each device ({shapes}), "
        f"accumulating {step.accumulate}; global batch {total:,}"
    )


def cut_trace(tracker: Tracker, first_event: int, last_step: int) -> tuple[list[Event], list[Call]]:
    """Leave out later steps, and the tensors that were made and freed before `first_event`."""
    events = [event for event in tracker.usage.events if event.step <= last_step]
    gone = {event.tensor for event in events[:first_event] if event.nbytes < 0}
    shift = 2 * len(gone)
    calls = [
        call._replace(start=call.start - shift, stop=call.stop - shift)
        for call in tracker.calls
        if call.start >= first_event and call.step <= last_step
    ]
    return [event for event in events if event.tensor not in gone], calls


def name_gathered_weights(events: list[Event]) -> list[Event]:
    """Name what the stock FSDP gathers. It does so by resizing a weight's storage."""
    gathered = {event.tensor for event in events if event.op == "resize_"}
    return [e._replace(kind="gathered parameters") if e.tensor in gathered else e for e in events]
