"""Training on one GPU, and the points at which another strategy may step in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from helpers.memory.tensors import Tracker

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The part of a `TrainingStep` that a strategy reads."""

    amp: torch.dtype | None = None
    devices: int = 1
    accumulate: int = 1
    units: Any = None
    mp_policy: "MixedPrecisionPolicy | None" = None
    reshard_after_forward: bool | None = None
    mesh_shape: tuple[int, int] | None = None


class Strategy:
    """Training on one GPU, and the base class of the other strategies.

    A subclass overrides the methods that it needs. They are called in the order below.

    `model` is a copy on the meta device, which a strategy may change freely. Each meta tensor
    that it makes is counted until it is released, and `tracker.count(tensors, kind)` names it.
    """

    splits_batch = False  # Whether `batch` is the global batch, and not one device's.
    has_units = False  # Whether it takes `units=`.
    works_with_loop = True  # `loop=` makes its own optimizers, without `optimizer_parameters`.

    def __init__(self, step: StepOptions, model: nn.Module, tracker: Tracker) -> None:
        self.step, self.model, self.tracker = step, model, tracker

    def prepare(self) -> None:
        """Replace or shard parameters. The model's tensors are counted after this."""

    def optimizer_parameters(self) -> Iterable[nn.Parameter]:
        """The parameters that this device's optimizer updates."""
        return self.model.parameters()

    def attach(self) -> None:
        """Add hooks and long-lived buffers, as the wrapper's constructor would."""

    def before_batch(self, syncs: bool) -> None:
        """Called before each batch. `syncs` is true for a step's last, and always under `loop=`."""

    def after_backward(self, syncs: bool) -> None:
        """Called when `backward()` returns."""

    def after_optimizer_step(self) -> None:
        """Called when `optimizer.step()` returns, before `zero_grad()`."""

    def notes(self) -> tuple[str, ...]:
        """Sentences for the report, each on a line of its own."""
        return ()

    def leaves_out(self) -> tuple[str, ...]:
        """What a real run also holds, for the report's "Not counted"."""
        return ("nccl's buffers",) if self.step.devices > 1 else ()
