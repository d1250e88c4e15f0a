"""The five kernels of `nn.SyncBatchNorm` that PyTorch has only for GPUs, written for the CPU.

PyTorch's own forward, backward and collectives run unchanged around them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def _widened(x: Tensor) -> Tensor:
    """Return `x` in at least fp32."""
    # CUDA's kernels add up in fp32, whatever the dtype of the input and the buffers.
    return x.to(torch.promote_types(x.dtype, torch.float32))


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(x), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    # `means` and `invstds` have a row for each rank, and `counts` has each rank's number of values.
    counts = _widened(counts)  # The stock forward has cast it to the dtype of the buffers.
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (shares * means).sum(0)
    # The variance of the whole is the mean variance within a rank, plus that between the ranks.
    variance = (shares * (invstds.pow(-2) - eps + (means - mean).square())).sum(0)
    if running_mean is not None and running_var is not None:
        unbiased = variance * total / (total - 1)
        for running, value in ((running_mean, mean), (running_var, unbiased)):
            running.copy_(running.to(value.dtype).lerp(value, momentum))
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    y = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *_needed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sum_dy = _widened(dy).sum(_other_dims(x))
    sum_dy_xmu = (dy * (x - _per_channel(mean, x))).sum(_other_dims(x))
    # The first two are all-reduced next. The others are the weight's and the bias's gradients.
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def batch_norm_backward_elemt(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    # x reaches the loss in three ways: directly, through the mean, and through the variance.
    total = counts.sum()
    through_mean = _per_channel(sum_dy / total, x)
    slope = _per_channel(invstd.square() * sum_dy_xmu / total, x)
    scale = invstd if weight is None else invstd * weight
    dx = (dy - through_mean - (x - _per_channel(mean, x)) * slope) * _per_channel(scale, x)
    return dx.to(x.dtype)


KERNELS = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)


@functools.cache  # Also keeps the library alive: collecting it would remove the kernels.
def enable_sync_batchnorm_on_cpu() -> torch.library.Library:
    """Let `nn.SyncBatchNorm` accept CPU tensors for the rest of this process."""
    library = torch.library.Library("aten", "IMPL")
    for kernel in KERNELS:
        library.impl(kernel.__name__, kernel, "CPU")

    # The stock forward (torch/nn/modules/batchnorm.py) raises unless the input's device type is in
    # a list of string constants. Replacing "hpu" with "cpu" in its bytecode keeps every other line
    # stock, and changes nothing at call time, so it is safe with threads.
    code = nn.SyncBatchNorm.forward.__code__
    constants = tuple("cpu" if constant == "hpu" else constant for constant in code.co_consts)
    nn.SyncBatchNorm.forward.__code__ = code.replace(co_consts=constants)

    ddp: Any = DistributedDataParallel
    ddp._passing_sync_batchnorm_handle = lambda self, module: None  # It only refuses the CPU.
    return library
