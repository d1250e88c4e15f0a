"""Predicting a CUDA training step's memory, by running it on tensors that have no data."""

import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm

from helpers.emulation.casts import cuda_casts
from helpers.emulation.kernels import cuda_kernels
from helpers.emulation.randomness import random_state, random_state_kept
from helpers.emulation.shapes import (
    PredictionError,
    ShapeRunner,
    map_tensors,
    tensors_in,
    without_data,
)
from helpers.memory import strategies
from helpers.memory.allocator import CachingAllocator
from helpers.memory.events import Event, describe_bytes, describe_split, split_at_peak, timeline
from helpers.memory.tensors import Tracker

Loss = Callable[[nn.Module, Any], Tensor]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]

STEADY_STEP = 2  # Optimizer state exists from the end of the first step.
LEFT_OUT = ("the CUDA context", "cuDNN's and cuBLAS's workspaces", "scratch inside other kernels")


@dataclass(frozen=True)
class Prediction:
    """A steady training step on the fullest CUDA device, in bytes.

    `events` starts from an empty device and covers two steps; the second is the steady one.
    `by_kind` adds up to `peak_allocated`. `leaves_out` names what is not counted.
    """

    peak_allocated: int
    peak_reserved: int
    by_kind: dict[str, int]
    events: Sequence[Event]
    leaves_out: tuple[str, ...]

    @property
    def timeline(self) -> dict[str, list[int]]:
        """The requested bytes of each kind that are alive after each event."""
        return timeline(self.events)

    def __repr__(self) -> str:
        return (
            f"Predicted peak: {describe_bytes(self.peak_allocated)} allocated, "
            f"{describe_bytes(self.peak_reserved)} reserved{describe_split(self.by_kind)}\n"
            f"Not counted: {'; '.join(self.leaves_out)}."
        )


def predict(
    model: nn.Module,
    batch: Any,
    *,
    loss: Loss | None = None,
    amp: torch.dtype | None = None,
    optimizer: MakeOptimizer = torch.optim.SGD,
    strategy: str | None = None,
    devices: int = 1,
) -> Prediction:
    """Predict a steady training step on the fullest CUDA device, without computing it.

    The model, the batch and the random state are left as they were.

    Args:
        model: Not wrapped in DataParallel or DDP. It may be on the meta device.
        batch: What a DataLoader yields; meta tensors will do.
        loss: `loss(model, batch)` gives a scalar. The default is cross-entropy, for an
            `(inputs, targets)` batch.
        amp: None, `torch.float16` or `torch.bfloat16`.
        optimizer: `optimizer(parameters)` gives an optimizer.
        strategy: None, "dp" (the batch is split) or "ddp" (it is one rank's).
        devices: How many devices the strategy uses.

    Raises:
        PredictionError: Some layer's memory does not follow from shapes. The message names it.
    """
    check_set_up(model, amp, optimizer, strategy, devices, loss)
    with random_state_kept():
        before = random_state()
        events = _trace(model, batch, loss or cross_entropy, amp, optimizer, strategy, devices)
        random = random_state() != before
    others = ("other outcomes of the random numbers that the step drew on the CPU",) * random
    links = ("nccl's buffers",) * (strategy is not None and devices > 1)
    return replay(events, LEFT_OUT + links + others)


def cross_entropy(model: nn.Module, batch: Any) -> Tensor:
    """The default loss."""
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise TypeError(
            f"the default loss needs an (inputs, targets) batch, not this {type(batch).__name__}. "
            "Pass loss=lambda model, batch: ..."
        )
    output = model(batch[0])
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the default loss needs a model that returns a tensor, not a {type(output).__name__}. "
            "Pass loss=lambda model, batch: ..."
        )
    return nn.functional.cross_entropy(output, batch[1])


