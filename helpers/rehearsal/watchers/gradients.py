"""Watching what happens to the gradients between a backward pass and the optimizer's step."""

from typing import Any

import torch
from torch import Tensor, nn

from helpers.rehearsal.watchers.state import Stock, Training, local_part, users_line
from helpers.usercode.patching import Patches


class Gradients:
    """Notices gradients that are cleared before their step, or clipped while they are scaled."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._scale = 1.0  # What a GradScaler has multiplied them by.

    def install(self, patches: Patches) -> None:
        for owner in (torch.optim.Optimizer, nn.Module):
            patches.wrap(owner, "zero_grad", self._zero_grad)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale_loss)
        # A script that asks for the scale may well take it into account itself.
        for name in ("unscale_", "update", "get_scale"):
            patches.wrap(torch.amp.GradScaler, name, self._unscale)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patches.wrap(nn.utils.clip_grad, name, self._clip, nn.utils)
        patches.wrap(nn.utils, "clip_grads_with_norm_", self._clip)

    def _zero_grad(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        were_unused = self._training.backwards_since_step and self._has_gradients()
        stock(*args, **kwargs)
        if were_unused and not self._has_gradients():
            self._training.pending.discarded_at = users_line()

    def _has_gradients(self) -> bool:
        weights = (weight for model in self._training.models for weight in model.parameters())
        return any(describe_gradient(weight) == "nonzero" for weight in weights)

    def _scale_loss(
        self, stock: Stock, scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any
    ) -> Any:
        self._scale = scaler.get_scale()  # 1 if it is turned off.
        return stock(scaler, *args, **kwargs)

    def _unscale(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        self._scale = 1.0
        return stock(*args, **kwargs)

    def _clip(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        limit = args[1] if args[1:] else kwargs.get("max_norm", kwargs.get("clip_value"))
        if self._scale > max(1.0, float(limit or 0)):  # A huge limit only measures the norm.
            self._training.notice("clipped while scaled", f"{self._scale:,.0f}", users_line())
        return stock(*args, **kwargs)


def describe_gradient(weight: Tensor) -> str:
    if weight.grad is None:
        return "none"
    gradient = local_part(weight.grad)
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    if values.isnan().any():
        return "nan"
    return "nonzero" if values.any() else "zero"


def gradient_length(weight: Tensor) -> float:
    """Return the length of the part that this rank holds."""
    return 0.0 if weight.grad is None else local_part(weight.grad).norm().item()
