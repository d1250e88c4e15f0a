"""FSDP2 (`fully_shard`) on one rank.

The stock class refuses meta parameters and needs a process group. So this module makes the same
allocations at the same moments, following PyTorch's `_fsdp_param_group.py`. Nothing here loops over
ranks, so 64 devices cost no more than 2. The tests compare it with the stock class on real ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers.memory.meta_cuda.notes import PredictionError
from helpers.memory.step import TrainingStep
from helpers.memory.strategies.replicated import Strategy, gpu_buffer
from helpers.memory.strategies.units import describe_units, unit_names
from helpers.memory.tracking import Args, Kwargs, Tracker

T = TypeVar("T")


@dataclass(eq=False)
class _Unit:
    """A module whose weights are gathered and released together."""

    name: str
    module: nn.Module
    shards: dict[nn.Parameter, nn.Parameter]  # Each whole parameter, and this rank's part of it.
    state: Literal["idle", "in backward", "reduced"] = "idle"
    is_gathered: bool = False
    received: Tensor | None = None  # An all-gather's output, before it is copied to the parameters.
    calls: list[int] = field(default_factory=list)  # Its places in the order of forward passes.
    was_called: bool = False


class FullyShard(Strategy):
    """Gathers each unit's weights for its forward and backward pass, and frees them after each."""

    def __init__(self, step: TrainingStep, model: nn.Module, tracker: Tracker) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy  # It takes a second to import.

        super().__init__(step, model, tracker)
        self.replicas, self.shards = step.mesh_shape or (1, step.devices)
        self.policy = step.mp_policy or MixedPrecisionPolicy()
        self.names = unit_names(model, step.units)
        self.units: list[_Unit] = []
        taken: set[nn.Parameter] = set()
        for name in [*self.names, ""]:
            module = model.get_submodule(name)
            own = [parameter for parameter in module.parameters() if parameter not in taken]
            taken.update(own)
            self.units.append(_Unit(name, module, {whole: self._shard(whole) for whole in own}))
        for unit in self.units:
            for whole in unit.shards:  # The shards keep their type, for the optimizer.
                whole.data = _cast(self.policy.param_dtype, whole.data)
            self._release(unit)
        self.all_reduced: list[Tensor] = []  # A hybrid mesh keeps these until backward ends.
        self.order: list[_Unit] = []  # Of the forward passes. Backward fetches ahead by it.
        # FSDP keeps the last buffer of each kind while the next unit runs, so that they overlap.
        # Nothing reads these two: holding a buffer here keeps it counted.
        self.last_received: Tensor | None = None
        self.last_sent: Tensor | None = None

    def _shard(self, whole: nn.Parameter) -> nn.Parameter:
        """Return this rank's part of a parameter."""
        # The first dimension is padded to a multiple of the number of devices, and then split.
        if whole.dim() == 0:
            name = next(name for name, p in self.model.named_parameters() if p is whole)
            raise ValueError(f"fully_shard refuses `{name}`, a scalar. Give it the shape (1,).")
        rows = math.ceil(len(whole) / self.shards)
        return nn.Parameter(whole.new_empty(rows, *whole.shape[1:]), whole.requires_grad)

    def optimizer_parameters(self) -> list[nn.Parameter]:
        shards = {whole: shard for unit in self.units for whole, shard in unit.shards.items()}
        return [shards[whole] for whole in self.model.parameters()]

    def attach(self) -> None:
        self.tracker.count(self.optimizer_parameters(), "parameters")
        for unit in self.units:
            before = partial(self._before_forward, unit)
            unit.module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
            unit.module.register_forward_hook(partial(self._after_forward, unit))

    def _all_gather(self, unit: _Unit) -> None:
        """Allocate the buffer that receives all ranks' shards of a unit."""
        if not unit.is_gathered and unit.received is None and self.shards > 1:
            nbytes = sum(shard.numel() * whole.itemsize for whole, shard in unit.shards.items())
            is_cast = any(whole.dtype != shard.dtype for whole, shard in unit.shards.items())
            cast_shards = gpu_buffer(nbytes * is_cast)  # Until they are copied into the output.
            unit.received = gpu_buffer(nbytes * self.shards)
            self.tracker.count([cast_shards, unit.received], "gathered parameters")

    def _gather(self, unit: _Unit, in_forward: bool) -> None:
        """Make a unit's weights whole, out of that buffer."""
        if unit.is_gathered or not unit.shards:
            return
        self._all_gather(unit)
        # Before PyTorch 2.15, a local variable of `wait_for_unshard` keeps the previous buffer too.
        _kept_until_return = self.last_received if torch.__version__ < "2.15" else None
        if in_forward:
            self.last_received = unit.received
        # Autograd has saved the parameters themselves, so FSDP frees and refills their storage.
        for whole, shard in unit.shards.items():
            whole.untyped_storage().resize_(shard.numel() * whole.itemsize * self.shards)
        self.tracker.count(list(unit.shards), "gathered parameters")
        unit.is_gathered, unit.received = True, None

    def _release(self, unit: _Unit) -> None:
        for whole in unit.shards:
            whole.untyped_storage().resize_(0)
        unit.is_gathered = False

    def _before_forward(
        self, unit: _Unit, _: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        if self.policy.cast_forward_inputs:
            args, kwargs = _cast(self.policy.param_dtype, (args, kwargs))
        if unit.state == "in backward":  # Activation checkpointing is running it again.
            return args, kwargs
        unit.was_called = True
        self._gather(unit, in_forward=True)
        return _call_after_backward((args, kwargs), partial(self._after_unit_backward, unit))

    def _after_forward(self, unit: _Unit, _: nn.Module, __: Args, output: T) -> T:
        if unit.state == "in backward":
            return _cast(self.policy.output_dtype, output)
        if self.tracker.phase != "backward" and unit.shards:
            unit.calls.append(len(self.order))
            self.order.append(unit)
            reshards = self.step.reshard_after_forward
            # By default the root stays gathered, since it would be needed again at once.
            if unit.module is not self.model if reshards is None else reshards:
                self._release(unit)
        if unit.module is self.model or self.tracker.phase == "backward":
            self.last_received = None
        unit.state = "idle"
        _call_before_backward(output, partial(self._before_unit_backward, unit))
        return _cast(self.policy.output_dtype, output)

    def _before_unit_backward(self, unit: _Unit) -> None:
        if unit.state == "in backward":
            return
        unit.state = "in backward"
        self._gather(unit, in_forward=False)
        if unit.calls and (place := unit.calls.pop()) > 0:
            self._all_gather(self.order[place - 1])  # The next unit's weights are fetched early.

    def _after_unit_backward(self, unit: _Unit) -> None:
        """Copy the whole gradients into one buffer, and reduce-scatter it."""
        unit.state = "reduced"
        if not unit.shards:
            return
        self._release(unit)
        self.last_sent = None
        trained = {whole: shard for whole, shard in unit.shards.items() if whole.grad is not None}
        if not trained:
            return
        if not unit.was_called:
            raise _used_outside_forward(unit)
        shards = list(trained.values())
        sizes = [shard.numel() for shard in shards]
        # Before PyTorch 2.15, gradients were by default reduced in the type that they came in.
        usual = shards[0].dtype if torch.__version__ >= "2.15" else next(iter(trained)).dtype
        dtype = self.policy.reduce_dtype or usual
        self.last_sent = gpu_buffer(sum(sizes) * dtype.itemsize * self.shards)
        self.tracker.count(self.last_sent, "gradients")
        for whole in trained:
            whole.grad = None
        received = shards[0].new_empty(sum(sizes), dtype=dtype)
        reduced = received.to(shards[0].dtype)
        self.tracker.count([received, reduced], "gradients")
        if self.replicas > 1:
            self.all_reduced.append(received)
        for shard, gradient in zip(shards, reduced.split(sizes), strict=True):
            if shard.grad is None:  # Otherwise it is added in place, and `reduced` is released.
                shard.grad = gradient.view_as(shard).to(shard.dtype)

    def after_backward(self) -> None:
        """Reduce the units that are still waiting, and reset all for the next pass."""
        # Units whose inputs need no gradient, such as the root, are reduced last.
        for unit in [self.units[-1], *self.units[:-1]]:
            if unit.state != "reduced":
                self._after_unit_backward(unit)
            unit.state, unit.received, unit.calls, unit.was_called = "idle", None, [], False
        self.order, self.last_sent, self.last_received = [], None, None
        self.all_reduced.clear()

    def notes(self) -> tuple[str, ...]:
        notes = [f"FSDP's units: {describe_units(self.model, self.names)}. `units=` names others."]
        if self.step.accumulate > 1:
            notes.append("Gradients are synced after every batch, so that they stay sharded.")
        if self.step.amp and not self.policy.param_dtype:
            notes.append(
                "Autocast's 16-bit copies of the weights are not sharded. To avoid them, "
                f"pass mp_policy=MixedPrecisionPolicy(param_dtype={self.step.amp})."
            )
        return tuple(notes)

    def leaves_out(self) -> tuple[str, ...]:
        return (*super().leaves_out(), "memory that is reserved only for FSDP's own CUDA streams")


def _cast(dtype: torch.dtype | None, value: T) -> T:
    """Cast the floating-point tensors in `value`, as FSDP's policy does."""
    if dtype is None:
        return value
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _call_before_backward(output: object, callback: Callable[[], None]) -> None:
    """Call back whenever a gradient reaches one of a module's outputs."""
    for leaf in tree_leaves(output):
        if _has_gradient(leaf):
            leaf.register_hook(lambda _: callback())
        elif is_dataclass(leaf):
            _call_before_backward(vars(leaf), callback)


def _call_after_backward(inputs: T, callback: Callable[[], None]) -> T:
    """Return a module's inputs, wrapped so that the end of its backward pass calls back.

    A hook on the inputs would fire too late, because other modules may use the same tensors.
    `RegisterPostBackwardFunction` in PyTorch's `_fsdp_param_group.py` does the same.
    """
    wanted = list(filter(_has_gradient, tree_leaves(inputs)))
    if not wanted or not torch.is_grad_enabled():
        return inputs
    wrapped = iter(_CallInBackward.apply(callback, *wanted))
    return tree_map_only(_has_gradient, lambda _: next(wrapped), inputs)


class _CallInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, callback: Callable[[], None], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *gradients


def _used_outside_forward(unit: _Unit) -> PredictionError:
    if unit.name:
        return PredictionError(
            f"the weights of `{unit.name}` are used, but it is never called, and FSDP gathers a "
            "unit only when it is called. Name other modules with `units=`"
        )
    return PredictionError(
        "the loss uses the model's weights without calling the model, and FSDP gathers them only "
        "when it is called. Move that work into `forward`"
    )
