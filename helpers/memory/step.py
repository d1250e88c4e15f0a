"""The description of a training step, which `predict`, `Sweep` and `audit` pass around."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy

_STRATEGIES = "dp", "ddp", "zero1", "fsdp"
Loss = Callable[[nn.Module, Any], Tensor]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
Loop = Callable[[nn.Module, Iterable[Any]], object]


@dataclass(frozen=True, kw_only=True)
class TrainingStep:
    """How a model is trained. The fields are `predict`'s arguments, and are checked here."""

    loss: Loss | None = None
    amp: torch.dtype | None = None
    optimizer: MakeOptimizer = torch.optim.SGD
    strategy: str | None = None
    devices: int = 1
    accumulate: int = 1
    loop: Loop | None = None
    units: Any = None
    mp_policy: "MixedPrecisionPolicy | None" = None
    reshard_after_forward: bool | None = None
    mesh_shape: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.amp not in (None, torch.float16, torch.bfloat16):
            raise ValueError(f"amp must be None, torch.float16 or torch.bfloat16, not {self.amp!r}")
        if not callable(self.optimizer):
            raise TypeError(
                "optimizer must make one from parameters: pass torch.optim.Adam, not Adam()"
            )
        check_count("devices", self.devices)
        check_count("accumulate", self.accumulate)
        self._check_strategy()
        self._check_loss()
        if self.loop is not None:
            self._check_loop()

    @property
    def chunks(self) -> int:
        """How many per-device batches the `batch` argument holds."""
        return self.devices if self.strategy == "dp" else 1

    def global_batch(self, batch_size: int) -> int:
        """Return the samples in one optimizer step, given the loader's batch size."""
        return batch_size * self.accumulate * self.devices // self.chunks

    def _check_strategy(self) -> None:
        names = ", ".join(map(repr, _STRATEGIES))
        if self.strategy not in (None, *_STRATEGIES):
            raise ValueError(f"strategy must be None or one of {names}, not {self.strategy!r}")
        if self.strategy is None and self.devices != 1:
            raise ValueError(f"devices={self.devices} needs a strategy: one of {names}")
        if self.units is not None and self.strategy != "fsdp":
            raise ValueError(f"units names FSDP's units, and strategy is {self.strategy!r}")
        for name in ("mp_policy", "reshard_after_forward", "mesh_shape"):
            if getattr(self, name) is not None and self.strategy != "fsdp":
                raise ValueError(f'{name} needs strategy="fsdp", not {self.strategy!r}')
        if self.mp_policy is not None and not hasattr(self.mp_policy, "output_dtype"):
            raise TypeError(f"mp_policy must be a MixedPrecisionPolicy, not {self.mp_policy!r}")
        if getattr(self.mp_policy, "param_dtype_override_fn", None):
            raise ValueError(
                "param_dtype_override_fn is not followed here. `batchlab fit` runs it."
            )
        if not isinstance(self.reshard_after_forward, bool | None):
            raise ValueError("reshard_after_forward must be True, False or None")
        shape = (1, self.devices) if self.mesh_shape is None else self.mesh_shape
        is_pair = isinstance(shape, tuple | list) and len(shape) == 2 and min(shape) >= 1
        if not is_pair or shape[0] * shape[1] != self.devices:
            raise ValueError(
                f"mesh_shape must be (replicas, shards), whose product is devices={self.devices}, "
                f"not {shape!r}"
            )

    def _check_loss(self) -> None:
        module = getattr(self.loss, "__module__", None)
        is_criterion = module in ("torch.nn.functional", "torch.nn.modules.loss")
        if is_criterion or not (self.loss is None or callable(self.loss)):
            raise TypeError(
                "loss is called as loss(model, batch). For a criterion, pass "
                "loss=lambda model, batch: criterion(model(batch[0]), batch[1])"
            )

    def _check_loop(self) -> None:
        if not callable(self.loop):
            raise TypeError("loop must be a function, which is called as loop(model, batches)")
        for name in ("loss", "amp", "optimizer", "accumulate"):
            if getattr(self, name) != getattr(TrainingStep, name):
                raise ValueError(f"loop replaces {name}: leave {name} out, and put it in the loop")
        if self.strategy in ("zero1", "fsdp"):  # They choose the optimizer's parameters.
            raise ValueError(
                f"strategy={self.strategy!r} cannot be combined with loop. "
                "Describe the step with loss, amp, optimizer and accumulate."
            )


def check_count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


def check_model(model: object) -> None:
    """Raise if `model` has no training step, or is inside a wrapper that `strategy` names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ValueError("pass the wrapper's `.module`, and name the wrapper with `strategy`")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy layers: call it once first, so that they get shapes")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("the model has no trainable parameter, so it has no training step")


def cross_entropy(model: nn.Module, batch: object) -> Tensor:
    """Compute the default loss."""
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


def scalar(value: object) -> Tensor:
    """Return what a loss function gave, if `backward()` can start from it."""
    if not (isinstance(value, Tensor) and value.numel() == 1):
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"loss(model, batch) must return a tensor with one value, not {found}")
    return value
