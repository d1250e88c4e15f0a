"""Watching what happens to the gradients between a backward pass and the optimizer's step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from helpers.rehearsal.watchers.first_step import FirstStep
from helpers.rehearsal.watchers.state import Training, users_line
from helpers.rehearsal.watchers.weights import describe_gradient
from helpers.usercode.patching import Stock
from helpers.usercode.tensors import local_part

_NO_LIMIT = 1e6  # Clipping at such a limit only measures the gradient.


class Gradients:
    """Notices gradients that are cleared before their step, and shows clipping to `FirstStep`."""

    def __init__(self, training: Training, first_step: FirstStep) -> None:
        self._training, self._first_step, patches = training, first_step, training.patches
        self._scale = 1.0  # What a GradScaler has multiplied them by.
        for owner in (torch.optim.Optimizer, nn.Module):
            patches.wrap(owner, "zero_grad", self._zero_grad)
        patches.after(torch.amp.GradScaler, "scale", self._note_scale)
        # A script that asks for the scale may well take it into account itself.
        for name in ("unscale_", "update", "get_scale"):
            patches.after(torch.amp.GradScaler, name, self._forget_scale)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patches.wrap(nn.utils.clip_grad, name, self._clip, nn.utils)
        patches.wrap(nn.utils, "clip_grads_with_norm_", self._clip)  # accelerate calls this one.
        patches.wrap(FullyShardedDataParallel, "clip_grad_norm_", self._clip)

    def _zero_grad(self, stock: Stock, *args: object, **kwargs: object) -> None:
        were_unused = self._training.backwards_since_step and self._has_gradients()
        stock(*args, **kwargs)
        if were_unused and not self._has_gradients():
            self._training.pending.discarded_at = users_line()

    def _has_gradients(self) -> bool:
        weights = (weight for model in self._training.models for weight in model.parameters())
        return any(describe_gradient(weight) == "nonzero" for weight in weights)

    def _note_scale(self, scaler: torch.amp.GradScaler) -> None:
        self._scale = scaler.get_scale()  # 1 if it is turned off.

    def _forget_scale(self, _scaler: torch.amp.GradScaler) -> None:
        self._scale = 1.0

    def _clip(self, stock: Stock, *args: Any, **kwargs: Any) -> Tensor | None:
        """Record the gradient before it is clipped, since clipping would hide a wrong scale."""
        given = args[1] if args[1:] else kwargs.get("max_norm", kwargs.get("clip_value"))
        limit, first_step = float(given or 0), self._first_step
        if self._scale > max(1.0, limit):
            self._training.observe("clipped while scaled", f"{self._scale:,.0f}", users_line())
        if not (first_step.is_on and first_step.record.passes) or limit >= _NO_LIMIT:
            return stock(*args, **kwargs)
        first_step.before_clipping()
        norm = result = stock(*args, **kwargs)
        if stock.__name__.endswith("with_norm_"):
            norm = args[2] if args[2:] else kwargs["total_norm"]
        # FSDP2 returns a DTensor, whose local value is the whole norm only once it is replicated.
        if norm is not None and all(how.is_replicate() for how in getattr(norm, "placements", ())):
            first_step.record.clipping_norm = float(local_part(norm))
        return result