def check_set_up(
    model: Any, amp: Any, optimizer: Any, strategy: Any, devices: Any, loss: Any = None
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ValueError("pass the wrapper's `.module`, and name the wrapper with `strategy`")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy layers: call it once first, so that they get shapes")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("the model has no trainable parameter, so it has no training step")
    if amp not in (None, torch.float16, torch.bfloat16):
        raise ValueError(f"amp must be None, torch.float16 or torch.bfloat16, not {amp!r}")
    if not callable(optimizer):
        raise TypeError(
            "optimizer must make one from parameters: pass torch.optim.Adam, not Adam()"
        )
    if strategy not in (None, "dp", "ddp"):
        raise ValueError(f"strategy must be None, 'dp' or 'ddp', not {strategy!r}")
    if isinstance(devices, bool) or not isinstance(devices, Integral) or devices < 1:
        raise ValueError(f"devices must be a whole number of at least 1, not {devices!r}")
    if strategy is None and devices != 1:
        raise ValueError(f"devices={devices} needs a strategy: 'dp' or 'ddp'")
    criterion = getattr(loss, "__module__", None) in (
        "torch.nn.functional",
        "torch.nn.modules.loss",
    )
    if criterion or not (loss is None or callable(loss)):
        raise TypeError(
            "loss is called as loss(model, batch). For a criterion, pass "
            "loss=lambda model, batch: criterion(model(batch[0]), batch[1])"
        )


def replay(events: Sequence[Event], leaves_out: tuple[str, ...]) -> Prediction:
    """Put the requests through the allocator, which rounds them and keeps what is freed."""
    pool, blocks, granted = CachingAllocator(), {}, []
    for event in events:
        if event.nbytes > 0:
            block = blocks[event.tensor] = pool.allocate(event.nbytes)
        else:
            pool.free(block := blocks.pop(event.tensor))
        granted.append(Event(0, block.size if event.nbytes > 0 else -block.size, *event[2:]))
    steady = next(index for index, event in enumerate(events) if event.step == STEADY_STEP)
    by_kind = split_at_peak(granted, steady)
    return Prediction(sum(by_kind.values()), pool.peak_reserved, by_kind, events, leaves_out)


def _trace(
    original: nn.Module,
    batch: Any,
    loss: Loss,
    amp: torch.dtype | None,
    make_optimizer: MakeOptimizer,
    strategy: str | None,
    devices: int,
) -> list[Event]:
    model, batch = _stand_in(original), map_tensors(without_data, batch)
    tracker = Tracker(meta=True)
    runner = tracker.run = ShapeRunner(lambda tensor: tracker.count(tensor, "inputs"))
    split = strategy == "dp" and devices > 1
    try:
        with torch.inference_mode(False), torch.enable_grad(), cuda_casts(), cuda_kernels():
            optimizer = _own_optimizer(make_optimizer, model)
            tracker.follow(model)
            tracker.follow(optimizer)
            buckets = strategies.ddp_buckets(model) if strategy == "ddp" else []
            tracker.count(buckets, "DDP buckets")
            tracker.count(tensors_in(batch), "inputs")
            if split:
                strategies.act_as_device_0(model, devices, tracker)
            with tracker:
                for _ in range(STEADY_STEP):
                    with torch.autocast("cuda", amp, enabled=amp is not None):
                        value = loss(model, batch)
                    scalar(value).backward()
                    del value
                    if split:
                        strategies.sum_gradients_on_device_0(model, tracker)
                    runner.guess_scalars = True
                    optimizer.step()
                    runner.guess_scalars = False
                    optimizer.zero_grad()
    except PredictionError as error:
        raise PredictionError(f"cannot predict {_place(error, model, tracker)}: {error}.") from None
    return tracker.usage.events


def scalar(value: Any) -> Tensor:
    if not (isinstance(value, Tensor) and value.numel() == 1):
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"loss(model, batch) must return a tensor with one value, not {found}")
    return value


def _stand_in(original: nn.Module) -> nn.Module:
    for name, module in original.named_modules():
        compiled = type(module).__name__ == "OptimizedModule"
        if compiled or isinstance(module, torch.jit.ScriptModule):
            raise PredictionError(
                f"cannot predict {f'layer `{name}`' if name else 'this model'}: it is compiled or "
                "scripted, which changes what it keeps. Pass the plain module."
            )
    model = map_tensors(without_data, original)
    for module in model.modules():
        if isinstance(module, BatchNorm1d | BatchNorm2d | BatchNorm3d | SyncBatchNorm):
            module.momentum = 0.1  # None would read the step counter's value.
    return model if model.training else model.train()  # A frozen part stays frozen.


def _own_optimizer(make_optimizer: MakeOptimizer, model: nn.Module) -> torch.optim.Optimizer:
    optimizer = make_optimizer(model.parameters())
    if isinstance(optimizer, torch.optim.LBFGS):
        raise PredictionError("LBFGS keeps a history whose length depends on the data")
    ours = set(model.parameters())
    if any(p not in ours for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("optimizer(parameters) must use the parameters that it is given")
    for group in optimizer.param_groups:
        if group.get("capturable"):
            group["capturable"] = False  # It refuses meta tensors, and only moves a few scalars.
    return optimizer


def _place(error: BaseException, model: nn.Module, tracker: Tracker) -> str:
    """Name the innermost layer that was running."""
    names = {id(module): name for name, module in model.named_modules()}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    for owner in reversed(owners):
        if id(owner) in names:
            name, kind = names[id(owner)], type(owner).__name__
            return f"layer `{name}` ({kind})" if name else f"the forward pass of {kind}"
    return (
        "the loss or its gradient" if tracker.phase in ("forward", "backward") else "the optimizer"
    )
