"""The kernels that PyTorch chooses only on CUDA, where that choice changes what a step holds."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch.nn.modules.batchnorm import _BatchNorm

from helpers.memory.meta_cuda import recurrent
from helpers.memory.meta_cuda.attention import attention
from helpers.memory.meta_cuda.notes import Notes
from helpers.usercode.patching import Patches, Stock

aten = torch.ops.aten

NOT_COMPILED = (
    "Not followed: torch.compile. This is the figure for eager mode, and compiled code can need "
    "less or more"
)


def use_cuda_kernels(patches: Patches, capability: tuple[int, int], notes: Notes) -> None:
    """Make meta tensors take the paths that CUDA tensors would.

    These operators choose a path by the device, before autograd records anything. So they are
    replaced at autograd's level, and only for meta tensors.
    """
    kernels: dict[str, Stock] = {
        "dropout": _dropout,
        "scaled_dot_product_attention": partial(attention, capability, notes),
        "rms_norm": _rms_norm,
        "lstm_cell": recurrent.lstm_cell,
        "gru_cell": recurrent.gru_cell,
    }
    for kind in recurrent.GATES:
        kernels[f"{kind}.input"] = partial(recurrent.padded_layer, notes, kind)
        kernels[f"{kind}.data"] = partial(recurrent.packed_layer, notes, kind)
    library = patches.enter_context(torch.library._scoped_library("aten", "IMPL"))
    for name, kernel in kernels.items():
        library.impl(name, kernel, "AutogradMeta")
    optimizers = import_module("torch.optim.optimizer")
    for kind in ("foreach", "fused"):  # An optimizer asks which devices have these kernels.
        patches.set(optimizers, f"_get_{kind}_kernels_supported_devices", lambda: ["meta"])
    patches.set(nn.SyncBatchNorm, "forward", _sync_batch_norm)
    # Each compiled function asks this for its compiler when it is called. None means eager.
    patches.set(eval_frame, "_callback_from_stance", partial(_stay_eager, notes))


def _stay_eager(notes: Notes, compiler: object) -> None:
    if compiler:
        notes.add(NOT_COMPILED)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Apply dropout with the fused operator that CUDA uses."""
    # CUDA keeps a one-byte mask where other devices keep a full tensor of noise.
    return aten.native_dropout(x, p, train)[0] if train and p > 0 else x


def _sync_batch_norm(layer: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    """Stand in for `SyncBatchNorm.forward`, with no collectives."""
    # It keeps what BatchNorm keeps, and gathers only two numbers for each channel and rank.
    if not (layer.training and dist.is_initialized() and dist.get_world_size() > 1):
        return _BatchNorm.forward(layer, x)
    # Not through `F.batch_norm`, which refuses one value for each channel. Other ranks have more.
    return torch.batch_norm(x, layer.weight, layer.bias, None, None, True, 0.1, layer.eps, False)


class _FusedRMSNorm(torch.autograd.Function):
    """Holds what CUDA's fused RMS norm holds: its input, and one fp32 number for each row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, dims: int) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-dims], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), None if weight is None else torch.empty_like(weight), None


def _rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if weight is not None and weight.dtype != x.dtype:  # CUDA does not fuse this either.
        return aten.rms_norm.default.decompose(x, shape, weight, eps)
    return _FusedRMSNorm.apply(x, weight, len(shape))
