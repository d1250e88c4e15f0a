"""Predicting a CUDA training step's memory: trace it, add the GPU's buffers, and replay it."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import nn

from helpers.memory.allocator import Block, CachingAllocator, MiB
from helpers.memory.events import (
    CONVOLUTION_WORKSPACE,
    STEADY_STEP,
    Event,
    describe_bytes,
    split_at_peak,
)
from helpers.memory.gpus import GPU, find_gpu
from helpers.memory.report import Convolution, Prediction
from helpers.memory.step import Loop, Loss, MakeOptimizer, TrainingStep
from helpers.memory.tracing import Trace, trace_step
from helpers.memory.workspaces import add_workspaces

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy

_NEEDS_A_GPU = (
    "the CUDA context",
    "cuDNN's and cuBLAS's workspaces",
    "scratch inside other kernels",
)
_REPLAYED_STEPS = 5  # Reserved memory can still grow after the steady step.


def predict(
    model: nn.Module,
    batch: object,
    *,
    loss: Loss | None = None,
    amp: torch.dtype | None = None,
    optimizer: MakeOptimizer = torch.optim.SGD,
    strategy: str | None = None,
    devices: int = 1,
    accumulate: int = 1,
    gpu: str | GPU | None = None,
    loop: Loop | None = None,
    units: object = None,
    mp_policy: "MixedPrecisionPolicy | None" = None,
    reshard_after_forward: bool | None = None,
    mesh_shape: tuple[int, int] | None = None,
) -> Prediction:
    """Predict a steady training step on the fullest CUDA device, without computing it.

    The model, the batch and the random state are left as they were.

    Args:
        model: Not wrapped in DataParallel or DDP. It may be on the meta device.
        batch: What a DataLoader yields. Meta tensors will do, unless the step reads their values.
        loss: `loss(model, batch)` gives a scalar. The default is cross-entropy, for an
            `(inputs, targets)` batch.
        amp: None, `torch.float16` or `torch.bfloat16`.
        optimizer: `optimizer(parameters)` gives an optimizer.
        strategy: None, "dp" (the batch is split), or "ddp", "zero1" or "fsdp" (it is one rank's).
        devices: How many devices the strategy uses.
        accumulate: How many batches make one optimizer step.
        gpu: A name in `memory.GPUS`, or a `memory.GPU`. It adds that GPU's workspaces and
            context, and the result then has `.fits` and `.nvidia_smi`.
        loop: `loop(model, batches)` is your own training loop, in place of `loss`, `amp`,
            `optimizer` and `accumulate`. It is stopped after three optimizer steps.
        units: For "fsdp", the modules to shard as units, in place of each repeated block.
        mp_policy: For "fsdp", its `MixedPrecisionPolicy`.
        reshard_after_forward: For "fsdp", as `fully_shard` takes it.
        mesh_shape: For "fsdp", a hybrid mesh: `(replicas, shards)`.

    Raises:
        PredictionError: The step's memory cannot be told, or CUDA would refuse the step. The
            message names your line, and what to do.
    """
    step = TrainingStep(
        loss=loss,
        amp=amp,
        optimizer=optimizer,
        strategy=strategy,
        devices=devices,
        accumulate=accumulate,
        loop=loop,
        units=units,
        mp_policy=mp_policy,
        reshard_after_forward=reshard_after_forward,
        mesh_shape=mesh_shape,
    )
    return predict_step(model, batch, step, gpu)


def predict_step(
    model: nn.Module, batch: object, step: TrainingStep, gpu: str | GPU | None = None
) -> Prediction:
    """Do what `predict` does, for a caller that holds a `TrainingStep`."""
    gpu = find_gpu(gpu)
    return evaluate(trace_step(model, batch, step, gpu), gpu)


def evaluate(trace: Trace, gpu: GPU | None) -> Prediction:
    """Add the GPU's own buffers to a trace, and put it through the allocator."""
    events, notes, leaves_out, fits = trace.events, trace.notes, trace.leaves_out, None
    notes += _growth(events)
    if gpu is None:
        result, leaves_out = _replay(events), _NEEDS_A_GPU + leaves_out
    else:
        events = add_workspaces(events, trace.calls, gpu)
        run = repeat_last_step(events, _REPLAYED_STEPS - events[-1].step)
        try:
            result, fits = _replay(run, gpu.capacity), True
        except torch.OutOfMemoryError:
            result, fits = _replay(run), False
        if any(event.op == CONVOLUTION_WORKSPACE for event in events):
            notes += ("Estimate: cuDNN's workspaces, with cudnn.benchmark off.",)
        if result.refused_workspaces:
            notes += ("Some convolutions have no room for a workspace, and may run more slowly.",)
        if gpu.name.startswith("MI"):
            notes += ("Estimate: AMD's kernels are taken to need the same scratch as NVIDIA's.",)
        leaves_out = ("other programs on the GPU, such as a desktop", *leaves_out)
    return Prediction(
        peak_allocated=sum(result.by_kind.values()),
        peak_reserved=result.peak_reserved,
        by_kind=result.by_kind,
        events=events,
        leaves_out=leaves_out,
        gpu=gpu,
        fits=fits,
        notes=notes,
        convolutions=_convolutions(trace),
        optimizer=trace.optimizer,
    )


def fits_on(gpu: GPU, trace: Trace) -> bool:
    """Give only `evaluate(trace, gpu).fits`. It is quicker, as it stops when memory runs out."""
    events = add_workspaces(trace.events, trace.calls, gpu)
    try:
        _replay(repeat_last_step(events, _REPLAYED_STEPS - events[-1].step), gpu.capacity)
    except torch.OutOfMemoryError:
        return False
    return True


def _growth(events: Sequence[Event]) -> tuple[str, ...]:
    """Return a note if the step after the steady one leaves 1 MiB or more behind."""
    # Such a step will do so every time.
    left = sum(event.nbytes for event in events if event.step == STEADY_STEP + 1)
    if left < MiB:
        return ()
    return (
        f"Each step leaves {describe_bytes(left)} more on the GPU, so a long run needs more than "
        "this. Look for a list or a sum that keeps tensors, and use `.item()` or `.cpu()` there.",
    )


def _convolutions(trace: Trace) -> tuple[Convolution, ...]:
    """List the steady step's convolutions, each with its distance from the peak."""
    totals = list(accumulate(event.nbytes for event in trace.events))
    peak = max(n for n, e in zip(totals, trace.events, strict=True) if e.step >= STEADY_STEP)
    found = []
    for call in trace.calls:
        if call.step == STEADY_STEP and call.name in ("convolution", "convolution_backward"):
            # The backward operator's first argument is the output's gradient.
            x, weight = call.args[:2] if call.name == "convolution" else call.args[1:3]
            live = totals[call.stop - 1]
            found.append(Convolution(call.phase, x.shape, weight.shape, live, peak - live))
    return tuple(found)


@dataclass(frozen=True)
class _Replay:
    by_kind: dict[str, int]  # At the allocated peak of the steady steps.
    peak_reserved: int
    refused_workspaces: int


def _replay(events: Sequence[Event], capacity: int | None = None) -> _Replay:
    """Play the events through the allocator, which rounds them and keeps what is freed.

    Raises `torch.OutOfMemoryError` if the requests do not fit in `capacity`.
    """
    pool = CachingAllocator(capacity)
    blocks: dict[int, Block] = {}
    granted: list[int] = []
    refused: set[tuple[int, str]] = set()
    for event in events:
        if event.nbytes > 0:
            if event.op == CONVOLUTION_WORKSPACE:
                block = _workspace(pool, event, refused)
            else:
                block = pool.allocate(event.nbytes)
            blocks[event.tensor] = block
            granted.append(block.size)
        else:
            block = blocks.pop(event.tensor)
            pool.free(block)
            granted.append(-block.size)
    steady = next(index for index, event in enumerate(events) if event.step >= STEADY_STEP)
    return _Replay(split_at_peak(events, steady, granted), pool.peak_reserved, len(refused))


def _workspace(pool: CachingAllocator, event: Event, refused: set[tuple[int, str]]) -> Block:
    """Allocate a convolution's workspace, or an empty block if it does not fit.

    A workspace that does not fit is no error (`try_configs` in PyTorch's Conv_v8.cpp). PyTorch
    goes on to cuDNN's next algorithm, and keeps that choice for the convolution's shape. There is
    always one that needs next to no workspace.
    """
    if (event.nbytes, event.phase) not in refused:
        try:
            return pool.allocate(event.nbytes)
        except torch.OutOfMemoryError:
            refused.add((event.nbytes, event.phase))
    return pool.allocate(0)


def repeat_last_step(events: Sequence[Event], times: int) -> list[Event]:
    """Add copies of the last step: the cache is cut up differently in each, and can still grow.

    A tensor that outlives its step, such as a loop's `outputs`, is released by the next step.
    It is matched with the release that the last step made of a tensor of the same size.
    """
    last = [event for event in events if event.step == events[-1].step]
    made = {event.tensor for event in last if event.nbytes > 0}
    released = {event.tensor for event in last if event.nbytes < 0}
    survivors: dict[int, deque[int]] = defaultdict(deque)
    for event in last:
        if event.tensor in made and event.tensor not in released:
            survivors[event.nbytes].append(event.tensor)

    shift = max(event.tensor for event in events) + 1  # Each copy gets numbers of its own.
    pattern = []
    for event in last:
        if event.tensor in made:
            pattern.append(event)
        elif survivors[-event.nbytes]:
            pattern.append(event._replace(tensor=survivors[-event.nbytes].popleft() - shift))
    copies = [
        Event(tensor + copy * shift, nbytes, kind, phase, op, step + copy)
        for copy in range(1, times + 1)
        for tensor, nbytes, kind, phase, op, step in pattern
    ]
    return [*events, *copies]
