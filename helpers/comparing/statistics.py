"""Seeing, and fixing, the statistics of every BatchNorm call, whichever class makes it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

Statistics = tuple[Tensor, Tensor]


@contextmanager
def batch_norm_calls(choose: Callable[[Tensor, bool], Statistics | None]) -> Iterator[None]:
    """Ask `choose(input, training)` for a mean and variance to use in place of the call's own.

    PyTorch's refusal of one value per channel is lifted, so that such a call can be seen too.
    """
    stock = torch.batch_norm

    def batch_norm(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        training: bool,
        *rest: Any,
    ) -> Tensor:
        if fixed := choose(x, training):
            return stock(x, weight, bias, *fixed, False, *rest)
        return stock(x, weight, bias, mean, variance, training, *rest)

    with (
        patch.object(torch, "batch_norm", batch_norm),
        patch.object(torch.nn.functional, "_verify_batch_size", lambda size: None),
    ):
        yield


@contextmanager
def running_statistics() -> Iterator[None]:
    """Let each BatchNorm layer use its running statistics, so that no sample affects another.

    `eval()` would do that too, but the script calls `train()` whenever it likes. SyncBatchNorm has
    its own `forward`, which must make no collective here.
    """

    def forward(layer: _BatchNorm, x: Tensor) -> Tensor:
        mean, variance = layer.running_mean, layer.running_var
        if mean is None or variance is None:
            mean, variance = x.new_zeros(x.size(1)), x.new_ones(x.size(1))
        return nn.functional.batch_norm(
            x, mean, variance, layer.weight, layer.bias, training=False, eps=layer.eps
        )

    def choose(x: Tensor, training: bool) -> Statistics | None:
        """Fix the statistics of a layer that calls `F.batch_norm` itself, as timm's do."""
        return (x.new_zeros(x.size(1)), x.new_ones(x.size(1))) if training else None

    with (
        patch.object(_BatchNorm, "forward", forward),
        patch.object(nn.SyncBatchNorm, "forward", forward),
        batch_norm_calls(choose),
    ):
        yield
