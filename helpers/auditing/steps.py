"""Running the user's training step in a rank, under conditions that can be repeated."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from helpers.auditing.loading import Samples
from helpers.comparing.gaps import compress
from helpers.comparing.noise import RepeatableNoise, Shapes
from helpers.comparing.statistics import Statistics, batch_norm_calls
from helpers.memory.meta_cuda.shapes import map_tensors
from helpers.memory.step import Loss, scalar
from helpers.usercode.generators import seed_everything
from helpers.workers.pickling import pack_call

Collate = Callable[[Samples], object]
LayerStatistics = dict[tuple[str, int], Statistics]  # By the layer's name and its channels.
OUTSIDE = "(outside the model)"  # Stands for the name of a layer that only the loss holds.


class UserCode:
    """The user's model, loss and collate function, pickled together.

    A step may change them: think of running statistics, a codebook or MoCo's queue. So each run
    unpickles a fresh copy. `deepcopy` would not do, since it shares whatever a function refers to,
    and a hook or a loss often refers to the model.
    """

    def __init__(self, model: nn.Module, loss: Loss, collate: Collate) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise TypeError("a scripted module cannot be looked into. Pass the plain module.")
        self._pickled = pack_call(loss, (model, collate))

    def load(self) -> tuple[nn.Module, Loss, Collate]:
        loss, (model, collate) = pickle.loads(self._pickled)
        if not model.training:  # Otherwise a part that is in eval() mode stays so.
            model.train()
        return model, loss, collate


def collate_copies(collate: Collate, samples: Samples) -> object:
    """Collate copies of the samples, so that the samples themselves stay as they are."""
    # Collate functions often sort their list, or pop the labels out of its samples.
    return collate([map_tensors(torch.clone, sample) for sample in samples])


def accept_dot_module(model: nn.Module) -> nn.Module:
    """Let a loss that was written for a wrapper say `model.module` to the bare model too."""
    if not hasattr(model, "module"):
        vars(model)["module"] = model  # Plain assignment would make the model its own child.
    return model


@dataclass(frozen=True)
class Conditions:
    """Everything that decides a run, apart from its samples."""

    in_fp32: bool = False  # Widen 16-bit weights and inputs.
    draws: dict[int, Shapes] | None = None  # `RepeatableNoise.known`. None if not yet looked at.
    period: int = 1  # The samples on one device, for `RepeatableNoise`.
    quantile: float = 0.5  # For `RepeatableNoise` too.
    seed: int = 0  # For the random numbers that it does not answer, such as NumPy's.
    statistics: LayerStatistics = field(default_factory=dict)  # BatchNorm is frozen at these.


@dataclass(frozen=True)
class Trial:
    """All that a rank needs for one run: the user's code, its conditions, and the samples."""

    code: UserCode
    conditions: Conditions
    shares: list[Samples]  # Each device's samples.

    @property
    def samples(self) -> Samples:
        return [sample for share in self.shares for sample in share]

    def under(self, **conditions: Any) -> "Trial":
        return replace(self, conditions=replace(self.conditions, **conditions))

    def runner(self) -> "StepRunner":
        return StepRunner(self.code, self.conditions)


class LayerWatcher:
    """Knows which layer is running. It reports outputs, and counts BatchNorm's values."""

    def __init__(self, model: nn.Module) -> None:
        self.on_output: Callable[[str, object], None] = lambda name, output: None
        self.values_per_channel: dict[str, int] = {}  # For each BatchNorm that is training.
        self._running: list[str] = []
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name))
            module.register_forward_hook(partial(self._leave, name), always_call=True)

    @property
    def innermost(self) -> str:
        return self._running[-1] if self._running else OUTSIDE

    def count_values(self, x: Tensor, training: bool) -> None:
        """Keep the fewest values per channel that the running BatchNorm has had."""
        if training and x.numel():
            layer, values = self.innermost, x.numel() // x.shape[1]
            self.values_per_channel[layer] = min(self.values_per_channel.get(layer, values), values)

    def _enter(self, name: str, *_: object) -> None:
        self._running.append(name)

    def _leave(self, name: str, _: nn.Module, __: object, output: object) -> None:
        if name == self.innermost:  # Not so if an earlier hook has raised.
            self._running.pop()
        self.on_output(name, output)


class StepRunner:
    """Runs steps on a fresh copy of the user's model, and notes what happens in them."""

    def __init__(self, code: UserCode, conditions: Conditions) -> None:
        self.model, self._loss, self.collate = code.load()
        self.conditions = conditions
        self.layers = LayerWatcher(self.model)
        self.noise = RepeatableNoise(conditions.period, conditions.draws or {}, conditions.quantile)
        self.statistics: LayerStatistics = {}
        self._trained = [name for name, p in self.model.named_parameters() if p.requires_grad]
        if conditions.in_fp32:
            self.model.float()
        if conditions.statistics:
            for module in self.model.modules():
                if isinstance(module, nn.SyncBatchNorm):
                    module.training = False  # It then makes the plain call that we intercept.

    def loss(
        self, samples: Samples, edit: Callable[[object], object] = lambda batch: batch
    ) -> Tensor:
        """Run the forward pass, on the batch as `edit` leaves it."""
        with self._under_conditions():
            return scalar(self._loss(accept_dot_module(self.model), edit(self.batch(samples))))

    def gradient(self, samples: Samples, wrapper: nn.Module | None = None) -> Tensor:
        """Run forward and backward, and return the gradient, compressed."""
        self.model.zero_grad()
        with self._under_conditions():
            if wrapper is None:
                scalar(self._loss(accept_dot_module(self.model), self.batch(samples))).backward()
            else:
                self._loss(wrapper, self.batch(samples)).backward()
        parameters = dict(self.model.named_parameters())  # FSDP replaces them, so look them up.
        return compress(_full_gradient(parameters[name]) for name in self._trained)

    def unused(self) -> list[str]:
        """Name the trainable parameters that the last backward pass did not reach."""
        named = self.model.named_parameters()
        return [name for name, p in named if p.requires_grad and p.grad is None]

    def batch(self, samples: Samples) -> object:
        batch = collate_copies(self.collate, samples)
        return map_tensors(_widened, batch) if self.conditions.in_fp32 else batch

    @contextmanager
    def _under_conditions(self) -> Iterator[None]:
        seed_everything(self.conditions.seed)
        draws = self.conditions.draws
        may_draw = draws is None or any(draws.values())  # Answering the draws slows every operator.
        with batch_norm_calls(self._on_batch_norm), self.noise if may_draw else nullcontext():
            yield

    def _on_batch_norm(self, x: Tensor, training: bool) -> Statistics | None:
        key = self.layers.innermost, x.shape[1]
        if key in self.conditions.statistics:
            return self.conditions.statistics[key]
        self.layers.count_values(x, training)
        if training and x.numel():
            variance, mean = torch.var_mean(x.detach(), [0, *range(2, x.dim())], correction=0)
            self.statistics[key] = mean, variance
        return None


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _full_gradient(parameter: nn.Parameter) -> Tensor:
    if parameter.grad is None:
        return torch.zeros(parameter.shape)
    gather_shards = getattr(parameter.grad, "full_tensor", None)  # FSDP's gradients are DTensors.
    return gather_shards() if gather_shards else parameter.grad.to_dense()
