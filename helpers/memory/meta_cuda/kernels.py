"""The kernels that PyTorch chooses only on CUDA, where that choice changes what a step holds."""

import math
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from helpers.memory.meta_cuda import recurrent
from helpers.memory.meta_cuda.notes import Notes
from helpers.usercode.patching import Patches, Stock

aten = torch.ops.aten

NOT_COMPILED = (
    "Not followed: torch.compile. This is the figure for eager mode, and compiled code can need "
    "less or more"
)
# From PyTorch 2.14, the fused kernels take 3-D inputs, and the efficient one takes grouped queries.
_NEWER_KERNELS = torch.__version__ >= "2.14"
_NO_BF16 = (
    "This GPU has no fused attention for bf16, so the whole matrix of scores is kept, in fp32. "
    "With fp16 it would not be"
)


def use_cuda_kernels(patches: Patches, capability: tuple[int, int], notes: Notes) -> None:
    """Make meta tensors take the paths that CUDA tensors would.

    These operators choose a path by the device, before autograd records anything. So they are
    replaced at autograd's level, and only for meta tensors.
    """
    from torch._dynamo import eval_frame  # It takes over a second to import.

    kernels: dict[str, Stock] = {
        "dropout": _dropout,
        "scaled_dot_product_attention": partial(_attention, capability, notes),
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


def _attention(
    capability: tuple[int, int],
    notes: Notes,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    """Run `scaled_dot_product_attention` with the kernel that CUDA would choose.

    The choice follows sdp_utils.cpp, and what happens to the inputs follows attention.cpp. The
    fused kernels never hold the matrix of scores. The math path does, in fp32.
    """
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, "
            f"but got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if _NEWER_KERNELS and q.dim() == k.dim() == v.dim() == 3:
        return _attention(
            capability, notes, q[None], k[None], v[None], attn_mask, dropout_p, is_causal, **options
        ).squeeze(0)
    if _is_fusable(q, k, v, bool(options.get("enable_gqa"))):
        if attn_mask is None and _flash_takes(capability, q, k, v, is_causal):
            return _flash(q, k, v, dropout_p, is_causal)
        if _efficient_takes(capability, q, k, v):
            mask = None if attn_mask is None else _as_bias(attn_mask, q, k)
            return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, dropout_p)[0]
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel for scaled_dot_product_attention on this GPU")
    if q.dtype == torch.bfloat16 and capability < (8, 0):
        notes.add(_NO_BF16)
    return aten.scaled_dot_product_attention.default.decompose(
        q, k, v, attn_mask, dropout_p, is_causal, **options
    )


def _is_fusable(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    return (
        all(t.dim() == 4 and t.numel() > 0 and t.stride(-1) == 1 for t in (q, k, v))
        and q.dtype != torch.float64
        and len(q) == len(k) == len(v)
        and q.size(-1) == k.size(-1)
        and k.shape[1:3] == v.shape[1:3]
        and (q.size(1) == k.size(1) or (grouped and q.size(1) % k.size(1) == 0))
    )


def _flash_takes(
    capability: tuple[int, int], q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> bool:
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and capability >= (8, 0)
        and q.itemsize == 2
        and q.size(-1) == v.size(-1) <= 256
        and (q.size(2) == k.size(2) or not causal)
    )


def _efficient_takes(capability: tuple[int, int], q: Tensor, k: Tensor, v: Tensor) -> bool:
    uses_tensor_cores = capability >= (8, 0) or q.itemsize == 2
    alignment = 16 // q.itemsize if uses_tensor_cores else 1
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and (capability >= (8, 0) or q.dtype != torch.bfloat16)
        and q.size(-1) % alignment == v.size(-1) % alignment == 0
        and (q.size(1) == k.size(1) or _NEWER_KERNELS)
    )


def _flash(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, is_causal: bool) -> Tensor:
    width = q.size(-1)
    if width % 8:
        q, k, v = (F.pad(t, (0, -width % 8)) for t in (q, k, v))
    output = aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal)[0]
    return output[..., :width] if width % 8 else output


def _as_bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Turn a mask into the aligned tensor of floats that the efficient kernel takes."""
    # Each call makes a mask of its own, which it keeps for backward, unless this one will do.
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(mask, -math.inf)
    if mask.stride(-1) != 1 or any(stride % 8 for stride in mask.stride()[:-1]):
        length = mask.size(-1)
        mask = F.pad(mask, (0, 8 - length % 8))[..., :length]
    return mask.expand(*q.shape[:3], k.size(2))
